"""`Limits`: the inputs that a kernel takes."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

from fd_backends.contract import AttentionOptions, BatchLayout, CacheShape, RopeOptions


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
            decode_only=len(layout.positions) == len(layout.seq_lens),
        )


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

    def __post_init__(self) -> None:
        for name in ("dtypes", "block_sizes", "head_dims", "group_sizes"):
            values = getattr(self, name)
            if values is not None and (isinstance(values, str | int) or not values):
                raise ValueError(f"Limits.{name} must be a tuple of values, not {values!r}")
        for name in ("max_context", "max_rows", "width_multiple"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"Limits.{name} must be at least 1, not {value!r}")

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

    def take_heads(self, options: AttentionOptions | RopeOptions, longest: int | None) -> bool:
        """Tell whether a layer lies within the limits.

        `longest` is the step's, if that is known.
        """
        window = options.sliding_window if isinstance(options, AttentionOptions) else None
        return (
            _among(options.head_dim, self.head_dims)
            and _among(options.num_heads // options.num_kv_heads, self.group_sizes)
            and (self.sliding_window or not window or (longest is not None and longest <= window))
        )

    def take_tensor(self, shape: tuple[int, ...]) -> bool:
        """Tell whether the op's first tensor lies within the limits."""
        return shape[0] <= (self.max_rows or shape[0]) and not shape[-1] % (
            self.width_multiple or 1
        )


def _among(value: int, allowed: Collection[int] | None) -> bool:
    return allowed is None or value in allowed


def nearest(value: int, allowed: Collection[int] | None) -> int:
    """Return the allowed value closest to a usual one, to aim a test inside some limits."""
    return value if allowed is None else min(allowed, key=lambda one: (abs(one - value), -one))
