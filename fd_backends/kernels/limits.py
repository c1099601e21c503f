"""`Limits`: the inputs that a kernel takes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from fd_backends.contract import (
    GGUF_TYPES,
    QUANTIZATION_BLOCK,
    AttentionOptions,
    BatchLayout,
    CacheShape,
    DeltaRuleOptions,
    QuantizedFormat,
    QuantizedSource,
    RopeOptions,
    WeightSource,
)

WEIGHT_LIMITS: Final = frozenset(
    (
        "output_multiple",
        "bias",
        "max_experts",
        "intermediate_multiple",
        "codes",
        "weight_group_sizes",
        "zero_points",
        "act_order",
        "int8_activations",
    )
)
"""The fields of `Limits` that are compared with a handle's `WeightFacts`."""
HeadOptions = AttentionOptions | RopeOptions | DeltaRuleOptions
"""The options that `Limits.head_dims` is compared with."""

_CODES: Final = ("int4", "int8", "fp8", "mxfp4", *GGUF_TYPES)


@dataclass(frozen=True, kw_only=True, slots=True)
class StepFacts:
    """The facts about a step that decide whether an attention kernel can take it."""

    shape: CacheShape
    longest: int
    """No sequence has more positions than this."""
    decode_only: bool
    """Whether every sequence brings one row."""

    @classmethod
    def of(cls, layout: BatchLayout, shape: CacheShape) -> StepFacts:
        """Collect the facts of a whole step."""
        return cls(
            shape=shape,
            longest=int(layout.seq_lens.max()),
            decode_only=bool((np.diff(layout.query_starts) == 1).all()),
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class WeightFacts:
    """The facts about a weight that decide whether a kernel can take it.

    Limits on weights are compared with the handle's attribute `facts`. The portable classes'
    handles have it, and one of your own gets it from `WeightFacts.of(source)`.
    """

    shape: tuple[int, ...]
    """[out, in], or [E, out, in]."""
    biased: bool = False
    format: QuantizedFormat | None = None
    act_order: bool = False
    """Whether its inputs are shuffled among its columns."""

    @classmethod
    def of(cls, source: WeightSource | QuantizedSource) -> WeightFacts:
        """Collect the facts of a weight that is about to be loaded."""
        facts = cls(shape=source.shape, biased=source.bias is not None)
        if isinstance(source, WeightSource):
            return facts
        return dataclasses.replace(facts, format=source.format, act_order=source.places is not None)


@dataclass(frozen=True, kw_only=True, slots=True)
class Limits:
    """States which inputs a kernel can take. The defaults set no limit.

    What a kernel may never have heard of defaults to "no" instead: an opt-in option reaches it only
    if it is marked with `honours`. A new field here must do the same.
    """

    dtypes: Collection[str] | None = None
    """The types that it computes in. They are compared with the `dtype` attribute of the ops."""
    block_sizes: Collection[int] | None = None
    head_dims: Collection[int] | None = None
    """In the gated delta rule, the keys' size and the values' must both be among them."""
    group_sizes: Collection[int] | None = None
    """How many query heads may share a key head."""
    max_context: int | None = None
    """The most positions that a sequence may have."""
    sliding_window: bool = True
    """False if it has no window. It is still used while a layer's window hides no key."""
    decode_only: bool = False
    """True if it takes only steps in which every sequence brings one row."""
    max_rows: int | None = None
    """The most rows that the op's first tensor may have."""
    width_multiple: int | None = None
    """The width of the op's first tensor must be a multiple of this."""
    min_rows: int | None = None
    """The fewest rows that the op's first tensor may have."""

    # Products
    output_multiple: int | None = None
    """The width of the result must be a multiple of this."""
    bias: bool = True
    """False if it cannot add a bias."""

    # Experts
    max_experts: int | None = None
    max_top_k: int | None = None
    intermediate_multiple: int | None = None
    """An expert's inner width must be a multiple of this."""

    # Quantized weights
    codes: Collection[str] | None = None
    """Some of `QuantizedFormat.codes`. Without this limit, the opt-in ones need `honours`."""
    weight_group_sizes: Collection[int] | None = None
    """How many columns may share a scale. 0 stands for a whole row."""
    zero_points: bool = True
    """False if it takes no groups that have zero points of their own."""
    act_order: bool = True
    """False if it takes no weight whose inputs are shuffled, as GPTQ's `desc_act` does."""
    int8_activations: bool = True
    """False if it cannot round its input to 8 bits."""

    def __post_init__(self) -> None:
        for name in (
            "dtypes",
            "block_sizes",
            "head_dims",
            "group_sizes",
            "codes",
            "weight_group_sizes",
        ):
            values = getattr(self, name)
            if values is not None and (isinstance(values, str | int) or not values):
                raise ValueError(f"Limits.{name} must be a tuple of values, not {values!r}")
        for name in (
            "max_context",
            "max_rows",
            "width_multiple",
            "min_rows",
            "output_multiple",
            "max_experts",
            "max_top_k",
            "intermediate_multiple",
        ):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"Limits.{name} must be at least 1, not {value!r}")
        if not {*(self.codes or ())} <= {*_CODES}:
            raise ValueError(f"Limits.codes must be among {_CODES}, not {self.codes!r}")
        if any(size < 0 or size % QUANTIZATION_BLOCK for size in self.weight_group_sizes or ()):
            raise ValueError(
                f"Limits.weight_group_sizes must be 0 or multiples of {QUANTIZATION_BLOCK}, "
                f"not {self.weight_group_sizes!r}"
            )
        if self.min_rows and self.max_rows and self.min_rows > self.max_rows:
            raise ValueError(f"Limits.min_rows={self.min_rows} exceeds max_rows={self.max_rows}")

    def stated(self) -> dict[str, object]:
        """Return the limits that differ from their defaults, by name."""
        return {
            field.name: value
            for field in dataclasses.fields(self)
            if (value := getattr(self, field.name)) != field.default
        }

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.stated().items())

    def take_step(self, facts: StepFacts) -> bool:
        """Tell whether a step lies within the limits, whatever its layer's options."""
        return (
            _among(facts.shape.block_size, self.block_sizes)
            and _among(facts.shape.head_dim, self.head_dims)
            and facts.longest <= (self.max_context or facts.longest)
            and (facts.decode_only or not self.decode_only)
        )

    def take_heads(self, options: HeadOptions, longest: int | None) -> bool:
        """Tell whether a layer lies within the limits.

        `longest` is the step's, if that is known.
        """
        if isinstance(options, DeltaRuleOptions):
            return all(_among(dim, self.head_dims) for dim in (options.key_dim, options.value_dim))
        window = options.sliding_window if isinstance(options, AttentionOptions) else None
        return (
            _among(options.head_dim, self.head_dims)
            and _among(options.num_heads // options.num_kv_heads, self.group_sizes)
            and (self.sliding_window or not window or (longest is not None and longest <= window))
        )

    def take_tensor(self, shape: tuple[int, ...]) -> bool:
        """Tell whether the op's first tensor lies within the limits."""
        return self.nearest_rows(shape[0]) == shape[0] and _divides(self.width_multiple, shape[-1])

    def nearest_rows(self, rows: int) -> int:
        """Return the allowed number of rows that is closest to a usual one."""
        return max(self.min_rows or 0, min(rows, self.max_rows or rows))

    def take_weight(self, facts: WeightFacts) -> bool:
        """Tell whether a weight lies within the limits, as far as it alone decides that.

        A loader may ask this, to choose the weight's layout.
        """
        fits = self.bias or not facts.biased
        if len(facts.shape) == 2:
            fits = fits and _divides(self.output_multiple, facts.shape[0])
        if self.max_experts:  # A router has a row for each, and a stack has a matrix.
            fits = fits and facts.shape[0] <= self.max_experts
        if (format := facts.format) is None:
            return fits
        sizes = self.weight_group_sizes
        is_whole_row = format.group_size >= facts.shape[-1]
        return (
            fits
            and format.codes in (self.codes or _CODES)
            and (_among(format.group_size, sizes) or (is_whole_row and _among(0, sizes)))
            and (self.zero_points or not format.has_zeros)
            and (self.act_order or not facts.act_order)
            and (self.int8_activations or not format.int8_activations)
        )

    def take_weights(self, weights: Sequence[WeightFacts]) -> bool:
        """Tell whether all of a call's weights lie within the limits. Experts' `down` is last."""
        return all(map(self.take_weight, weights)) and (
            not weights or _divides(self.intermediate_multiple, weights[-1].shape[-1])
        )


def _divides(multiple: int | None, size: int) -> bool:
    return not size % (multiple or 1)


def _among(value: int, allowed: Collection[int] | None) -> bool:
    return allowed is None or value in allowed


def rounded_up(size: int, *multiples: int | None) -> int:
    """Return the least size from a usual one on that is a multiple of all those given."""
    step = math.lcm(*filter(None, multiples))
    return -(-size // step) * step


def nearest(value: int, allowed: Collection[int] | None) -> int:
    """Return the allowed value closest to a usual one, to aim a test inside some limits."""
    return value if allowed is None else min(allowed, key=lambda one: (abs(one - value), -one))
