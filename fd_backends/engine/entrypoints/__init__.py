"""What callers hold: `LLM` and `AsyncLLM`, and the reading of their arguments."""
