"""Timings beside other evaluators. docs/speed.md has the commands and the current figures."""
