"""The rules of evaluation, as data."""
