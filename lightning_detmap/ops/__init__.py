"""Tensor helpers, threads and text, which know nothing of detection."""
