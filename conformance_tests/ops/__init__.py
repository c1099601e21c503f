"""Tier 1: each op against the NumPy definition."""
