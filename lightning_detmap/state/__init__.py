"""What is kept of matched images: in memory, on disk, and between ranks."""
