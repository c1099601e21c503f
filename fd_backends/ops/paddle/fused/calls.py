"""The kernels that Paddle's CPU lacks, in one object so that an emulation can stand in for them."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.incubate.nn import functional as incubating
from paddle.nn.functional.flash_attention import flash_attn_unpadded
from paddle.nn.quant import weight_only_linear


class ChipCalls:
    """Calls the chips' kernels, through methods that an emulation can override.

    Each method has the arguments of the Paddle function of its name.
    """

    def flash_attn_unpadded(self, *args: Any, **options: Any) -> Any:
        """Run flash attention over sequences that lie end to end."""
        return flash_attn_unpadded(*args, **options)

    def block_multihead_attention(self, *args: Any, **options: Any) -> Any:
        """Run NVIDIA's paged attention."""
        return incubating.block_multihead_attention(*args, **options)

    def flash_attn_kvcache(self, *args: Any) -> Any:
        """Run MetaX's paged attention, which is a custom op of its plugin."""
        return paddle._C_ops._run_custom_op("flash_attn_kvcache", *args)

    def batched_gemm(self, *args: Any, **options: Any) -> Any:
        """Multiply each group of consecutive rows by a matrix of its own."""
        return incubating.batched_gemm(*args, **options)

    def weight_only_linear(self, *args: Any, **options: Any) -> Any:
        """Multiply by a weight of int8 or int4 codes, in the chip's own layout."""
        return weight_only_linear(*args, **options)
