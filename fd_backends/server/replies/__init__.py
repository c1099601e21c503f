"""From the engine's outputs to OpenAI's replies."""
