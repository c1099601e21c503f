"""The cache on the host's side: each sequence's blocks and states, and the prefixes that remain."""
