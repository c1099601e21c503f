"""`FlashPaddleOps`: the kernels that Paddle's device builds share, and the parts that run them."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Final

from fd_backends.contract import (
    PLAIN_EXPERTS,
    AttentionOptions,
    BatchLayout,
    CacheShape,
    ExpertOptions,
    Graphs,
    QuantizedFormat,
    QuantizedSource,
    RopeOptions,
    Tensor,
    Weight,
    honours,
)
from fd_backends.kernels import Limits, StepFacts, kernel, kernels_of
from fd_backends.ops.gather_plan import slots_per_gather
from fd_backends.ops.packed_weights import PACKED_CODES
from fd_backends.ops.paddle.emulation.calls import EmulatedCalls
from fd_backends.ops.paddle.fused.attention.flash import FLASH_LIMITS, FlashAttention, with_scale
from fd_backends.ops.paddle.fused.attention.split_cache import Heads, SplitAttention, SplitCache
from fd_backends.ops.paddle.fused.attention.staging import DecodeStaging
from fd_backends.ops.paddle.fused.attention.step_parts import StepPart
from fd_backends.ops.paddle.fused.calls import ChipCalls
from fd_backends.ops.paddle.fused.graphs import PaddleGraphs
from fd_backends.ops.paddle.fused.ops import FusedPaddleOps
from fd_backends.ops.paddle.fused.weight_only.kernel import WeightOnlyKernel
from fd_backends.ops.paddle.fused.weight_only.weights import KERNEL_NAMES, ChipWeights
from fd_backends.ops.paddle.portable.attention import split_latent_qkv
from fd_backends.ops.paddle.portable.expert_stacks import FloatStack, Stack
from fd_backends.runner.decode_graphs import MAX_ROWS

logger = logging.getLogger(__name__)

_DECODE: Final = "flash_attn_unpadded for decoding"
_PROMPTS: Final = "flash_attn_unpadded for prompts"
_CHUNKS: Final = "flash_attn_unpadded for chunks"
_DECODE_LIMITS: Final = dataclasses.replace(FLASH_LIMITS, sliding_window=True)
_16_BITS: Final = ("bfloat16", "float16")
_MAX_GATHER_BYTES: Final = 1 << 30


class FlashPaddleOps(FusedPaddleOps):
    """The ops of a Paddle device that has flash attention. Keys and values have separate caches.

    A subclass describes its chip in the attributes below, and declares a paged kernel on
    `attend_decode`. With `emulated`, stand-ins take the places of the chip's kernels.

    This class only declares the kernels and chooses among them. Its parts do the work:
    `SplitAttention`, `FlashAttention`, `PaddleGraphs`, `ChipWeights` and `Experts`.
    """

    graphs_refresh_kept_tensors = True
    heads_first = False
    """A cache is [blocks, block_size, kv_heads, head_dim] if False, and if True it is
    [blocks, kv_heads, block_size, head_dim]. Choose the layout that the paged kernel reads."""
    flash_ignores_scale = False
    """True where flash attention always divides by the root of the head's size."""
    flash_lengths_on_host = False
    """True where it reads its lengths on the host, and would otherwise wait to fetch them."""
    weight_only: WeightOnlyKernel | None = None
    """What the chip's `weight_only_linear` takes, if it has one."""

    def __init__(
        self, device: str, dtype: str, *, graphs: bool = False, emulated: bool = False
    ) -> None:
        super().__init__(device, dtype)
        table, chip = kernels_of(self), self.weight_only
        for codes, name in KERNEL_NAMES.items():
            if not (chip and codes in chip.codes and (emulated or dtype in chip.dtypes)):
                table.leave_out(name)
        if not graphs:
            table.leave_out("make_graphs")
        self.calls = ChipCalls()
        """Paddle's attention kernels and special products, or their stand-ins."""
        if emulated:
            self.calls = EmulatedCalls(ignores_scale=self.flash_ignores_scale, weight_only=chip)
            table.allow_any_dtype()
            table.give_up("CUDAGraph", "an emulation captures no graphs")

    # The parts. Each is made at its first use, so a subclass's constructor may set what it reads.

    @cached_property
    def _split_attention(self) -> SplitAttention:
        return SplitAttention(self, heads_first=self.heads_first)

    @cached_property
    def _flash_attention(self) -> FlashAttention:
        return FlashAttention(
            calls=self.calls,
            gather=self.gather,
            heads_first=self.heads_first,
            ignores_scale=self.flash_ignores_scale,
            lengths_on_host=self.flash_lengths_on_host,
        )

    @cached_property
    def _chip_weights(self) -> ChipWeights:
        return ChipWeights(self, self.weight_only, self.calls, self._packed)

    # The cache, and a step's attention over it.

    @cached_property
    def flash_gather_bytes(self) -> int:
        """The most keys and values that one flash call gathers: 1 GiB, or 1/32 of the memory."""
        total = None if self._device.is_host else self.free_memory().total_bytes
        return min(_MAX_GATHER_BYTES, total // 32) if total else _MAX_GATHER_BYTES

    def _working_gather_bytes(self) -> int:
        return max(super()._working_gather_bytes(), self.flash_gather_bytes)

    @honours("latent_dim")
    def allocate_cache(self, shape: CacheShape, num_blocks: int) -> SplitCache:
        self._device.make_current()
        return self._split_attention.allocate(shape, num_blocks)

    def view_cache(self, cache: SplitCache, shape: CacheShape, num_blocks: int) -> SplitCache:
        return self._split_attention.view(cache, shape, num_blocks)

    @honours("latent_dim")
    def plan_attention(self, layout: BatchLayout, shape: CacheShape) -> Any:
        self._device.drop_outgrown_buffers(self._working_gather_bytes())
        # Whole prompts are a part of their own only if they have a kernel that chunks lack.
        join = kernels_of(self).uses(_CHUNKS) or not kernels_of(self).uses(_PROMPTS)
        return self._split_attention.plan(layout, shape, join_prefills=join)

    @honours("soft_cap", "sinks", "latent_dim")
    def attention(self, qkv: Tensor, cache: Any, plan: Any, options: AttentionOptions) -> Tensor:
        split = split_latent_qkv if options.latent_dim else self._split_heads
        heads = Heads(*split(qkv, options))
        return self._split_attention.attend(heads, cache, plan, options)

    @honours("soft_cap", "sinks", "latent_dim")
    def rope_attention(
        self,
        qkv: Tensor,
        angles: Tensor,
        rope: RopeOptions,
        cache: Any,
        plan: Any,
        options: AttentionOptions,
    ) -> Tensor:
        """Rotate and attend, without joining the rotated heads only to split them again."""
        kind = type(self)
        is_ours = kind.rope is FlashPaddleOps.rope and kind.attention is FlashPaddleOps.attention
        if options.latent_dim or not is_ours:
            return super().rope_attention(qkv, angles, rope, cache, plan, options)
        heads = Heads(*self._rotated_heads(qkv, angles, rope))
        return self._split_attention.attend(heads, cache, plan, options)

    # Attention's kernels, one for each kind of row. Each returns [rows, heads * head_dim].

    @honours("soft_cap", "sinks", "latent_dim")
    def _dense_prefill(
        self, queries: Tensor, cache: SplitCache, part: StepPart, options: AttentionOptions
    ) -> Tensor:
        return self._split_attention.attend_densely(queries, cache, part, options)

    @honours("soft_cap", "sinks", "latent_dim")
    def _dense_decode(
        self, heads: Heads, cache: SplitCache, part: StepPart, options: AttentionOptions
    ) -> Tensor:
        return self._split_attention.attend_densely(heads.queries, cache, part, options)

    @kernel(_DECODE, _DECODE_LIMITS, op="attention", optional=True, falls_back_on=_dense_decode)
    def attend_decode(
        self, heads: Heads, cache: SplitCache, part: StepPart, options: AttentionOptions
    ) -> Tensor:
        """Attend for the sequences that bring one row. Declare a paged kernel on this method.

        The rows' keys and values are in the cache already, and may be written again. A row at
        position 0 only pads a graph's step: its result may be anything.

        Here a window needs no mask, since only the keys inside it are gathered.
        """
        return self._flash(heads.queries, cache, part, options, causal=False)

    @kernel(_PROMPTS, FLASH_LIMITS, op="attention", optional=True, falls_back_on=_dense_prefill)
    def attend_prompts(
        self, queries: Tensor, cache: SplitCache, part: StepPart, options: AttentionOptions
    ) -> Tensor:
        """Attend for the sequences whose rows start at position 0."""
        return self._flash(queries, cache, part, options, causal=True)

    @kernel(_CHUNKS, FLASH_LIMITS, op="attention", optional=True, falls_back_on=_dense_prefill)
    def attend_chunks(
        self, queries: Tensor, cache: SplitCache, part: StepPart, options: AttentionOptions
    ) -> Tensor:
        """Attend for the sequences whose rows may follow a cached prefix.

        With fewer queries than keys, some builds align the causal mask at the first key. The
        self-test then gives this kernel up, and whole prompts keep theirs.
        """
        return self._flash(queries, cache, part, options, causal=True)

    def _flash(
        self,
        queries: Tensor,
        cache: SplitCache,
        part: StepPart,
        options: AttentionOptions,
        *,
        causal: bool,
    ) -> Tensor:
        max_slots = slots_per_gather(self, part.facts.shape, self.flash_gather_bytes)
        return self._flash_attention.attend(
            queries, cache, part, options, max_slots=max_slots, causal=causal
        )

    def with_scale(self, queries: Tensor, options: AttentionOptions) -> Tensor:
        """Return the queries for a kernel that always divides by the root of the head's size."""
        return with_scale(queries, options)

    # Graphs.

    @kernel("CUDAGraph", optional=True)
    @honours("latent_dim")
    def make_graphs(self, shape: CacheShape, max_rows: int, max_blocks: int) -> Graphs | None:
        if self._loses_graphs():
            return None
        staging = DecodeStaging(
            self._device, shape, self._slot_capacity, heads_first=self.heads_first
        )
        return PaddleGraphs(self._device, staging)

    def _loses_graphs(self) -> bool:
        """Whether a weight has been loaded whose product a graph cannot hold on this device."""
        if (cause := self._chip_weights.why_no_graphs()) and "make_graphs" not in self.replaced:
            logger.warning("decode steps run without graphs: %s", cause)
            kernels_of(self).note_replaced("make_graphs", cause)
        return bool(cause)

    def _slot_capacity(self, facts: StepFacts, rows: int, slots: int) -> int | None:
        """`StepPart.slot_capacity` for the graph of a decode step. None runs it without a graph."""
        table, padded = kernels_of(self), rows * facts.longest
        if any(table.uses(name, facts) for name in self._paged_kernels):
            return padded  # It gathers nothing, so one graph serves any sum of lengths.
        if table.uses(_DECODE, facts):
            fits = slots <= slots_per_gather(self, facts.shape, self.flash_gather_bytes)
            return min(slots, padded) if fits else None
        return padded if padded <= slots_per_gather(self, facts.shape, self.gather_bytes) else None

    @cached_property
    def _paged_kernels(self) -> list[str]:
        declared = {one.name for one in kernels_of(self).usage("attention")}
        return [*declared - {_DECODE, _PROMPTS, _CHUNKS}]

    # Quantized weights. Each kind of code has a kernel of its own, so that it is given up alone.

    @cached_property
    def quantization_group_sizes(self) -> Mapping[str, int]:  # type: ignore[override]
        """The smallest groups in which the chip's kernel works."""
        return self._chip_weights.rounding_group_sizes()

    def _keeps_layouts_private(self) -> bool:
        return self.weight_only is not None

    @honours(*PACKED_CODES)
    def load_quantized(self, source: QuantizedSource) -> Weight:
        self._device.make_current()
        return self._chip_weights.load(source)

    def nearest_format(self, source: QuantizedSource) -> QuantizedFormat | None:
        self._device.make_current()
        return self._chip_weights.nearest_format(source)

    @honours(*PACKED_CODES)
    def quantized_embed(self, ids: Tensor, weight: Weight) -> Tensor:
        return self._chip_weights.embed(ids, weight)

    def _quantized_stack(self, weight: Weight) -> Stack:
        return self._chip_weights.stack(weight)

    @honours(*PACKED_CODES)
    def quantized_linear(self, x: Tensor, weight: Weight) -> Tensor:
        kernels = {"int4": self._int4_linear, "int8": self._int8_linear}
        return kernels.get(weight.format.codes, self._packed_linear)(x, weight)

    def _packed_linear(self, x: Tensor, weight: Weight) -> Tensor:
        return self._packed.linear(x, weight)

    @kernel(
        KERNEL_NAMES["int8"],
        Limits(dtypes=_16_BITS, codes=("int8",)),
        op="quantized_linear",
        optional=True,
        falls_back_on=_packed_linear,
    )
    def _int8_linear(self, x: Tensor, weight: Weight) -> Tensor:
        return self._chip_weights.linear(x, weight)

    @kernel(
        KERNEL_NAMES["int4"],
        Limits(dtypes=_16_BITS, codes=("int4",)),
        op="quantized_linear",
        optional=True,
        falls_back_on=_packed_linear,
    )
    def _int4_linear(self, x: Tensor, weight: Weight) -> Tensor:
        return self._chip_weights.linear(x, weight)

    # Experts.

    def apply_grouped_experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Weight,
        down: Weight,
        options: ExpertOptions = PLAIN_EXPERTS,
    ) -> Tensor:
        """Do the work of `apply_experts` with `batched_gemm`, for a subclass whose chip has it.

        The kernel takes each expert's number of rows on the host. So without `routes_on_host` it
        declines a step that is small enough to be a decode step, and returns `NotImplemented`.
        """
        if x.shape[0] <= MAX_ROWS and not self.routes_on_host:
            return NotImplemented
        gemm = self.calls.batched_gemm
        stacks = FloatStack(gate_up, self.gather, gemm), FloatStack(down, self.gather, gemm)
        return self._through_experts(x, ids, weights, *stacks, options)
