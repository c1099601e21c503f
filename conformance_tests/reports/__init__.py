"""A run's report: its JSON format, and the ways to show it."""
