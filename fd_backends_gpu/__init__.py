"""The backends for NVIDIA GPUs."""
