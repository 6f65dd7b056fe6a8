"""Which detection takes which target, for all thresholds and many images at once."""
