"""Tracing a failure to its cause."""
