"""Users' input -> checked columns."""
