"""Attention over separate key and value caches, as flash and paged kernels want them."""
