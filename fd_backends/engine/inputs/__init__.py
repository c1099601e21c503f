"""Checking and tokenizing a request, and turning it into sequences."""
