"""Tier 3: the backend under the engine."""
