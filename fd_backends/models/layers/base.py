"""`Layer`, and what a layer is given: a device when it is loaded, and a step when it runs."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from fd_backends.contract import (
    CacheShape,
    KvCacheDtype,
    LayerCache,
    ModelError,
    Ops,
    Rank,
    RouterOptions,
    Tensor,
    Weight,
)
from fd_backends.contract.opt_in import options_set_in
from fd_backends.models.layers.rotary import Rotary
from fd_backends.models.weights import WeightSpec


class RoutesTokens(Protocol):
    """A `Router`, as far as the layers around it need to know it."""

    @property
    def num_experts(self) -> int:
        """How many experts it chooses from."""

    @property
    def options(self) -> RouterOptions:
        """How it chooses."""


@dataclass(frozen=True, slots=True)
class Device:
    """One rank's ops and loaded weights, as one layer sees them."""

    ops: Ops
    rank: Rank
    weights: Mapping[str, Weight]
    prefix: str = ""
    rotations: list[Rotary] = dataclasses.field(default_factory=list)
    """The different rotations that the model's layers have asked for."""
    routed: list[Tensor] = dataclasses.field(default_factory=list)
    """The expert ids that each router has chosen so far in the forward pass that is running."""
    quantized: Collection[str] = ()
    """The weights whose handles come from `Ops.load_quantized`."""
    dtype: str = "float32"
    """The type of the activations."""
    on_options: Callable[[Collection[str]], None] = lambda names: None
    """How the runner learns of the opt-in options that the layers set."""
    kv_cache_dtype: KvCacheDtype | None = None
    """The type of the caches, which a layer passes on in its `AttentionOptions`."""

    def require_options(self, *options: object) -> None:
        """Make the ops fit for these options, such as `AttentionOptions`, or refuse the model.

        A layer that sets an opt-in field must call it in `bind`, before it looks the op up.
        """
        self.on_options(options_set_in(*options))

    def weight(self, name: str) -> Weight:
        """The handle of a weight that this layer has declared."""
        return self.weights[self.prefix + name]

    def is_quantized(self, name: str) -> bool:
        """Whether a weight that this layer has declared is for the quantized ops."""
        return self.prefix + name in self.quantized

    def within(self, name: str) -> Device:
        """The device as a part of this layer sees it, whose weights were declared `within` it."""
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def add(self, x: Tensor, residual: Tensor | None) -> Tensor:
        """Return `x + residual`, or x if there is no residual yet. It needs `add_weighted`."""
        return x if residual is None else self.ops.add_weighted(x, residual, None)

    def summed(self, forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """The function that adds up what `forward` gives on each rank."""
        ops = self.ops
        return forward if self.rank.size == 1 else lambda x: ops.all_reduce(forward(x))

    def scaled(self, forward: Callable[..., Tensor], factor: float) -> Callable[..., Tensor]:
        """The function that multiplies what `forward` gives. With a factor of 1, it needs no op."""
        ops = self.ops
        return forward if factor == 1 else lambda *x: ops.scale_activations(forward(*x), factor)

    def angles_index(self, rotary: Rotary) -> int:
        """Where each `Step.angles` will have this rotation. Layers with the same one share it."""
        if rotary not in self.rotations:
            self.rotations.append(rotary)
        return self.rotations.index(rotary)


class Step(NamedTuple):
    """What attention needs to know of the step that is running."""

    angles: Sequence[Tensor]
    """The result of `Ops.rope_angles` for each of the model's rotations."""
    plan: Any
    """The result of `Ops.plan_attention` for this layer's cache, or of `Ops.plan_states` if it has
    recurrent states. None if it keeps neither."""
    kept: Any = None
    """A dict in which this forward pass's layers leave things for later ones, by any name."""


@dataclass(frozen=True, kw_only=True, slots=True)
class CacheSpec:
    """What one layer keeps of earlier tokens on one rank: paged keys and values."""

    num_kv_heads: int
    head_dim: int
    sliding_window: int | None = None
    """It reads only so many of the last positions, so that older blocks can be freed."""
    latent_dim: int | None = None
    """See `AttentionOptions.latent_dim`."""
    shared_as: str | None = None
    """Layers with equal specs that have such a name all get the same cache."""
    uneven_keys: bool = dataclasses.field(default=False, compare=False)
    """Whether a bias or a norm's weight can make a few of a key's numbers dwarf the rest, which
    one int8 scale would then lose. `kv_cache_dtype="auto"` keeps such keys in 16 bits."""

    def shape(self, block_size: int, dtype: KvCacheDtype | None = None) -> CacheShape:
        """Return the shape of its cache."""
        return CacheShape(
            block_size=block_size,
            num_kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            latent_dim=self.latent_dim,
            kv_cache_dtype=dtype,
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class StateSpec:
    """What one recurrent layer keeps of a sequence on one rank, in place of a cache."""

    shapes: tuple[tuple[int, ...], ...]
    """The layer's `cache` argument is a tuple, with a result of `Ops.allocate_states` for each."""


class Layer(ABC):
    """A part of a model. It holds only sizes and options, so write it as a frozen dataclass.

    Every method but `bind` defaults to what its sublayers say together, so a layer that is built
    from others needs only `bind`.
    """

    @abstractmethod
    def bind(self, device: Device) -> Callable[..., Any]:
        """Return its forward pass over loaded weights. That calls ops, and does no arithmetic."""

    def sublayers(self) -> Iterable[Layer]:
        """The layers that it is built from. By default, those of its fields that are layers."""
        fields: Sequence[Any] = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        values = (getattr(self, field.name) for field in fields)
        return [value for value in values if isinstance(value, Layer)]

    def weights(self) -> Iterable[WeightSpec]:
        """Declare its weights, with their tensors in a checkpoint and the axes that ranks share."""
        return weights_of(*self.sublayers())

    def needed_ops(self) -> Iterable[str]:
        """Name the ops and opt-in options that a backend may lack, which then refuses the model."""
        return [op for layer in self.sublayers() for op in layer.needed_ops()]

    def cache_spec(self, ranks: int) -> CacheSpec | None:
        """Say what each of so many ranks keeps of earlier tokens for it, if anything."""
        specs = [spec for layer in self.sublayers() if (spec := layer.cache_spec(ranks))]
        if len(specs) > 1:
            raise ModelError(
                f"{type(self).__name__} has {len(specs)} parts that keep a cache; "
                "a layer may have one"
            )
        return specs[0] if specs else None

    def state_spec(self, ranks: int) -> StateSpec | None:
        """Say what recurrent states each of so many ranks keeps for it, if any."""
        specs = [spec for layer in self.sublayers() if (spec := layer.state_spec(ranks))]
        if specs and (len(specs) > 1 or self.cache_spec(ranks)):
            raise ModelError(
                f"{type(self).__name__} has a part with recurrent states, and so may have no other "
                "that keeps states or a cache"
            )
        return specs[0] if specs else None

    def rotations(self) -> Iterable[Rotary]:
        """Name its rotary embeddings. The one that reaches least far limits the context."""
        return [rotary for layer in self.sublayers() for rotary in layer.rotations()]

    def routers(self) -> Iterable[RoutesTokens]:
        """Name the routers whose choice of experts it appends to `Device.routed`.

        By default that is its attribute `router`, if it has one.
        """
        if router := getattr(self, "router", None):
            return [router]
        return [router for layer in self.sublayers() for router in layer.routers()]


def weights_of(*layers: Layer | None) -> Iterator[WeightSpec]:
    """The weights of those layers that are present, in order."""
    for layer in filter(None, layers):
        yield from layer.weights()


AttentionForward = Callable[[Tensor, LayerCache, Step], Tensor]
