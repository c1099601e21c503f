"""Turning sampled tokens into text, logprobs and the outputs that callers get."""
