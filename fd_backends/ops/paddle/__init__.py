"""Ops on Paddle. This package loads it, except for `backend`, which entry modules import."""
