"""Evaluating a loader: what its steps returned, and which images those were."""
