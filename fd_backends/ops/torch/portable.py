"""`TorchOps`: every op in plain torch, for any device that torch can drive."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from numpy.typing import NDArray
from torch import Tensor, distributed
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from fd_backends.contract import (
    PLAIN_EXPERTS,
    Activation,
    AttentionOptions,
    BatchLayout,
    CacheShape,
    DeltaRuleOptions,
    Download,
    DrawSettings,
    ExpertOptions,
    FreeMemory,
    Ints,
    LayerCache,
    LogitEdits,
    LogprobQuery,
    NormOptions,
    Ops,
    QuantizedSource,
    Rank,
    RopeOptions,
    RouterOptions,
    Scores,
    StateSlots,
    WeightSource,
    honours,
)
from fd_backends.ops.cache_layout import slot_shape
from fd_backends.ops.float_weights import FloatWeight
from fd_backends.ops.gather_plan import GatherPlan, plan_gathers
from fd_backends.ops.host_memory import free_host_memory
from fd_backends.ops.packed_weights import PACKED_CODES, PackedWeight, pack
from fd_backends.ops.state_plan import SPARE_SLOTS, StatePlan
from fd_backends.ops.torch import experts, quantized, ranks, sampling
from fd_backends.ops.torch.attention import attend_densely, split_qkv
from fd_backends.ops.torch.recurrent import TorchRecurrentOps
from fd_backends.ops.torch.settings import lossy_matmul_setting, without_autocast

logger = logging.getLogger(__name__)

_WIDENED_AT_ONCE: Final = 4 << 20  # The most weights that are held in a wider type at one time.
_FUNCTIONS: Final[dict[str, Callable[[Tensor], Tensor]]] = {
    "silu": functional.silu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
_RECURRENT: Final = TorchRecurrentOps()


def _load(source: WeightSource, device: torch.device, dtype: torch.dtype) -> FloatWeight:
    values = torch.empty(source.shape, dtype=dtype, device=device)
    rows, row = values.flatten(0, 1) if values.ndim == 3 else values, 0
    for chunk in source.chunks():
        rows[row : row + len(chunk)] = quantized.to_device(chunk, device)
        row += len(chunk)
    bias = None if source.bias is None else torch.tensor(source.bias, dtype=dtype, device=device)
    return FloatWeight(values, bias)


def _rms_norm(x: Tensor, weight: FloatWeight, eps: float) -> Tensor:
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    gains: Tensor = weight.values
    return normed.to(x.dtype) * gains


class TorchOps(Ops):
    """Implements every op in plain torch. Subclass it, and override the ops that take most time.

    A weight handle has `values` ([out, in] for a linear one) and `bias`. A layer's cache is
    [slots, 2 * kv_heads, head_dim], with the key heads first; `slot_shape` describes a latent one.

    A trainer may share the process: its torch settings are left as they are, and do not make the
    results less precise.
    """

    gather_bytes: int = 64 << 20
    """Attention gathers keys and values, and makes scores, in groups of about this size."""
    _warned_of_lossy_matmul = False

    def __init__(self, device: str | torch.device, dtype: str) -> None:
        self.device = torch.device(device)
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.weight_value_bytes = self.dtype.itemsize
        if self.device.type == "cpu":  # The C heap keeps a dozen or more of a slice's temporaries.
            self.logits_slice_bytes = 6 << 20

    def matmul_is_lossy(self) -> bool:
        """Tell whether a setting such as TF32 now degrades torch's matrix products.

        It warns once.
        """
        setting = lossy_matmul_setting(self.device, self.dtype)
        if setting and not self._warned_of_lossy_matmul:
            self._warned_of_lossy_matmul = True
            logger.warning(
                "torch is set to %s, which would make results in %s less precise. While it is, "
                "the engine multiplies matrices in another way, which may be slower.",
                setting,
                self.dtype,
            )
        return setting is not None

    def _product_dtype(self) -> torch.dtype:
        """A type in which torch's matrix products have at least the precision of `dtype`."""
        if not self.matmul_is_lossy():
            return self.dtype
        return torch.float64 if self.dtype == torch.float32 else torch.float32

    def upload(self, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
        return [torch.tensor(array, device=self.device) for array in arrays]

    def download(self, tensors: Sequence[Tensor]) -> Download:
        def wait() -> list[NDArray[Any]]:
            return [
                t.to(
                    "cpu", torch.float32 if t.is_floating_point() else torch.int32, copy=True
                ).numpy()
                for t in tensors
            ]

        return wait

    def wait_for_device(self, results: Sequence[Tensor]) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        elif self.device.type != "cpu":  # Other devices' barriers differ, and a lazy one has none.
            super().wait_for_device(results)

    def load_weight(self, source: WeightSource) -> FloatWeight:
        return _load(source, self.device, self.dtype)

    @honours("latent_dim")
    def cache_block_bytes(self, shape: CacheShape) -> int:
        return self.dtype.itemsize * shape.block_size * shape.slot_values

    @honours("latent_dim")
    def allocate_cache(self, shape: CacheShape, num_blocks: int) -> LayerCache:
        size = (num_blocks * shape.block_size, *slot_shape(shape))
        with torch.inference_mode(False):  # Steps outside that mode must be able to write it.
            return torch.empty(size, dtype=self.dtype, device=self.device)

    def view_cache(self, cache: LayerCache, shape: CacheShape, num_blocks: int) -> LayerCache:
        with torch.inference_mode(False):
            return cache.view(num_blocks * shape.block_size, *slot_shape(shape))

    def write_kv_slots(self, cache: LayerCache, slots: Tensor, keys_values: Tensor) -> None:
        """Store [N, 2 * kv_heads, head_dim], key heads first, in the int32 slots [N].

        The portable `attention` reaches the cache only through this and `read_kv_slots`. Override
        both, and `allocate_cache`, and it can serve as the fallback for a layout of your own.
        """
        cache[slots] = keys_values

    def read_kv_slots(self, cache: LayerCache, slots: Tensor) -> Tensor:
        """Return what `write_kv_slots` stored in the int32 slots [N].

        The result is [N, 2 * kv_heads, head_dim].
        """
        keys_values: Tensor = cache.index_select(0, slots)
        return keys_values

    def free_memory(self) -> FreeMemory:
        if self.device.type == "cpu":
            return free_host_memory()
        free, total = torch.get_device_module(self.device).mem_get_info(self.device)
        return FreeMemory(num_bytes=free, shared_with_host=False, total_bytes=total)

    def move_weight(self, weight: Any, *, to_host: bool) -> Any:
        """Move a weight's tensors to the host or back, even those in tuples, lists and dicts."""
        return tree_map_only(Tensor, lambda t: t.to("cpu" if to_host else self.device), weight)

    def release_memory(self) -> None:
        if self.device.type != "cpu":
            torch.get_device_module(self.device).empty_cache()

    def join_ranks(self, rank: Rank) -> None:
        self._rank = rank
        ranks.join(self.device, rank)

    def all_reduce(self, x: Tensor) -> Tensor:
        x = x.contiguous()  # NCCL takes no view with gaps.
        distributed.all_reduce(x)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        x = x.contiguous()
        parts = [torch.empty_like(x) for _ in range(self._rank.size)]
        distributed.all_gather(parts, x)
        with without_autocast(self.device):
            return torch.cat(parts, dim=1)

    def own_columns(self, x: Tensor) -> Tensor:
        return x.chunk(self._rank.size, dim=1)[self._rank.index].contiguous()

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def carry_tokens(self, ids: Tensor, rows: Tensor, drawn: Tensor, sources: Tensor) -> Tensor:
        return ids.index_put((rows,), drawn[sources].clamp(min=0))

    def embed(self, ids: Tensor, weight: FloatWeight) -> Tensor:
        table: Tensor = weight.values
        return table[ids]

    def linear(self, x: Tensor, weight: FloatWeight) -> Tensor:
        with without_autocast(self.device):
            if (dtype := self._product_dtype()) == self.dtype:
                return functional.linear(x, weight.values, weight.bias)
            wide, parts = x.to(dtype), weight.values.split(max(1, _WIDENED_AT_ONCE // x.shape[1]))
            out = torch.cat([functional.linear(wide, part.to(dtype)) for part in parts], dim=1)
            return (out if weight.bias is None else out + weight.bias).to(self.dtype)

    def logits(self, x: Tensor, weight: FloatWeight) -> Tensor:
        return self.linear(x, weight).float()

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: FloatWeight, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return _rms_norm(total, weight, eps), total

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return functional.silu(gate) * up

    def rope_angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        angles = positions.float()[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1) * scale

    def rope(self, qkv: Tensor, angles: Tensor, options: RopeOptions) -> Tensor:
        heads: Tensor = qkv.unflatten(1, (-1, options.head_dim)).clone()
        rotated = heads[:, : options.num_heads + options.num_kv_heads]
        if (norm := options.norm) is not None:
            queries, keys = rotated.tensor_split([options.num_heads], dim=1)
            queries.copy_(_rms_norm(queries, norm.query, norm.eps))
            keys.copy_(_rms_norm(keys, norm.key, norm.eps))
        cos, sin = angles[:, None].chunk(2, dim=2)
        rotated = rotated[..., : angles.shape[1]]
        a, b = (
            (rotated[..., 0::2], rotated[..., 1::2])
            if options.interleaved
            else rotated.chunk(2, dim=2)
        )
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
        return heads.flatten(1)

    @honours("latent_dim")
    def plan_attention(self, layout: BatchLayout, shape: CacheShape) -> GatherPlan:
        return plan_gathers(self, layout, shape, self.gather_bytes)

    @honours("soft_cap", "sinks", "latent_dim")
    def attention(
        self, qkv: Tensor, cache: LayerCache, plan: GatherPlan, options: AttentionOptions
    ) -> Tensor:
        with without_autocast(self.device):
            queries, keys_values = split_qkv(qkv, options)
        self.write_kv_slots(cache, plan.written_slots, keys_values[plan.written_rows])
        out, dtype = qkv.new_empty((*queries.shape[:2], options.value_dim)), self._product_dtype()
        for rows, positions, slots in plan.groups:
            context = self.read_kv_slots(cache, slots.flatten()).unflatten(0, slots.shape)
            with without_autocast(self.device):
                own = queries[rows].to(dtype)
                out[rows] = attend_densely(own, context.to(dtype), positions, options).to(out.dtype)
        return out.flatten(1)

    def scale_activations(self, x: Tensor, factor: float) -> Tensor:
        return x * factor  # torch multiplies 16-bit values by a Python number in float32.

    def load_router(self, source: WeightSource) -> FloatWeight:
        return _load(source, self.device, torch.float32)

    def load_experts(self, source: WeightSource) -> FloatWeight:
        return _load(source, self.device, self.dtype)

    def move_expert_weight(self, weight: Any, *, to_host: bool) -> Any:
        return TorchOps.move_weight(self, weight, to_host=to_host)  # A subclass's may not know it.

    @honours("bias_on_logits", "groups_by_best", "expert_scales")
    def select_experts(
        self, x: Tensor, router: FloatWeight, options: RouterOptions
    ) -> tuple[Tensor, Tensor]:
        dtype = torch.float64 if lossy_matmul_setting(self.device, torch.float32) else torch.float32
        with without_autocast(self.device):
            logits = functional.linear(x.to(dtype), router.values.to(dtype)).float()
            return experts.select(logits, router.bias, options)

    @honours("gate_activation", "clamped_swiglu", "expert_bias")
    def apply_experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: FloatWeight,
        down: FloatWeight,
        options: ExpertOptions = PLAIN_EXPERTS,
    ) -> Tensor:
        arguments = x, ids, gate_up, down, experts.activation(options, self.gated_silu)
        with without_autocast(self.device):
            dtype = self._product_dtype()
            if dtype == self.dtype and experts.has_grouped_product(down.values):
                results = experts.run_grouped(*arguments)
            else:
                results = experts.run_in_tiles(*arguments, dtype)
            return experts.weighted_sum(results, weights)

    def add_weighted(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        return x + y if weights is None else (x + weights * y).to(x.dtype)

    def join_columns(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([*parts], dim=1)

    def load_parameter(self, source: WeightSource) -> FloatWeight:
        return _load(source, self.device, torch.float32 if len(source.shape) == 1 else self.dtype)

    def move_parameter(self, weight: Any, *, to_host: bool) -> Any:
        return TorchOps.move_weight(self, weight, to_host=to_host)

    def split_columns(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        # Copies, because kernels take the rows of their inputs to lie one behind the other.
        parts = x.split_with_sizes([*widths], dim=1)
        return [part.clone(memory_format=torch.contiguous_format) for part in parts]

    def concat_columns(self, parts: Sequence[Tensor]) -> Tensor:
        with without_autocast(self.device):
            return torch.cat([*parts], dim=1)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        function = _FUNCTIONS[activation.function]
        if activation.input_scale == activation.output_scale == 1:
            return function(x)  # torch computes it in float32 for 16-bit values too.
        return (function(x.float() * activation.input_scale) * activation.output_scale).to(x.dtype)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def grouped_rms_norm(
        self, x: Tensor, weight: FloatWeight | None, options: NormOptions
    ) -> Tensor:
        groups = x.float().reshape(len(x), -1, options.group_size)
        out = groups * torch.rsqrt(groups.square().mean(-1, keepdim=True) + options.eps)
        if weight is not None:
            out *= options.offset + weight.values.view(-1, options.group_size)
        return out.flatten(1).to(x.dtype)

    def linear_per_head(self, x: Tensor, weight: FloatWeight) -> Tensor:
        dtype = self._product_dtype()
        heads = x.reshape(len(x), len(weight.values), -1).transpose(0, 1)
        with without_autocast(self.device):
            out = torch.bmm(heads.to(dtype), weight.values.to(dtype).mT)
        return out.transpose(0, 1).flatten(1).to(x.dtype).contiguous()

    def allocate_states(self, shape: tuple[int, ...], num_slots: int) -> Tensor:
        size = (SPARE_SLOTS + num_slots, *shape)
        with torch.inference_mode(False):  # Steps outside that mode must be able to write it.
            states = torch.empty(size, dtype=torch.float32, device=self.device)
            states[:SPARE_SLOTS] = 0
        return states

    def plan_states(self, query_starts: Ints, slots: StateSlots) -> Any:
        return StatePlan(self.upload, query_starts, slots)

    def causal_conv(self, x: Tensor, weight: FloatWeight, states: Tensor, plan: Any) -> Tensor:
        with without_autocast(self.device):
            out = _RECURRENT.causal_conv(x.float(), weight.values, states, plan)
        return functional.silu(out).to(x.dtype)

    def gated_delta_rule(
        self, qkv: Tensor, gates: Tensor, states: Tensor, plan: Any, options: DeltaRuleOptions
    ) -> Tensor:
        with without_autocast(self.device):
            out: Tensor = _RECURRENT.gated_delta_rule(
                qkv.float(), gates.float(), states, plan, options
            )
        return out.to(qkv.dtype).contiguous()

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: FloatWeight, options: NormOptions
    ) -> Tensor:
        normed = TorchOps.grouped_rms_norm(self, x.float(), weight, options)
        return (normed * functional.silu(gate.float())).to(x.dtype)

    @honours(*PACKED_CODES)
    def load_quantized(self, source: QuantizedSource) -> PackedWeight:
        return pack(source, lambda array: quantized.to_device(array, self.device))

    def move_quantized_weight(self, weight: Any, *, to_host: bool) -> Any:
        return TorchOps.move_weight(self, weight, to_host=to_host)

    @honours(*PACKED_CODES)
    def quantized_embed(self, ids: Tensor, weight: PackedWeight) -> Tensor:
        with without_autocast(self.device):
            return quantized.embed(ids, weight).to(self.dtype).contiguous()

    @honours(*PACKED_CODES)
    def quantized_linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        with without_autocast(self.device):
            return quantized.linear(x.to(self._product_dtype()), weight).to(self.dtype)

    @honours(*PACKED_CODES)
    def quantized_logits(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return self.quantized_linear(x, weight).float()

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
        with without_autocast(self.device):
            dtype, act = self._product_dtype(), experts.activation(options, self.gated_silu)
            results = experts.run_in_tiles(x, ids, gate_up, down, act, dtype)
            return experts.weighted_sum(results, weights)

    def edit_logits(self, logits: Tensor, edits: LogitEdits) -> Tensor:
        return sampling.edit_logits(logits, edits)

    def draw(
        self, logits: Tensor, settings: DrawSettings, keep_processed: bool
    ) -> tuple[Tensor, Tensor | None]:
        return sampling.draw(logits, settings, keep_processed)

    def logprobs(self, logits: Tensor, ids: Tensor, query: LogprobQuery) -> Scores[Tensor]:
        return sampling.logprobs(logits, ids, query)
