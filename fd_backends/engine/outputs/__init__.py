"""The last stop: sampled tokens become text, logprobs and the outputs that callers get."""
