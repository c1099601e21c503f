"""Tier 4: the backend on two ranks or more, in each collective and in sharded models."""
