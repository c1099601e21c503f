"""GGUF files: reading them, and what their metadata says in the terms of `config.json`."""
