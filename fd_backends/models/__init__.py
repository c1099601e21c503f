"""Checkpoint reading, and the one decoder definition over `Ops`."""
