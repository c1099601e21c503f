"""Kernels with limits."""
