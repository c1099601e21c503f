"""`Backend`: what a plugin hands to the core."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, Final

import pluggy

from fd_backends.contract.buckets import Buckets
from fd_backends.contract.runner import ModelRunner
from fd_backends.errors import UnsupportedError

SUPPORTED_INTERFACE_VERSIONS: Final = range(1, 2)
USUAL_BLOCK_SIZE: Final = 16

hookimpl: Final = pluggy.HookimplMarker("fd_backends")
"""Marks each hook that a plugin implements, such as `fd_backends_get_backends`."""


class Feature(str, Enum):
    """Optional abilities. The engine relies on one only if the backend names it.

    Prefill, decode, sampling hooks, guided decoding and prompt logprobs are not optional.
    """

    BATCH_INVARIANT = "batch_invariant"
    """A row's results are the same bits under every schedule."""
    OVERLAP = "overlap"
    """Two steps may be in flight, linked by `StepBatch.carried`."""
    NUM_THREADS = "num_threads"
    """`RunnerOptions.num_threads` takes effect."""
    DETERMINISTIC = "deterministic"
    """With `RunnerOptions.deterministic`, the runner is batch invariant."""
    GRAPHS = "graphs"
    """Steps are replayed from captured graphs, unless `RunnerOptions.enforce_eager`."""
    WEIGHT_UPDATE = "weight_update"
    """The runner can replace its weights and free its memory. `OpsRunner` always can."""
    TENSOR_PARALLEL = "tensor_parallel"
    """A runner holds the shard that `RunnerOptions.rank` names. The backend must pickle."""
    INT8_ACTIVATIONS = "int8_activations"
    """Products honour `QuantizedFormat.int8_activations`, as the modes w8a8 and w4a8 need."""

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True, kw_only=True, slots=True)
class RunnerLimits:
    """What a backend's own `ModelRunner` cannot go beyond. The defaults set no limit.

    The engine keeps within them, and the conformance suite checks the runner within them. A backend
    on `Ops` needs none: it gives each kernel limits, and the portable op does the rest. `Buckets`
    imply some.
    """

    max_model_len: int | None = None
    """The longest context."""
    max_num_batched_tokens: int | None = None
    """The most rows in a step."""
    max_num_seqs: int | None = None
    """The most sequences in a step, and the most sampled rows."""
    max_cache_slots: int | None = None
    """The most tokens that the cache may hold: its blocks times their size."""
    max_vocab_size: int | None = None
    head_dims: Collection[int] | None = None
    max_logprobs: int | None = None
    """The most top tokens that a `LogprobQuery` lists."""

    def __post_init__(self) -> None:
        for name, value in self.stated().items():
            values = value if name == "head_dims" else [value]
            if not (
                isinstance(values, Collection)
                and len(values)
                and all(type(one) is int and one > 0 for one in values)
            ):
                kind = "a tuple of positive integers" if values is value else "a positive integer"
                raise ValueError(f"RunnerLimits.{name} must be {kind}, not {value!r}")

    def stated(self) -> dict[str, Any]:
        """The limits that are set, by name."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True, kw_only=True, slots=True)
class Capabilities:
    """What a backend promises."""

    interface_version: int
    """The version of this contract that the backend was written for. Write the number itself."""
    dtypes: tuple[str, ...]
    """The types that it computes in, the default first: "float32", "bfloat16", "float16"."""
    features: frozenset[str] = frozenset()
    limits: RunnerLimits = RunnerLimits()
    buckets: Buckets | None = None
    """For a device with static shapes. They lower `limits`, and the scheduler tries to fill them.
    Give `StaticRunner` the same ones."""

    def __post_init__(self) -> None:
        if self.buckets is None:
            return
        if Feature.GRAPHS in self.features:
            raise ValueError("a backend with buckets compiles every step; leave Feature.GRAPHS out")
        stated = self.limits.stated()
        for name, largest in self.buckets.limits().items():
            stated[name] = min(largest, stated.get(name, largest))
        object.__setattr__(self, "limits", RunnerLimits(**stated))


@dataclass(frozen=True, kw_only=True, slots=True)
class Probe:
    """The devices that a backend found, or why it found none."""

    devices: tuple[str, ...] = ()
    """A description of each. `RunnerOptions.device` indexes them."""
    reason: str = ""
    remedy: str = ""
    """The command that installs what is missing, if there is one."""
    no_chip: bool = False
    """The machine shows no sign of the chip, so `auto` passes over it without a warning."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Rank:
    """One of the processes, all on one machine, that share a model. Each gets every call."""

    index: int = 0
    size: int = 1
    folder: Path = Path()
    """An empty folder through which the ranks may find each other."""
    port: int = 0
    """Or a free port on the loopback."""


@dataclass(frozen=True, kw_only=True, slots=True)
class RunnerOptions:
    """The user's choices, already checked against the capabilities and the probe."""

    dtype: str
    device: int = 0
    num_threads: int | None = None
    """Set only for a backend that declares `Feature.NUM_THREADS`."""
    deterministic: bool = False
    """Set only for a backend that declares `Feature.DETERMINISTIC`."""
    enforce_eager: bool = False
    """Set only for a backend that declares `Feature.GRAPHS`."""
    rank: Rank = Rank()
    """Set only for a backend that declares `Feature.TENSOR_PARALLEL`."""
    models: Mapping[str, object] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )
    """The plugins' model families, by architecture. Only `OpsRunner` has a use for them."""


class Backend(ABC):
    """A named way to run models. Making one is cheap, and imports no framework."""

    name: str
    capabilities: Capabilities
    priority: int = 0
    """`backend="auto"` takes the available backend with the highest. The native `cpu` has 50."""
    ray_resource: str = "CPU"
    """What Ray calls one of its devices: "CPU", "GPU", or a custom resource."""
    ranks_share_device: bool = False
    """True for a CPU. Otherwise rank r takes the r-th device after the chosen one."""
    max_num_seqs: int = 64
    """The default of the engine's option."""
    max_num_batched_tokens: int = 512
    """The default of the engine's option."""
    block_sizes: tuple[int, ...] = ()
    """The sizes of cache block that it is made for, the default first. With none, the default is 16
    and the runner judges any other size."""
    takes_other_block_sizes: bool = False
    """True if other sizes work too, though more slowly. Otherwise the engine refuses them."""

    @abstractmethod
    def probe(self) -> Probe:
        """Ask the runtime for its devices. An importable library is no proof of a device."""

    @abstractmethod
    def create_runner(self, options: RunnerOptions) -> ModelRunner[Any]:
        """Return a runner with no model yet. Import the framework here."""

    def emulated(self) -> Backend:
        """Return a twin that runs this backend's own code without its chip, for `emulate=True`."""
        raise UnsupportedError(f"backend {self.name!r} has no emulation; leave `emulate` off")
