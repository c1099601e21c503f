"""The portable ops in NumPy, which define each result."""
