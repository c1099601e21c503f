"""The first stop of a request: it is checked, tokenized, and turned into sequences."""
