"""Triton kernels. Tensors are contiguous, and arithmetic is in float32.

Numbers that change from step to step are marked `do_not_specialize`, so that no step compiles.
"""
