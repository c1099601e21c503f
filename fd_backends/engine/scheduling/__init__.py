"""The second stop: which sequences run in each step, and in which cache blocks."""
