"""A GGUF file's tensors, under the names and in the order that the layers declare."""
