"""The recipes of docs/recipes.md, run with the real packages: `make integrations`."""
