"""Static shapes: what a backend declares if its device compiles a program for each shape."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from fd_backends.contract.arrays import Tensor

PureFunction: TypeAlias = Callable[
    [Mapping[str, Any], list[Any], tuple[Any, ...]], tuple[list[Any], tuple[Tensor, ...]]
]
"""`function(weights, caches, inputs) -> (caches, outputs)`: see `Ops.compile`."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Buckets:
    """The sizes to which `StaticRunner` pads each part of a step. Each tuple rises.

    The last size of a tuple is also a limit, which `Capabilities` adds to its `RunnerLimits`.
    Sizes that the engine's options put out of reach are never compiled.
    """

    tokens: tuple[int, ...]
    """T, the rows of a step."""
    logits: tuple[int, ...]
    """R, the rows of logits: those that a step samples, or a slice of a scored prompt."""
    context: tuple[int, ...] = ()
    """The positions that a block table covers. The model is compiled for each of these with each
    of `tokens`. With none, every table covers `max_model_len`."""
    top_logprobs: tuple[int, ...] = (20,)
    """K, the top tokens that a `LogprobQuery` lists, if it lists any. It is at most V."""
    edits: int = 4096
    """The entries of a penalty history or a bias in one call of `edit_logits`, at most V. A step
    with more takes several calls."""

    def __post_init__(self) -> None:
        for name in ("tokens", "logits", "context", "top_logprobs"):
            sizes = getattr(self, name)
            if not (
                isinstance(sizes, tuple)
                and (sizes or name == "context")
                and all(type(size) is int for size in sizes)
                and all(a < b for a, b in itertools.pairwise((0, *sizes)))
            ):
                raise ValueError(
                    f"Buckets.{name} must be a rising tuple of positive integers, not {sizes!r}"
                )
        if type(self.edits) is not int or self.edits < 1:
            raise ValueError(f"Buckets.edits must be a positive integer, not {self.edits!r}")

    def limits(self) -> dict[str, int]:
        """Return the fields of `RunnerLimits` that follow from the largest sizes."""
        return {
            "max_num_batched_tokens": self.tokens[-1],
            "max_num_seqs": self.logits[-1],
            "max_logprobs": self.top_logprobs[-1],
            **({"max_model_len": self.context[-1]} if self.context else {}),
        }
