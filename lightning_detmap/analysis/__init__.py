"""Functions of the match records, each run when it is asked for."""
