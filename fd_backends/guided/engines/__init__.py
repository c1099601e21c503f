"""xgrammar and llguidance, and the grammars that are written for them."""
