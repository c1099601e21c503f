"""The `cpu` backend: native SIMD kernels."""
