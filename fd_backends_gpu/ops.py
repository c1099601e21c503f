"""`TritonOps`: the portable torch ops, with everything hot replaced by a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from fd_backends.contract import (
    PLAIN_EXPERTS,
    AttentionOptions,
    BatchLayout,
    CacheShape,
    DeltaRuleOptions,
    Download,
    DrawSettings,
    ExpertOptions,
    Graphs,
    Ints,
    LogitEdits,
    LogprobQuery,
    NormOptions,
    RopeOptions,
    RouterOptions,
    Scores,
    StateSlots,
    StateStager,
    Weight,
    honours,
)
from fd_backends.ops import PACKED_CODES, PackedWeight, TorchOps
from fd_backends_gpu import recurrent, sampler
from fd_backends_gpu.attention import Attention, Plan, StaticSteps, cache_size, cache_type
from fd_backends_gpu.device import TritonDevice
from fd_backends_gpu.experts import Experts
from fd_backends_gpu.kernels import layers, matmul
from fd_backends_gpu.quantized import QuantizedProducts
from fd_backends_gpu.tiles import Tiles

_HEADS_AT_ONCE: Final = 16
_COLUMNS_AT_ONCE: Final = 1024


class _Product(NamedTuple):
    """What chooses a variant of our matrix product, apart from its tile."""

    outputs: int
    inputs: int
    biased: bool
    dtype: torch.dtype


class TritonOps(TorchOps):
    """The ops of the `gpu` backend.

    Matrix products are cuBLAS's, whose order of summing follows the batch. Our own kernel takes
    over if `deterministic` is set, or while a torch setting such as TF32 would degrade cuBLAS's.
    """

    logits_slice_bytes = 64 << 20
    graphs_refresh_kept_tensors = True

    def __init__(self, device: TritonDevice, dtype: str, *, deterministic: bool = False) -> None:
        super().__init__(device.place, dtype)
        self._device = device
        self._tiles = Tiles(
            processors=device.processors,
            shared_bytes=device.shared_bytes,
            item_bytes=self.dtype.itemsize,
            deterministic=deterministic,
        )
        self._attention = Attention(device, self._tiles)
        self._quantized = QuantizedProducts(device, self._tiles)
        self._experts = Experts(device, self._tiles, self._quantized)
        self._products: set[_Product] = set()
        self._vocab_sizes: set[int] = set()

    def warm_up(self) -> None:
        """Compile the variants that the largest step, which has shown the model's shapes, missed.

        That step has no penalties, may neither decode nor merge, and takes only the largest tiles.
        """
        self._attention.warm_up(self.dtype)
        self._experts.warm_up(self.dtype)
        self._quantized.warm_up()
        for size in self._vocab_sizes:
            sampler.compile_sparse_edits(self._device, size)
        x = torch.empty(1, dtype=self.dtype, device=self.device)
        for outputs, inputs, biased, dtype in self._products:
            arguments = x, x, x if biased else None, x.new_empty(1, dtype=dtype), 1, outputs, inputs
            for tile in self._tiles.every_matmul(outputs):
                self._device.compile(matmul.matmul, *arguments, **tile.options())

    def allocate_host(self, rows: int, columns: int) -> Ints:
        return self._device.allocate_host(rows, columns)

    def upload(self, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
        return self._device.upload(arrays)

    def download(self, tensors: Sequence[Tensor]) -> Download:
        return self._device.download([t.float() if t.is_floating_point() else t for t in tensors])

    def wait_for_device(self, results: Sequence[Tensor]) -> None:
        """torch's barrier covers Triton's kernels too, which run on its streams."""
        super().wait_for_device(results)

    @honours("latent_dim", "kv_cache_dtype")
    def cache_block_bytes(self, shape: CacheShape) -> int:
        return cache_type(shape.kv_cache_dtype, self.dtype).itemsize * math.prod(
            cache_size(shape, 1)
        )

    @honours("latent_dim", "kv_cache_dtype")
    def allocate_cache(self, shape: CacheShape, num_blocks: int) -> Tensor:
        dtype = cache_type(shape.kv_cache_dtype, self.dtype)
        with torch.inference_mode(False):  # Steps outside that mode must be able to write it.
            return torch.empty(cache_size(shape, num_blocks), dtype=dtype, device=self.device)

    def view_cache(self, cache: Tensor, shape: CacheShape, num_blocks: int) -> Tensor:
        with torch.inference_mode(False):
            return cache.view(cache_size(shape, num_blocks))

    def peak_memory(self, run: Callable[[], object]) -> int | None:
        return self._device.peak_memory(run)

    def release_memory(self) -> None:
        self._device.release_memory()

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        if self._tiles.deterministic or self.matmul_is_lossy():
            return self._fixed_order_product(x, weight, self.dtype)
        return super().linear(x, weight)

    def logits(self, x: Tensor, weight: Weight) -> Tensor:
        self._vocab_sizes.add(len(weight.values))
        if self._tiles.deterministic or weight.bias is not None or self.matmul_is_lossy():
            return self._fixed_order_product(x, weight, torch.float32)
        with torch.autocast(self.device.type, enabled=False):
            return self._device.wide_product(x, weight.values)

    def _fixed_order_product(self, x: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
        rows, (outputs, inputs) = len(x), weight.values.shape[-2:]
        heads, tile = x.shape[1] // inputs, self._tiles.matmul(rows, outputs)
        self._products.add(_Product(outputs, inputs, weight.bias is not None, dtype))
        out = x.new_empty((rows, heads * outputs), dtype=dtype)
        self._device.launch(
            matmul.matmul,
            (-(-rows // tile.rows) * -(-outputs // tile.columns), heads),
            *(x, weight.values, weight.bias, out, rows, outputs, inputs),
            **tile.options(),
        )
        return out

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Weight, eps: float
    ) -> tuple[Tensor, Tensor]:
        (rows, width), out = x.shape, torch.empty_like(x)
        total = x if residual is None else torch.empty_like(x)
        block = max(256, triton.next_power_of_2(width))
        self._device.launch(
            layers.add_rms_norm,
            (rows,),
            *(x, residual, weight.values, out, total, width, float(eps), block),
            num_warps=min(16, block // 256),
        )
        return out, total

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        rows, width = len(gate_up), gate_up.shape[1] // 2
        out, grid = gate_up.new_empty((rows, width)), (rows, -(-width // _COLUMNS_AT_ONCE))
        self._device.launch(layers.gated_silu, grid, gate_up, out, width, _COLUMNS_AT_ONCE)
        return out

    def grouped_rms_norm(self, x: Tensor, weight: Weight | None, options: NormOptions) -> Tensor:
        """Unlike torch's mean, this sums in an order that does not follow the batch."""
        out, size = torch.empty_like(x), options.group_size
        gains = None if weight is None else weight.values
        gain_groups = 1 if gains is None else len(gains) // size
        block = max(256, triton.next_power_of_2(size))
        self._device.launch(
            layers.grouped_rms_norm,
            (x.numel() // size,),
            *(x, gains, out, size, gain_groups, float(options.eps), float(options.offset), block),
            num_warps=min(16, block // 256),
        )
        return out

    def linear_per_head(self, x: Tensor, weight: Weight) -> Tensor:
        if self._tiles.deterministic or self.matmul_is_lossy():
            return self._fixed_order_product(x, weight, self.dtype)
        return super().linear_per_head(x, weight)

    def allocate_states(self, shape: tuple[int, ...], num_slots: int) -> Tensor:
        with torch.inference_mode(False):  # Steps outside that mode must be able to write it.
            return torch.empty((num_slots, *shape), dtype=torch.float32, device=self.device)

    def plan_states(self, query_starts: Ints, slots: StateSlots) -> Any:
        return recurrent.plan_states(self._device, query_starts, slots)

    def make_state_stager(self, max_rows: int) -> StateStager:
        return recurrent.make_state_stager(self._device, max_rows)

    def causal_conv(self, x: Tensor, weight: Weight, states: Tensor, plan: Any) -> Tensor:
        return recurrent.causal_conv(self._device, x, weight.values, states, plan)

    def gated_delta_rule(
        self, qkv: Tensor, gates: Tensor, states: Tensor, plan: Any, options: DeltaRuleOptions
    ) -> Tensor:
        return recurrent.gated_delta_rule(self._device, qkv, gates, states, plan, options)

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Weight, options: NormOptions
    ) -> Tensor:
        return recurrent.gated_rms_norm(self._device, x, gate, weight.values, options)

    @honours("bias_on_logits", "groups_by_best", "expert_scales")
    def select_experts(
        self, x: Tensor, router: Weight, options: RouterOptions
    ) -> tuple[Tensor, Tensor]:
        return self._experts.select(x, router, options)

    @honours("gate_activation", "clamped_swiglu", "expert_bias")
    def apply_experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Weight,
        down: Weight,
        options: ExpertOptions = PLAIN_EXPERTS,
    ) -> Tensor:
        return self._experts.apply(x, ids, weights, gate_up, down, options)

    @honours(*PACKED_CODES)
    def quantized_linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return self._quantized.linear(x, weight, self.dtype)

    @honours(*PACKED_CODES)
    def quantized_logits(self, x: Tensor, weight: PackedWeight) -> Tensor:
        self._vocab_sizes.add(len(weight.codes))
        return self._quantized.linear(x, weight, torch.float32)

    @honours("gate_activation", "clamped_swiglu", "expert_bias", *PACKED_CODES)
    def apply_quantized_experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: PackedWeight,
        down: PackedWeight,
        options: ExpertOptions = PLAIN_EXPERTS,
    ) -> Tensor:
        return self._experts.apply(x, ids, weights, gate_up, down, options)

    @honours("latent_dim", "kv_cache_dtype")
    def plan_attention(self, layout: BatchLayout, shape: CacheShape) -> Any:
        return self._attention.upload([], layout, shape)[1]

    @honours("latent_dim", "kv_cache_dtype")
    def upload_step(
        self, arrays: Sequence[Ints], layout: BatchLayout, shape: CacheShape
    ) -> tuple[list[Tensor], Plan]:
        _, plan, tensors = self._attention.upload(arrays, layout, shape)
        return tensors, plan

    @honours("latent_dim", "kv_cache_dtype")
    def make_graphs(self, shape: CacheShape, max_rows: int, max_blocks: int) -> Graphs:
        return StaticSteps(self._attention, shape, max_rows, max_blocks)

    @honours("soft_cap", "sinks", "latent_dim", "kv_cache_dtype")
    def attention(self, qkv: Tensor, cache: Tensor, plan: Any, options: AttentionOptions) -> Tensor:
        return self.rope_attention(qkv, None, None, cache, plan, options)

    @honours("soft_cap", "sinks", "latent_dim", "kv_cache_dtype")
    def rope_attention(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        rope: RopeOptions | None,
        cache: Tensor,
        plan: Plan,
        options: AttentionOptions,
    ) -> Tensor:
        heads, kv_heads, dim = options.num_heads, options.num_kv_heads, options.head_dim
        latent = options.latent_dim or 0
        queries, norm = qkv.new_empty((len(qkv), heads * dim)), rope.norm if rope else None
        self._device.launch(
            layers.rope_and_write,
            (len(qkv), -(-(heads + cache.shape[1]) // _HEADS_AT_ONCE)),
            *(qkv, angles, norm and norm.query.values, norm and norm.key.values, plan.slots),
            *(queries, cache, heads, kv_heads, float(norm.eps if norm else 0)),
            ANGLES=0 if angles is None else angles.shape[1] // 2,
            INTERLEAVED=rope is None or rope.interleaved,
            DIM=dim,
            LATENT=latent,
            LATENT_WIDTH=triton.next_power_of_2(latent or 1),
            BLOCK_SIZE=cache.shape[2],
            PAGE=math.prod(cache.shape[2:]),
            NARROW=options.kv_cache_dtype is not None,
            HEADS=_HEADS_AT_ONCE,
            PAIRS=triton.next_power_of_2(-(-dim // 2)),
        )
        return self._attention.attend(queries, qkv, cache, plan, options)

    def edit_logits(self, logits: Tensor, edits: LogitEdits) -> Tensor:
        return sampler.edit_logits(self._device, logits, edits)

    def draw(
        self, logits: Tensor, settings: DrawSettings, keep_processed: bool
    ) -> tuple[Tensor, Tensor | None]:
        return sampler.draw(self._device, logits, settings, keep_processed)

    def logprobs(self, logits: Tensor, ids: Tensor, query: LogprobQuery) -> Scores[Tensor]:
        return sampler.logprobs(self._device, logits, ids, query)
