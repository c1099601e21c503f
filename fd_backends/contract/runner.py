"""`ModelRunner`: the seam between the engine and a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from fd_backends.contract.arrays import Floats, Ints
from fd_backends.contract.quantization import QuantizationMode
from fd_backends.contract.sampling import LogitEdits, SamplingPlan
from fd_backends.contract.step import StepBatch, StepResult
from fd_backends.contract.weights import WeightUpdate
from fd_backends.errors import MissingOpsError

_Handle = TypeVar("_Handle")
KvCacheDtype = Literal["float16", "bfloat16", "int8"]
"""The narrow types in which a cache may keep keys and values."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ModelSpec:
    """The model to load, and the bounds that every later step keeps to."""

    folder: Path
    """A local folder with `model.safetensors`, or its shards and their index. For a runner that
    `quantizes`, it may be a GGUF file instead, whose metadata is then in `config`."""
    config: Mapping[str, Any]
    """`config.json` with the user's overrides. Use it in place of the file."""
    load_format: Literal["safetensors", "dummy"] = "safetensors"
    """"dummy" asks for seeded random weights; the folder may then hold none."""
    max_model_len: int | None = None
    """The longest sequence. None asks for the longest that the model supports."""
    block_size: int = 16
    """Cache slots per block."""
    max_num_batched_tokens: int = 512
    """The most rows in a step."""
    max_num_seqs: int = 64
    """The most sequences in a step."""
    max_draft_rows: int = 0
    """With speculative decoding, the most rows that a step samples beyond one for each sequence."""
    on_progress: Callable[[int, int], None] | None = None
    """May be called while loading, with the units done and their total."""
    quantization: Literal[QuantizationMode, "convert"] | None = None
    """How to round the weights, here and in every update. Set only if `ModelRunner.quantizes`."""
    max_cache_groups: int = 1
    """The most block tables that the engine keeps for a sequence. See `ModelInfo.cache_groups`."""
    kv_cache_dtype: Literal[KvCacheDtype, "auto"] | None = None
    """The cache's type, or None for the type that the runner computes in. With "auto", the runner
    may narrow it where activations are rounded. Set only if `ModelRunner.narrows_cache`."""

    @property
    def max_sampled_rows(self) -> int:
        """The most rows that a step samples, by which a runner sizes its logits and graphs."""
        return min(self.max_num_seqs + self.max_draft_rows, self.max_num_batched_tokens)


@dataclass(frozen=True, kw_only=True, slots=True)
class ExpertLayers:
    """Where a mixture-of-experts model has its routers, and what they choose from."""

    is_sparse: tuple[bool, ...]
    """For each of the model's layers, whether it has experts."""
    num_experts: int
    top_k: int


@dataclass(frozen=True, kw_only=True, slots=True)
class CacheGroup:
    """Layers that share a block table. All groups take their blocks from the one cache."""

    sliding_window: int | None = None
    """No row needs more than so many of the last positions, so the engine frees older blocks."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ModelInfo:
    """What the engine needs to know of a loaded model."""

    vocab_size: int
    """V, the width of the logits. It may exceed the tokenizer's size."""
    max_model_len: int
    """`ModelSpec.max_model_len`, or the model's own limit where that was None."""
    block_bytes: int
    """The memory that one cache block takes, over all layers of a cache group."""
    experts: ExpertLayers | None = None
    """Set by a runner that reports `StepResult.routed_experts` in every step."""
    cache_groups: tuple[CacheGroup, ...] = (CacheGroup(),)
    """Each step has a layout for each, and groups without a window come first. By default there
    is one block table, which keeps every position."""
    state_bytes: int = 0
    """For a model with recurrent layers, the memory that one slot of `StateSlots` takes."""
    kv_cache_dtype: KvCacheDtype | None = None
    """The cache's type, unless it is the one that the runner computes in."""


@dataclass(frozen=True, kw_only=True, slots=True)
class FreeMemory:
    """The memory that a cache could take."""

    num_bytes: int
    shared_with_host: bool
    """True for ordinary RAM, where a page costs nothing until it is touched. The engine then
    leaves room for other programs and touches as few blocks as it can."""
    total_bytes: int | None = None
    """All of the device's memory. The option `gpu_memory_utilization` needs it."""
    used_bytes: int | None = None
    """What this runner's weights and largest step take, which that option counts. With None, it
    counts all memory that is not free, other programs' too."""


class ModelRunner(ABC, Generic[_Handle]):
    """Runs steps of one model on one device.

    The engine calls `load_model`, `free_memory`, `allocate_cache` and `warm_up` in that order, then
    for each step `forward`, `sample` and `collect`, and at last `close`. `warm_up` may be left out,
    and `free_memory` asked again. Calls never overlap in time, but may come from different threads.

    Between steps a runner holds weights and the cache. It knows nothing about requests and has no
    random generator. The same steps give the same bits, whatever queries and spans they carry.
    With `Feature.BATCH_INVARIANT`, a row's bits depend only on the tokens up to it.

    With `Feature.OVERLAP` the order may be forward(t + 1), collect(t), sample(t + 1). At most two
    steps are then in flight, and they take effect in order.
    """

    reuses_output_buffers: bool = False
    """If True, the arrays of a `StepResult` stay valid only until the next call to the runner.
    If False, they are never written again."""
    quantizes: bool = False
    """Whether `load_model` honours `ModelSpec.quantization`. The engine refuses it otherwise."""
    narrows_cache: bool = False
    """Whether `load_model` honours `ModelSpec.kv_cache_dtype`, or else refuses it by name."""

    @property
    @abstractmethod
    def architectures(self) -> Collection[str]:
        """The values of `architectures` in `config.json` that this runner can run.

        The engine reads it before loading. To list one is to support its biases, tied heads,
        sliding windows and RoPE scalings. `OpsRunner` lists every family, and its `load_model`
        raises `MissingOpsError` if the ops cannot run one.
        """

    def check_before_download(self, spec: ModelSpec) -> None:
        """Raise `ModelError` if `spec.config` alone shows that the weights cannot fit in memory.

        The engine calls it before it fetches a hub model's weights, which the folder then lacks.
        """

    @abstractmethod
    def load_model(self, spec: ModelSpec) -> ModelInfo:
        """Put the weights on the device. Blocks.

        Raises `ModelError`, naming the option or weight, for anything that it would not honour,
        and `UnsupportedError` for a `block_size` that it cannot use. Each of `Backend.block_sizes`
        must work, or 16 if the backend names none.
        """

    @abstractmethod
    def free_memory(self) -> FreeMemory:
        """Return the memory that is left for the cache.

        That is what the weights and the working memory of the largest step do not need.
        """

    @abstractmethod
    def allocate_cache(self, num_blocks: int) -> None:
        """Make room for blocks 0 to `num_blocks - 1`, in any layout. It need not be cleared."""

    def allocate_states(self, num_slots: int) -> None:
        """Make room for the recurrent states of slots 0 to `num_slots - 1`, uncleared.

        It follows each `allocate_cache`, but only if `ModelInfo.state_bytes` is not 0.
        """
        raise MissingOpsError(
            f"the model has recurrent layers, and {type(self).__name__} lacks allocate_states"
        )

    def warm_up(self) -> None:
        """Compile or capture ahead of time. It may write any slot, and changes no later result."""

    def allocate_host(self, rows: int, columns: int) -> Ints:
        """Return int32 host memory for grammar masks, such as pinned memory. It may hold anything.

        The engine fills it, and passes its leading rows as `TokenMasks.words`. It writes them
        again only after that step has been collected. Masks may also come from other memory.
        """
        return np.empty((rows, columns), np.int32)

    @abstractmethod
    def forward(self, batch: StepBatch) -> _Handle:
        """Start the forward pass, its cache writes and the scoring of spans. Need not block.

        Logits for spans are made in slices, so that they take under 300 MB for any rows x V.
        """

    @abstractmethod
    def read_logits(self, step: _Handle, edits: LogitEdits, rows: Ints) -> Floats:
        """Return a new array [len(rows), V] of edited logits, for hooks that want a whole row.

        `edits` covers all R sampled rows and `rows` indexes them. Called between `forward` and
        `sample`, if at all, and has no effect on either. Blocks.
        """

    @abstractmethod
    def sample(self, step: _Handle, plan: SamplingPlan) -> None:
        """Start drawing the tokens. Called at most once, and not if R is 0. Need not block."""

    @abstractmethod
    def collect(self, step: _Handle) -> StepResult:
        """Wait for the step and return its results. Called once per step, in order."""

    # With `Feature.WEIGHT_UPDATE`. Apart from `check_weights`, no step is then in flight.

    def check_weights(self, update: WeightUpdate) -> None:
        """Raise the `ModelError` that `update_weights` would, and change nothing."""
        raise NotImplementedError

    def release_cache(self) -> None:
        """Undo `allocate_cache`, `allocate_states` and `warm_up`. They come again before a step."""
        raise NotImplementedError

    def update_weights(self, update: WeightUpdate) -> None:
        """Put new weights on the device, after `release_cache`. If it raises, the old ones stay.

        Results are then those of a new runner that had loaded them.
        """
        raise NotImplementedError

    def offload_weights(self, *, discard: bool) -> None:
        """Move the weights to the host, or drop them, after `release_cache`. It may be repeated."""
        raise NotImplementedError

    def restore_weights(self) -> None:
        """Bring back the weights that `offload_weights` kept."""
        raise NotImplementedError

    def close(self) -> None:
        """Release the device's memory and threads. Safe at any stage, and safe to repeat."""
