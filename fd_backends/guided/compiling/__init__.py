"""From a constraint to a compiled grammar, in the background and within limits."""
