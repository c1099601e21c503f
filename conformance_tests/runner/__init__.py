"""Tier 2: the `ModelRunner` under scripted steps."""
