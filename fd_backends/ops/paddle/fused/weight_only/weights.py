"""`ChipWeights`: each quantized weight goes to the chip's kernel if that can take it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Final

from fd_backends.contract import (
    QUANTIZATION_BLOCK,
    Ops,
    QuantizedFormat,
    QuantizedSource,
    Tensor,
    Weight,
)
from fd_backends.kernels import kernels_of, self_tests
from fd_backends.ops.paddle.fused.calls import ChipCalls
from fd_backends.ops.paddle.fused.capture_probe import why_product_is_not_captured
from fd_backends.ops.paddle.fused.weight_only.kernel import Mode, WeightOnlyKernel
from fd_backends.ops.paddle.fused.weight_only.layout import KernelWeight
from fd_backends.ops.paddle.fused.weight_only.modes import Modes, RoundingGroupSizes
from fd_backends.ops.paddle.fused.weight_only.products import KernelStack, WeightOnlyProducts
from fd_backends.ops.paddle.portable.expert_stacks import Stack
from fd_backends.ops.paddle.portable.quantized import PackedProducts, PackedStack

logger = logging.getLogger(__name__)

KERNEL_NAMES: Final = {codes: f"weight_only_linear for {codes}" for codes in ("int8", "int4")}
"""Each kind of code has a declared kernel of its own, so that it is given up alone."""
_REMEDY: Final = (
    ". The kernel takes them with quantization='convert', or for a float checkpoint with 'wint8'"
)


class ChipWeights:
    """Loads quantized weights for `weight_only_linear`, and the others for the packed product."""

    def __init__(
        self, ops: Ops, kernel: WeightOnlyKernel | None, calls: ChipCalls, packed: PackedProducts
    ) -> None:
        self._ops, self._packed = ops, packed
        self._kernel = kernel or WeightOnlyKernel(codes=(), group_sizes=())
        self._products = WeightOnlyProducts(self._kernel, calls, packed)
        self._has_warned = False
        self._doubtful_modes: dict[Mode, str | None] = {}
        """Those in use that a graph may not hold, and once they are tried, why it does not."""

    @cached_property
    def _modes(self) -> Modes:
        limit = self_tests.tolerance(self._ops, "quantized_linear")
        return Modes(self._kernel, self._products.on_host_arrays, limit, self._give_up)

    def _give_up(self, cause: str) -> None:
        logger.warning("giving up %s", cause)
        kernels_of(self._ops).note_replaced("quantized_linear", cause)

    def _has_kernel(self, codes: str) -> bool:
        return codes in KERNEL_NAMES and kernels_of(self._ops).uses(KERNEL_NAMES[codes])

    def mode_for(self, source: QuantizedSource) -> Mode | None:
        """Return the mode in which the kernel multiplies by a weight as it is, if there is one."""
        if source.role == "embedding" or not self._has_kernel(source.format.codes):
            return None
        return self._modes.for_weight(source)

    def rounding_mode(self, codes: str) -> Mode | None:
        """Return the mode that float weights should be rounded for, if the chip has one."""
        return self._modes.for_rounding(codes) if self._has_kernel(codes) else None

    def rounding_group_sizes(self) -> Mapping[str, int]:
        """Return `Ops.quantization_group_sizes`."""
        return RoundingGroupSizes(Ops.quantization_group_sizes, self.rounding_mode)

    def nearest_format(self, source: QuantizedSource) -> QuantizedFormat | None:
        """Do the work of `Ops.nearest_format`. Only 8 bits lose little of any other format."""
        if source.role == "embedding" or self.mode_for(source):
            return None
        if not (mode := self.rounding_mode("int8")):
            return None
        whole_row = source.shape[-1] + -source.shape[-1] % QUANTIZATION_BLOCK
        return QuantizedFormat(codes="int8", group_size=mode.group_size or whole_row)

    def load(self, source: QuantizedSource) -> Weight:
        """Put a weight on the current device."""
        is_the_models = bool(source.name)  # A self-test's weights have no name.
        if mode := self.mode_for(source):
            if is_the_models and mode.codes in self._kernel.doubtful_in_graphs:
                self._doubtful_modes.setdefault(mode)
            return self._products.load(source, mode)
        if is_the_models and source.role != "embedding" and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "weight_only_linear cannot take weights such as %s (%s in groups of %d) here. They "
                "stay packed, and each step dequantizes them, which is slow%s",
                source.name,
                source.format.codes,
                source.format.group_size,
                _REMEDY if kernels_of(self._ops).may_use(KERNEL_NAMES["int8"]) else "",
            )
        return self._packed.load(source)

    def why_no_graphs(self) -> str:
        """Return why a graph cannot hold the products of the weights loaded so far, or ""."""
        for mode, cause in self._doubtful_modes.items():
            if cause is None:
                cause = self._doubtful_modes[mode] = why_product_is_not_captured(
                    self._packed.place, self._packed.dtype, mode.codes, mode.group_size or -1
                )
            if cause:
                return f"weight_only_linear for {mode} cannot be captured: {cause}"
        return ""

    def embed(self, ids: Tensor, weight: Weight) -> Tensor:
        """Do the work of `Ops.quantized_embed`, for a weight in either layout."""
        table: Weight = weight.table if isinstance(weight, KernelWeight) else weight
        return self._packed.embed(ids, table)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        """Do the work of `Ops.quantized_linear`, or return `NotImplemented` for a packed weight."""
        if not isinstance(weight, KernelWeight):
            return NotImplemented
        return self._products.linear(x, weight)

    def stack(self, weight: Weight) -> Stack:
        """Return the experts of a handle in either layout."""
        if not isinstance(weight, KernelWeight):
            return PackedStack(weight, self._packed)
        return KernelStack(weight, self._products, self._counted_product)

    def _counted_product(self, x: Tensor, weight: KernelWeight) -> Tensor:
        kernels_of(self._ops).count(KERNEL_NAMES[weight.format.codes], ran=True)
        return self._products.product(x, weight)
