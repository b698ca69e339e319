"""One module per format: bytes to the common tables."""
