"""The Lightning side: `monitor` evaluates and logs, and `checkpoint` adds saving to it."""
