"""Keeping the best files, and the record of what their weights scored."""
