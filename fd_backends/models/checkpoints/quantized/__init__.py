"""Reading quantized checkpoints. Each format has a file, and `formats.py` chooses among them."""
