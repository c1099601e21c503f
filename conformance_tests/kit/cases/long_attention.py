"""Attention over a long context, as a single op, at a cost that grows only with its length.

The cache is filled by many short sequences, and then read as one long one. A query is the sum of
two chosen keys, so it attends to those two equally, and hardly to any other.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from conformance_tests.kit.cases.ops import attention_or_fusion
from conformance_tests.kit.cases.sizes import landmarks
from conformance_tests.kit.diagnosis.op_hints import ASSUMED_SIZE
from conformance_tests.kit.judge import Violation
from conformance_tests.kit.references.shadow import Shadow
from conformance_tests.kit.scripts.script import Blocks, Part, Seq
from fd_backends.contract import AttentionOptions, CacheShape
from fd_backends.kernels.limits import nearest

_FILLING_ROWS: Final = 128
_NEEDLES: Final = 64
_MAX_DECODING: Final = 300
_LONGEST_FLAT: Final = 20_000  # A right float32 sum of more terms may itself miss the tolerance.


class LongContext:
    """One long sequence's keys and values, in the backend's cache and in the definition's."""

    def __init__(self, shadow: Shadow, length: int, group: int, kv_heads: int, dim: int) -> None:
        """The heads become the nearest that the backend's kernel takes."""
        dim, size = nearest(dim, shadow.aim.head_dims), shadow.block_size
        self._shadow = shadow
        self._shape = CacheShape(block_size=size, num_kv_heads=kv_heads, head_dim=dim)
        self._options = AttentionOptions(
            num_heads=kv_heads * nearest(group, shadow.aim.group_sizes),
            num_kv_heads=kv_heads,
            head_dim=dim,
            scale=dim**-0.5,
        )
        filled = -(-length // size)
        self._num_blocks = filled + _MAX_DECODING + 8
        order = np.random.default_rng(length).permutation(self._num_blocks).tolist()
        self._table, self._spare = order[:filled], order[filled:]
        self._cache = shadow.allocate_cache(self._shape, self._num_blocks)
        # Keys are 1 or -1, and values are sixteenths: every dtype holds them.
        bits = np.random.default_rng(0).integers(0, 64, (filled * size, 2 * kv_heads, dim), np.int8)
        self._stored = (bits - 23.5).round().astype(np.float32) / 16
        self._stored[len(bits) // 2 :] -= 0.25  # Sums that stop growing then miss the mean.
        self._stored[:, :kv_heads] = 2 * (bits[:, :kv_heads] & 1) - 1
        self._cache.defined[self._table] = self._stored.reshape(filled, size, -1, dim)
        self._fill()

    def _fill(self) -> None:
        shadow, size, kv_heads = self._shadow, self._shape.block_size, self._shape.num_kv_heads
        shadow.judge.scenario = f"writing {len(self._stored):,} keys, as many short sequences"
        each, options = -(-_FILLING_ROWS // size), replace(self._options, num_heads=kv_heads)
        for first in range(0, len(self._table), 32 * each):
            table = self._table[first : first + 32 * each]
            tables = [table[at : at + each] for at in range(0, len(table), each)]
            parts = [_sequence(len(blocks) * size, blocks)[:] for blocks in tables]
            rows = self._stored[first * size :][: len(table) * size]
            qkv = np.concatenate([rows[:, :kv_heads], rows], axis=1).reshape(len(rows), -1)
            plan = shadow.ops.plan_attention(self._layout(parts), self._shape)
            shadow.ops.attention(shadow.activations(qkv), self._cache.actual, plan, options)

    def _layout(self, parts: list[Part]) -> Any:
        return Blocks(self._shape.block_size, self._num_blocks).layout(parts)

    def _parts(self, spans: list[range]) -> list[Part]:
        """Each span is a sequence that shares the earlier blocks, and writes one of its own."""
        size = self._shape.block_size
        return [
            _sequence(span.stop, [*self._table[: (span.stop - 1) // size], spare])[
                span.start : span.stop
            ]
            for span, spare in zip(spans, self._spare, strict=False)
        ]

    def check(self, length: int, window: int | None = None, sequences: int = 2) -> None:
        """Read the first `length` positions: in a chunk, in a batch of decodes, and alone."""
        size, heads = self._shape.block_size, self._options.num_heads
        last = (length - 1) // size * size  # A new block, which each sequence can have to itself.
        count = max(sequences, _NEEDLES // 2 // heads)
        shorter = [last // size * share // 8 * size for share in (0, 1, 3, 5, 7)]
        chunk = _sequence(length, self._table)[max(0, length - 19) :]
        decodes = self._parts([range(at, at + 1) for at in [last] * count + shorter])
        for kind, parts, flat in (
            ("a chunk", [chunk], False),
            ("decoding", decodes, False),
            ("decoding alone", decodes[:1], False),
            ("decoding", [decodes[0], decodes[-2]], True),
            ("a chunk beside a decode", [decodes[count + 1], chunk], True),
        ):
            if flat and length > _LONGEST_FLAT and self._shadow.dtype == "float32":
                continue
            self._shadow.judge.scenario = (
                f"{kind} ({len(parts)} in the step), at up to {length:,} positions, "
                f"with {heads} query and "
                f"{self._shape.num_kv_heads} key heads of {self._shape.head_dim}, window {window}; "
                + ("all keys weigh the same" if flat else "each head looks for two chosen keys")
            )
            self._attend(parts, window, flat=flat)

    def _attend(self, parts: list[Part], window: int | None, *, flat: bool) -> None:
        options, layout = replace(self._options, sliding_window=window), self._layout(parts)
        heads, kv_heads = options.num_heads, options.num_kv_heads
        needles = np.stack(
            [_needles(at, row, heads, window) for row, at in enumerate(layout.positions.tolist())]
        )
        keys = self._stored[needles, (np.arange(heads) // (heads // kv_heads))[:, None]]
        queries = (0 if flat else 8) * keys.sum(axis=2)
        qkv = np.concatenate([queries, self._stored[layout.positions]], axis=1)
        try:
            attention_or_fusion(
                self._shadow, qkv.reshape(len(qkv), -1), self._cache, layout, self._shape, options
            )
        except Violation as violation:
            if not flat and violation.wrong is not None and violation.wrong.shape[0] == len(qkv):
                row, column = np.argwhere(violation.wrong)[0]
                a, b = sorted(needles[row, column // options.head_dim])
                violation.hint = violation.hint or ASSUMED_SIZE
                if violation.hint.endswith(ASSUMED_SIZE):
                    violation.hint = (
                        f"The first wrong head, at position {layout.positions[row]:,}, should have "
                        f"read the keys at {a:,} and {b:,}. {ASSUMED_SIZE}"
                    )
            raise


def _sequence(length: int, blocks: list[int]) -> Seq:
    return Seq("long", length, [0] * (length + 1), blocks)


def _needles(position: int, row: int, heads: int, window: int | None) -> NDArray[Any]:
    """[heads, 2]: the positions that a row's heads look for. Two lie at a window's edge."""
    first = max(0, position + 1 - window) if window else 0
    if position - first < 2 * _NEEDLES:
        return np.full((heads, 2), first)
    places = first + np.array(landmarks(position + 1 - first, _NEEDLES))
    pairs = places.reshape(2, -1).T[(row * heads + np.arange(heads)) % (_NEEDLES // 2)]
    if first:
        pairs[0] = first - 1, first  # One is just outside the window, and must be left out.
    return np.asarray(pairs)
