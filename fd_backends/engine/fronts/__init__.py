"""What callers hold: `LLM` and `AsyncLLM`, two thin fronts on the engine loop."""
