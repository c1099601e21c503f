"""What a backend's results are compared with."""
