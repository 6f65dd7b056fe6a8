"""The arithmetic, in torch operations on the device of the input.

While batches arrive:  batch -> boxes, masks -> pairs -> matching -> recording -> records
At the end:            records -> ranking -> curves, confidence, errors, extended -> evaluation
"""
