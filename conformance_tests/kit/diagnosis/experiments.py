"""Experiments that find a failure's cause, by making one thing at a time harder or simpler."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Final, NamedTuple

from conformance_tests.kit.models.recipes import Recipe
from conformance_tests.kit.scripts.script import Script, Seq

_BLOCK_TABLE: Final = (
    "so the block table is misread. Position p of sequence s lies in the block "
    "`block_tables[s, p // block_size]`, which may be any block."
)


class Basic(NamedTuple):
    """A simple script, and what it means if this is the first of them that fails."""

    script: Script
    num_blocks: int
    hint: str


def _basics(size: int) -> Iterator[Basic]:
    def sequence(name: str, length: int, *blocks: int) -> Seq:
        return Seq(name, length, blocks=[*blocks])

    few, length = min(3, size), 2 * size + min(3, size)
    yield Basic([[sequence("A", few, 0)[:]]], 1, "")
    yield Basic(
        [[sequence("A", few, 5)[:]]],
        12,
        f"A short prompt is right in a cache of one block, and wrong in block 5, {_BLOCK_TABLE}",
    )
    yield Basic(
        [[sequence("A", size, 5)[:]]],
        12,
        f"A prompt of {few} tokens is right and one of {size} is wrong, so look at positions, the "
        "rotation and the causal mask.",
    )
    yield Basic(
        [[sequence("A", length, 0, 1, 2)[:]]],
        12,
        "A prompt is right within one block and wrong over three. Most likely the block table's "
        "later entries are misread, or the block size is assumed.",
    )
    a = sequence("A", length, 0, 1, 2)
    yield Basic(
        [[a[: size + 1]], [a[size + 1 : length - 1]], [a[length - 1]]] if size > 1 else [[a[:]]],
        12,
        "A prompt is right in one step and wrong over several, so a step does not find the keys "
        "that earlier steps wrote. Look at `slot_mapping`, `block_tables` and `seq_lens`.",
    )
    a = sequence("A", length, 7, 2, 9)
    yield Basic(
        [[a[: length - 1]], [a[length - 1]]],
        12,
        f"A sequence is right in the blocks 0, 1, 2 and wrong in 7, 2, 9, {_BLOCK_TABLE}",
    )
    a, b = sequence("A", length, 7, 2, 9), sequence("B", size + 1, 4, 10)
    yield Basic(
        [[a[: length - 1], b[:size]], [a[length - 1], b[size]]],
        12,
        "A sequence is right alone and wrong beside another. Each must get its own row of the "
        "block table, and its own entries of `query_starts` and `seq_lens`.",
    )


def first_broken_basic(block_size: int, passes: Callable[[Script, int], bool]) -> Basic | None:
    """Find the simplest script that fails. Each asks for one thing more than the one before.

    `passes` must first fill the cache with finite values. A new one may hold NaN, and a backend
    that reads unused slots would then fail a script by chance, and get that script's hint.
    """
    return next((one for one in _basics(block_size) if not passes(*one[:2])), None)


def simpler_recipes(recipe: Recipe | None) -> Iterator[tuple[Recipe, str]]:
    """The model without one of its options, and what it means if the script then passes."""
    if recipe is None or recipe.craft:
        return
    config, passes = recipe.config, "The same script passes on a model"
    if config["model_type"] == "qwen2" or any(v is True and "bias" in k for k, v in config.items()):
        yield (
            replace(recipe.but("zero-biases"), craft=_zero_biases),
            f"{passes} whose biases are 0, so a bias is dropped or misplaced.",
        )
    if config.get("sliding_window"):
        yield (
            recipe.with_window(None),
            f"{passes} without a sliding window, so the window is ignored or misplaced.",
        )
    if "factor" in (config.get("rope_scaling") or config.get("rope_parameters") or ()):
        yield (
            recipe.with_plain_rope(500.0, config["max_position_embeddings"]),
            f"{passes} without RoPE scaling, so the scaling is ignored or wrong.",
        )
    if config["tie_word_embeddings"]:
        yield (
            recipe.but("untied", tie_word_embeddings=False),
            f"{passes} with a head of its own, so look at how `logits` reads a tied embedding.",
        )


def _zero_biases(weights: dict[str, Any], config: Mapping[str, Any]) -> None:
    for name, weight in weights.items():
        if name.endswith(".bias"):
            weight[:] = 0
