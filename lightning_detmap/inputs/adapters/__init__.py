"""Other ecosystems' formats -> a dict per image."""
