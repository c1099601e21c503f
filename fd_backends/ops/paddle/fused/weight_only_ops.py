"""`WeightOnlyOps`: quantized products through `weight_only_linear`, where the chip has it."""

from __future__ import annotations

import logging
from typing import Final

from fd_backends.contract import QuantizedSource, Tensor, Weight
from fd_backends.kernels import Limits, kernel, kernels_of
from fd_backends.ops.paddle.fused.attention.split_cache import SplitCacheOps
from fd_backends.ops.paddle.fused.calls import ChipCalls
from fd_backends.ops.paddle.fused.weight_only import KernelWeight, WeightOnlyKernel

logger = logging.getLogger(__name__)

_KERNELS: Final = {codes: f"weight_only_linear for {codes}" for codes in ("int8", "int4")}
_LIMITS: Final = Limits(dtypes=("bfloat16", "float16"))


class WeightOnlyOps(SplitCacheOps):
    """Gives each weight that the chip's kernel can take that kernel's layout, while it loads.

    Any other weight stays packed, for the portable product.
    """

    weight_only: WeightOnlyKernel | None = None
    """What the chip's `weight_only_linear` takes, if it has one."""
    calls: ChipCalls
    _has_warned_of_packed = False

    def __init__(self, device: str, dtype: str, *, emulated: bool) -> None:
        super().__init__(device, dtype)
        chip, sizes = self.weight_only, dict(self.quantization_group_sizes)
        for codes, name in _KERNELS.items():
            if chip and codes in chip.codes and (emulated or dtype in chip.dtypes):
                sizes[codes] = chip.group_sizes[-1]
            else:
                kernels_of(self).leave_out(name)
        self.quantization_group_sizes = sizes

    def load_quantized(self, source: QuantizedSource) -> Weight:
        chip, format = self.weight_only, source.format
        is_in_use = kernels_of(self).uses(_KERNELS.get(format.codes, ""))
        if chip and is_in_use and (size := chip.group_size_for(source)) is not None:
            self._make_current()
            return chip.load(source, size, self._packed)
        # A self-test's weights have no name.
        if source.name and source.role != "embedding" and not self._has_warned_of_packed:
            self._has_warned_of_packed = True
            logger.warning(
                "weight_only_linear cannot take weights such as %s (%s, %s) here. They stay "
                "packed, and each step dequantizes them, which is slow",
                source.name,
                source.shape,
                format,
            )
        return super().load_quantized(source)

    def quantized_embed(self, ids: Tensor, weight: Weight) -> Tensor:
        table = weight.table if isinstance(weight, KernelWeight) else weight
        return super().quantized_embed(ids, table)

    @kernel(_KERNELS["int8"], _LIMITS, op="quantized_linear", optional=True)
    def _int8_product(self, x: Tensor, weight: Weight) -> Tensor:
        return self._weight_only_product(x, weight)

    @kernel(_KERNELS["int4"], _LIMITS, op="quantized_linear", optional=True)
    def _int4_product(self, x: Tensor, weight: Weight) -> Tensor:
        return self._weight_only_product(x, weight)

    def _weight_only_product(self, x: Tensor, weight: Weight) -> Tensor:
        if not isinstance(weight, KernelWeight):
            return NotImplemented
        out = self.calls.weight_only_linear(
            x,
            weight.codes,
            weight_scale=weight.scales,
            weight_dtype=weight.format.codes,
            group_size=weight.group_size,
        )
        # The kernel gets no bias: XPU's reads a bfloat16 one as float32.
        return out if weight.bias is None else out + weight.bias
