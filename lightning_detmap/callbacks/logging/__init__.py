"""What reaches the loggers and the console."""
