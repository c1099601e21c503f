"""From a compiled grammar to the tokens that each step allows."""
