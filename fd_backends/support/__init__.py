"""Plumbing that every layer may use: checks of users' values, the host, and safe output."""
