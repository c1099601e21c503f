"""Ops on Paddle. This package loads it, except for `backend`, which entry modules import.

An ops class holds parts that do the work, and itself only declares kernels and chooses among them:

- `portable.ops.PaddleOps` has every op in plain Paddle.
- `fused.ops.FusedPaddleOps` adds the fused norm, SwiGLU and RoPE.
- `fused.flash_ops.FlashPaddleOps` adds flash attention, graphs and weight-only products. A chip's
  class derives from it. `emulation` has the stand-ins with which those run on a CPU.
"""
