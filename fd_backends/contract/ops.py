"""`Ops`: the operations over which the shared runner and the models are written."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract.arrays import Ints, Tensor
from fd_backends.contract.backend import Rank
from fd_backends.contract.buckets import PureFunction
from fd_backends.contract.graphs import Graphs
from fd_backends.contract.native_rounding import round_quickly
from fd_backends.contract.op_options import (
    PLAIN_EXPERTS,
    Activation,
    AttentionOptions,
    CacheShape,
    ExpertOptions,
    NormOptions,
    RopeOptions,
    RouterOptions,
    Weight,
)
from fd_backends.contract.opt_in import forwards_options
from fd_backends.contract.quantization import QuantizedFormat, QuantizedRows, QuantizedSource
from fd_backends.contract.recurrent import DeltaRuleOptions, States, StateSlots, StateStager
from fd_backends.contract.runner import FreeMemory
from fd_backends.contract.sampling import DrawSettings, LogitEdits, LogprobQuery, Scores
from fd_backends.contract.step import BatchLayout
from fd_backends.contract.weights import WeightSource
from fd_backends.errors import MissingOpsError, UnsupportedError

LayerCache: TypeAlias = Any
"""What `allocate_cache` returned."""
Upload: TypeAlias = Callable[[Sequence[NDArray[Any]]], list[Tensor]]
"""`Ops.upload`, for a part of an `Ops` class that needs no other op."""
Download: TypeAlias = Callable[[], list[NDArray[Any]]]
"""Waits for a copy to the host, and returns arrays that are never written again."""


def _lacks(ops: Ops, op: str) -> MissingOpsError:
    return MissingOpsError(f"{type(ops).__name__} lacks the op {op}")


def load_source(ops: Any, source: WeightSource | QuantizedSource) -> Weight:
    """Load a weight with the op that is meant for it, on an `Ops` or on a wrapper of one."""
    return getattr(ops, source.loader)(source)


def _is_wide(x: Tensor) -> bool:
    """Whether a tensor shows that it has several rows, of more values than a row of ids has."""
    shape: Sequence[int] = getattr(x, "shape", ())
    return len(shape) == 2 and shape[0] > 1 and shape[1] > 32


class Ops(ABC):
    """The operations that a device implements so that the shared runner can run models on it.

    `fd_backends.ops.NumpyOps` defines each result.

    Activations are [rows, width], in the type that the backend computes in; logits are float32.
    Long sums are kept in float32. No op changes its inputs or an earlier result, except `attention`
    its cache, recurrent ops their states, and `all_reduce` its x. Ops take effect in the order of
    the calls, and none needs to block except a `Download` and `wait_for_device`.
    """

    logits_slice_bytes: int = 16 << 20
    """The runner scores a prompt in slices whose logits take at most this much."""
    weight_value_bytes: int | None = None
    """The bytes that one value of a loaded weight takes. The runner uses it to refuse a model that
    cannot fit. None stands for the narrower of the stored format and the dtype."""
    replaced: Mapping[str, str] = MappingProxyType({})
    """By op, the kernel that was given up at start-up and why. Conformance reports show it."""
    graphs_refresh_kept_tensors: bool = False
    """True if a replay also writes every tensor that the last call of the captured function made
    and kept, as a CUDA graph does. Only then can a step from a graph report its routed experts."""
    quantization_group_sizes: Mapping[str, int] = MappingProxyType({"int4": 32, "int8": 32})
    """The groups in which the option `quantization` rounds weights: multiples of 32, or 0 for whole
    rows. Smaller groups are more accurate, so change them only if a kernel needs that."""
    prefers_int8_activations: bool = False
    """True if weights that were made for rounded activations, as a GGUF file's are, should get them
    without the option `quantization`. The backend must declare `Feature.INT8_ACTIVATIONS`."""

    # Memory

    @abstractmethod
    def upload(self, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
        """Copy int32 or float32 arrays, of one or two dimensions, to the device in those types."""

    @abstractmethod
    def download(self, tensors: Sequence[Tensor]) -> Download:
        """Start copying tensors to the host, as int32 or float32.

        The result need not wait for ops that are called after this one.
        """

    def wait_for_device(self, results: Sequence[Tensor]) -> None:
        """Block until the device has finished every op that has been called, so as to time them.

        `results` are the tensors of the latest calls. A barrier for the whole device can ignore
        them. The default downloads a row of each, which is right on any device, but slower.
        """
        [first] = self.upload([np.zeros(1, np.int32)])
        parts = [self.take_rows(x, first) if _is_wide(x) else x for x in results]
        self.download([*parts, first])()

    @abstractmethod
    def load_weight(self, source: WeightSource) -> Weight:
        """Read a weight and its bias, and keep them in any layout that suits their role."""

    @abstractmethod
    def cache_block_bytes(self, shape: CacheShape) -> int:
        """Return the memory that one block of one layer takes."""

    @abstractmethod
    def allocate_cache(self, shape: CacheShape, num_blocks: int) -> LayerCache:
        """Make room for one layer's keys and values, in any layout. It need not be cleared."""

    def view_cache(self, cache: LayerCache, shape: CacheShape, num_blocks: int) -> LayerCache:
        """Return a cache of another shape in the memory of `cache`, so that layers can share it.

        The view has n times as many blocks, each with an n-th of the `cache_block_bytes`. Its
        blocks `n * b` to `n * b + n - 1` lie within block b. Neither shape is latent. The runner
        calls it only if it comes from the class that defines `allocate_cache`, or a subclass of
        that. Otherwise a model whose layers differ in their heads takes more memory.
        """
        return self.allocate_cache(shape, num_blocks)

    @abstractmethod
    def free_memory(self) -> FreeMemory:
        """Return how much of the device's memory is free now."""

    def peak_memory(self, run: Callable[[], object]) -> int | None:
        """Call `run`, and return the most memory that it added. It is free again afterwards.

        Raises `MemoryError` if it does not fit. The default measures nothing and calls nothing;
        the runner then estimates a step's needs.
        """
        return None

    def move_weight(self, weight: Weight, *, to_host: bool) -> Weight:
        """Move a weight to host memory, or back to the device, and return its new handle.

        The default returns the weight as it is, which suits a CPU.
        """
        return weight

    def release_memory(self) -> None:
        """Give what the allocator keeps of dropped tensors back to the driver."""

    def allocate_host(self, rows: int, columns: int) -> Ints:
        """Return int32 host memory of the kind that the device uploads most quickly.

        The shared runner uses it for `ModelRunner.allocate_host`.
        """
        return np.empty((rows, columns), np.int32)

    def warm_up(self) -> None:
        """Compile kernels that the first steps might not reach. It changes no later result."""

    def close(self) -> None:
        """Release what dropping the tensors does not, such as threads. Safe to repeat."""

    # Rows

    @abstractmethod
    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """Select rows: return `x[rows]`, for a two-dimensional x and int32 rows [N]."""

    @abstractmethod
    def carry_tokens(self, ids: Tensor, rows: Tensor, drawn: Tensor, sources: Tensor) -> Tensor:
        """Put the tokens that the previous step drew into this step's input, on the device.

        Returns a copy of `ids` with `ids[rows] = max(drawn[sources], 0)`. All are int32 vectors.
        """

    # Model

    @abstractmethod
    def embed(self, ids: Tensor, weight: Weight) -> Tensor:
        """Look up the embedding's row for each token: int32 [T] -> [T, hidden]."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        """Apply a linear layer, `x @ weight.T + bias`: [T, in] -> [T, out]."""

    def logits(self, x: Tensor, weight: Weight) -> Tensor:
        """Apply the model's output head: [N, hidden] -> float32 [N, V].

        The default calls `linear`, which suits a backend that computes in float32.
        """
        return self.linear(x, weight)

    @abstractmethod
    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Weight, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Add the residual and apply an RMS norm to the sum.

        With `s = x + residual`, or x alone, return `(s / sqrt(mean(s * s) + eps) * weight, s)`.

        All are [T, hidden]. The mean is taken in float32.
        """

    @abstractmethod
    def gated_silu(self, gate_up: Tensor) -> Tensor:
        """Apply the activation of a gated MLP (SwiGLU).

        [T, 2I] -> [T, I]: `gate * sigmoid(gate) * up`, where gate is the first half.
        """

    @abstractmethod
    def rope_angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """Compute the cosines and sines with which `rope` rotates each row.

        int32 [T], float32 [F] -> float32 [T, 2F]: `scale * cos(a)`, then `scale * sin(a)`.

        `a` is position x frequency rounded to float32, as in training. Called once per step.
        """

    @abstractmethod
    def rope(self, qkv: Tensor, angles: Tensor, options: RopeOptions) -> Tensor:
        """Apply the rotary position embedding to the query and key heads of `qkv`.

        In the result, each pair (a, b) has become `(a * cos - b * sin, b * cos + a * sin)`. Value
        heads stay as they are.
        """

    @forwards_options
    def plan_attention(self, layout: BatchLayout, shape: CacheShape) -> Any:
        """Prepare, once per step, what `attention` needs in the layers that share a cache group.

        A step may have several plans, which are all made before its first layer runs.
        """
        return layout

    @abstractmethod
    def attention(
        self, qkv: Tensor, cache: LayerCache, plan: Any, options: AttentionOptions
    ) -> Tensor:
        """Write keys and values to their slots, then attend causally over the cache.

        Returns [T, num_heads * value_dim]. `BatchLayout` says which slots a row may read.
        """

    # Ops that only some models need. A backend that lacks one refuses those models.

    def scale_activations(self, x: Tensor, factor: float) -> Tensor:
        """Return `x * factor`. The factor is not rounded to a 16-bit type first."""
        raise _lacks(self, "scale_activations")

    def load_router(self, source: WeightSource) -> Weight:
        """Read a router's weight [E, hidden] and its correction bias, and round neither."""
        raise _lacks(self, "load_router")

    def load_experts(self, source: WeightSource) -> Weight:
        """Read one projection of all E experts, [E, out, in], and keep it in any layout."""
        raise _lacks(self, "load_experts")

    def move_expert_weight(self, weight: Weight, *, to_host: bool) -> Weight:
        """Do what `move_weight` does, for a handle from `load_router` or `load_experts`.

        The default calls it, which suits a class whose own `move_weight` knows those handles.
        """
        return self.move_weight(weight, to_host=to_host)

    def select_experts(
        self, x: Tensor, router: Weight, options: RouterOptions
    ) -> tuple[Tensor, Tensor]:
        """Route each row: [T, hidden] -> int32 expert ids [T, K], and float32 weights [T, K].

        The logits are `x @ router.T`, and all arithmetic is float32. The best expert comes first,
        and of equal experts or groups the one with the lower id. A row that is not finite gets any
        K different experts.
        """
        raise _lacks(self, "select_experts")

    def apply_experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Weight,
        down: Weight,
        options: ExpertOptions = PLAIN_EXPERTS,
    ) -> Tensor:
        """Pass each row through its chosen experts, and sum their results: [T, hidden] again.

        Expert e gives `gated_silu(x @ gate_up[e].T) @ down[e].T`. Row t sums `weights[t, k]` times
        that of expert `ids[t, k]`, in float32. No row names an expert twice, and an expert may get
        no row or all rows. Neither this op nor `select_experts` may wait for the device in a decode
        step, which may be part of a graph.
        """
        raise _lacks(self, "apply_experts")

    def add_weighted(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        """Return `x + y`, or `x + weights * y` for float32 weights [T, 1], such as a gate's."""
        raise _lacks(self, "add_weighted")

    def join_columns(self, parts: Sequence[Tensor]) -> Tensor:
        """Put N int32 tensors [T, K] side by side in a new one, [T, N * K], for one download."""
        raise _lacks(self, "join_columns")

    # General ops, from which a family builds what the ops above do not cover. They are optional
    # too. Each computes in float32, and rounds its result once, to the type of its input.

    def load_parameter(self, source: WeightSource) -> Weight:
        """Read a vector for `grouped_rms_norm`, or matrices [H, out, in] for `linear_per_head`.

        A vector is not rounded. It may also be for `attention`, as `AttentionOptions.sinks`.
        """
        raise _lacks(self, "load_parameter")

    def move_parameter(self, weight: Weight, *, to_host: bool) -> Weight:
        """Do what `move_weight` does, for a handle from `load_parameter`."""
        return self.move_weight(weight, to_host=to_host)

    def split_columns(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        """Cut activations [T, sum(widths)] into one tensor [T, width] for each positive width."""
        raise _lacks(self, "split_columns")

    def concat_columns(self, parts: Sequence[Tensor]) -> Tensor:
        """Put activations of any widths side by side. It undoes `split_columns`."""
        raise _lacks(self, "concat_columns")

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        """Apply a function to each value of x [T, W], which may be activations or logits."""
        raise _lacks(self, "activate")

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the elementwise product of two activations [T, W]."""
        raise _lacks(self, "multiply")

    def grouped_rms_norm(self, x: Tensor, weight: Weight | None, options: NormOptions) -> Tensor:
        """Apply an RMS norm to each group of columns of x [T, W].

        A group g becomes `g / sqrt(mean(g * g) + eps) * (offset + weight)`. The weight has W
        values, or `group_size` that all groups share. Without one, that factor is left out.
        """
        raise _lacks(self, "grouped_rms_norm")

    def linear_per_head(self, x: Tensor, weight: Weight) -> Tensor:
        """Multiply each head by its own matrix: [T, H * in] -> [T, H * out].

        Head h of the result is `x[:, h * in : (h + 1) * in] @ weight[h].T`.
        """
        raise _lacks(self, "linear_per_head")

    # Recurrent layers, which are optional too. They compute in float32, and keep states in it.

    def allocate_states(self, shape: tuple[int, ...], num_slots: int) -> States:
        """Make room for one float32 state in each slot, in any layout. It need not be cleared."""
        raise _lacks(self, "allocate_states")

    def plan_states(self, query_starts: Ints, slots: StateSlots) -> Any:
        """Prepare, once per step, what `causal_conv` and `gated_delta_rule` need in all layers.

        Sequence s owns the rows `query_starts[s]:query_starts[s + 1]`.
        """
        raise _lacks(self, "plan_states")

    def causal_conv(self, x: Tensor, weight: Weight, states: States, plan: Any) -> Tensor:
        """Convolve each column of x [T, W] along its sequence, apply SiLU, and update the states.

        The weight is a vector from `load_parameter` that holds [K, W]. Row t of the result is
        `silu(sum(weight[k] * x[t - (K - 1) + k] for k in range(K)))`. A state is [K - 1, W]: the
        sequence's last rows of x, oldest first. They stand in for rows before the step's first.
        """
        raise _lacks(self, "causal_conv")

    def gated_delta_rule(
        self, qkv: Tensor, gates: Tensor, states: States, plan: Any, options: DeltaRuleOptions
    ) -> Tensor:
        """Advance each value head's state S [key_dim, value_dim] row by row, and query it.

        `gates` holds a number b for each value head, and then a number a for each. Query and key
        heads are divided by `sqrt(sum of squares + eps)`, and queries by `sqrt(key_dim)` too. Then:

            S = S * exp(-exp(a_log) * softplus(a + dt_bias))
            S = S + outer(k, sigmoid(b) * (v - k @ S))

        The result holds `q @ S` for each value head: [T, num_value_heads * value_dim].
        """
        raise _lacks(self, "gated_delta_rule")

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Weight, options: NormOptions
    ) -> Tensor:
        """Return `grouped_rms_norm(x, weight, options) * silu(gate)`, rounded once."""
        raise _lacks(self, "gated_rms_norm")

    def make_state_stager(self, max_rows: int) -> StateStager | None:
        """Return a `plan_states` for steps that graphs run, or None to run them without graphs.

        Such a step has as many sequences as rows: drafts stay in their sequence, and the last
        sequences may be empty. Plans for one number of rows keep all that differs between them at
        the same addresses. The function may return None to decline a step.
        """
        return None

    # Quantized weights. The defaults dequantize them while loading, which saves no memory. A class
    # that overrides `load_quantized` must override the ops that take its handles too.

    def round_weights(self, values: NDArray[Any], format: QuantizedFormat) -> QuantizedRows:
        """Round float rows on the host to integer codes and bfloat16 scales. Blocks.

        The last group is padded with zeros. A group that is not finite gets NaN as its scale. An
        override must give the same bits as the default, which runs natively where `cpu` is built.
        """
        return round_quickly(values, format)

    def nearest_format(self, source: QuantizedSource) -> QuantizedFormat | None:
        """Name the format to which `quantization="convert"` rounds a weight that no kernel takes.

        It must be one that `round_weights` makes. None, the default, keeps the weight as it is.
        """
        return None

    @forwards_options
    def load_quantized(self, source: QuantizedSource) -> Weight:
        """Read a quantized weight and its bias, and keep them in any layout."""
        return load_source(self, source.dequantized())

    def move_quantized_weight(self, weight: Weight, *, to_host: bool) -> Weight:
        """Do what `move_weight` does, for a handle from `load_quantized`."""
        return self.move_weight(weight, to_host=to_host)

    @forwards_options
    def quantized_embed(self, ids: Tensor, weight: Weight) -> Tensor:
        """Do what `embed` does, with the dequantized weight."""
        return self.embed(ids, weight)

    @forwards_options
    def quantized_linear(self, x: Tensor, weight: Weight) -> Tensor:
        """Do what `linear` does, with the dequantized weight, and x rounded if the format asks."""
        return self.linear(x, weight)

    @forwards_options
    def quantized_logits(self, x: Tensor, weight: Weight) -> Tensor:
        """Do what `quantized_linear` does, for the output head. The result is float32."""
        return self.logits(x, weight)

    @forwards_options
    def apply_quantized_experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Weight,
        down: Weight,
        options: ExpertOptions = PLAIN_EXPERTS,
    ) -> Tensor:
        """Do what `apply_experts` does, with the products of `quantized_linear`."""
        given = () if options == PLAIN_EXPERTS else (options,)
        return self.apply_experts(x, ids, weights, gate_up, down, *given)

    # Fusions, which default to the ops above

    @forwards_options
    def upload_step(
        self, arrays: Sequence[Ints], layout: BatchLayout, shape: CacheShape
    ) -> tuple[list[Tensor], Any]:
        """Put all of a forward pass's inputs on the device: `upload`, and `plan_attention`."""
        return self.upload(arrays), self.plan_attention(layout, shape)

    @forwards_options
    def rope_attention(
        self,
        qkv: Tensor,
        angles: Tensor,
        rope: RopeOptions,
        cache: LayerCache,
        plan: Any,
        options: AttentionOptions,
    ) -> Tensor:
        """Run `rope` and then `attention`. The models call only this, so a device may fuse them.

        In latent attention too, only the query and key heads are rotated.
        """
        if not options.latent_dim:
            return self.attention(self.rope(qkv, angles, rope), cache, plan, options)
        query_width, key_width, *others = options.qkv_widths
        queries, keys, latents = self.split_columns(qkv, [query_width, key_width, sum(others)])
        # `rope` expects value heads as wide as the keys, so the keys stand in for them.
        rotated = self.rope(self.concat_columns([queries, keys, keys]), angles, rope)
        heads, _ = self.split_columns(rotated, [query_width + key_width, key_width])
        return self.attention(self.concat_columns([heads, latents]), cache, plan, options)

    @forwards_options
    def make_graphs(self, shape: CacheShape, max_rows: int, max_blocks: int) -> Graphs | None:
        """Return the `Graphs` that will replay decode steps, or None if the device has none.

        The steps' block tables are at most [max_rows, max_blocks].
        """
        return None

    def compile(self, function: PureFunction) -> PureFunction:
        """Return a compiled `function(weights, caches, inputs)`, for a backend with `Buckets`.

        `StaticRunner` passes the model, its head and the ops on rows through it, once each, and
        calls each result with every bucket. The function only calls ops, and which ones depends
        on nothing but the shapes of its arguments. Their values change, those of weights too.

        `weights` maps names to handles, `caches` lists each `LayerCache` and `States` once, and
        `inputs` holds tensors and plans. It returns the caches, and a tuple of tensors. The runner
        keeps only the caches that come back, so those that go in may be donated. If arrays cannot
        be written in place, make each cache a list of one array, which the op replaces.

        Plans and sampling stay outside. They get padded host arrays, and may compile for each of
        their shapes, each kind of edit, `keep_processed` and `LogprobQuery.width`.
        """
        return function

    # Collectives, for `Feature.TENSOR_PARALLEL`. Every rank gets the same bits.

    def join_ranks(self, rank: Rank) -> None:
        """Connect to the other ranks. A process joins one group, but may do so repeatedly."""
        raise UnsupportedError(f"{type(self).__name__} has no collectives")

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum of the ranks' x. Unlike other ops, it may overwrite x."""
        raise NotImplementedError

    def all_gather(self, x: Tensor) -> Tensor:
        """Join the ranks' x side by side: [T, W] -> [T, ranks * W]."""
        raise NotImplementedError

    def own_columns(self, x: Tensor) -> Tensor:
        """Return this rank's share of the columns: [T, ranks * W] -> [T, W]."""
        raise NotImplementedError

    # Sampling

    @abstractmethod
    def edit_logits(self, logits: Tensor, edits: LogitEdits) -> Tensor:
        """Apply penalties, biases and masks to logits: [R, V] -> [R, V].

        A row that no edit names keeps its bits.
        """

    @abstractmethod
    def draw(
        self, logits: Tensor, settings: DrawSettings, keep_processed: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Draw one token from each row of logits.

        Return the drawn int32 ids [R] and, if asked, the processed logits [R, V].

        `keep_processed` has no effect on the ids.
        """

    @abstractmethod
    def logprobs(self, logits: Tensor, ids: Tensor, query: LogprobQuery) -> Scores[Tensor]:
        """Score int32 ids [N] under logits [N, V]. The id of a failed draw is negative."""
