"""The HTTP layer: connections, keys, limits on bodies, and errors. It knows nothing of models."""
