"""Quantized products through Paddle's `weight_only_linear`.

`kernel` describes one chip's, `modes` tries what that description leaves in doubt, `layout`
arranges the weights, and `products` multiplies by them. `weights` is what the ops class calls.
"""
