"""Scripted schedules: which positions of which sequences each step holds."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from conformance_tests.kit.models.tokenizer import TOKENIZER_SIZE
from fd_backends.contract import BatchLayout, Ints


def ints(values: Sequence[int] | Sequence[Sequence[int]]) -> Ints:
    """An int32 array, the type of every index in the contract."""
    return np.array(values, np.int32)


@dataclass(eq=False)
class Seq:
    """`seq[a:b]` is the part with those positions. It has one more token, for the last to score."""

    name: str
    length: int
    tokens: list[int] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)
    """Its first blocks. The others are given to it in a shuffled order."""
    shares: Seq | None = None
    """The sequence whose blocks hold its first `shared` positions."""
    shared: int = 0
    checked: tuple[int, ...] = ()
    """If given, only these positions are compared with the reference, which then costs little."""

    def __post_init__(self) -> None:
        if len(self.tokens) > self.length:
            return
        drawn = np.random.default_rng(zlib.crc32(self.name.encode())).integers(
            TOKENIZER_SIZE, size=self.length + 1
        )
        given = self.tokens or (self.shares.tokens[: self.shared] if self.shares else [])
        self.tokens = given + drawn.tolist()[len(given) :]

    def __getitem__(self, positions: slice | int) -> Part:
        if isinstance(positions, int):
            return Part(self, positions, positions + 1)
        return Part(self, *positions.indices(self.length)[:2])


@dataclass(frozen=True, slots=True)
class Part:
    """The rows that one sequence has in one step of a script."""

    seq: Seq
    start: int
    end: int
    scored: bool = True
    draws: int = 1
    """How many of its last rows are sampled."""
    margin: int = 0
    """How many rows at either end its span leaves out."""

    @property
    def span(self) -> range:
        """The positions that are scored."""
        return range(self.start + self.margin, self.end - self.margin)

    def inset(self) -> Part:
        """This part, with its first and last rows left unscored."""
        return Part(self.seq, self.start, self.end, margin=1)

    def only(self, *, scored: bool = False, draws: int = 0) -> Part:
        """This part, with nothing scored or sampled except what is named."""
        return Part(self.seq, self.start, self.end, scored, draws)

    def __str__(self) -> str:
        asked = ["unscored"] * (not self.scored) + [f"{self.draws} draws"] * (self.draws != 1)
        asked += [f"scored from {self.span.start} to {self.span.stop}"] * bool(self.margin)
        unwritten = [f"slot -1 before {self.seq.shared}"] * (self.start < self.seq.shared)
        notes = ", ".join(asked + unwritten)
        return f"{self.seq.name}[{self.start}:{self.end}]" + (f" ({notes})" if notes else "")


Script = Sequence[Sequence[Part]]


def prefill_then_decode(a: Seq, b: Seq) -> Script:
    """Prefill `a` in two chunks, the second beside 12 tokens of `b`, then decode both thrice."""
    cut = a.length - 3
    return [[a[:19]], [b[:12], a[19:cut]], *([a[cut + i], b[12 + i]] for i in range(3))]


def describe(script: Script) -> str:
    """A script in a few words, for a failure's report."""
    steps = [
        f"step {number}: {' + '.join(map(str, step[:6]))}{' + ...' * (len(step) > 6)}"
        for number, step in enumerate(script, 1)
    ]
    return "; ".join(steps if len(steps) <= 8 else [*steps[:3], "...", *steps[-3:]])


def cut_to_fit(script: Script, max_rows: int | None, max_seqs: int | None) -> Script:
    """The same work, with each step that is too large for a runner cut into several."""
    max_rows, max_seqs = max_rows or sys.maxsize, max_seqs or sys.maxsize
    steps: list[list[Part]] = []
    for parts in script:
        room = 0
        for part in parts:
            start = part.start
            while start < part.end:
                if not room or len(steps[-1]) == max_seqs:
                    steps.append([])
                    room = max_rows
                end = min(part.end, start + room)
                draws = max(0, end - max(start, part.end - part.draws))
                whole = (start, end) == (part.start, part.end)
                steps[-1].append(part if whole else Part(part.seq, start, end, part.scored, draws))
                room, start = room - (end - start), end
    return steps


def blocks_needed(script: Script, block_size: int) -> int:
    """The size of the smallest cache that holds all of a script's sequences at once."""
    seqs = {part.seq for step in script for part in step}
    given = {block for seq in seqs for block in seq.blocks}
    wanted = (
        -(-seq.length // block_size) - (seq.shared // block_size if seq.shares else len(seq.blocks))
        for seq in seqs
    )
    return max(len(given) + sum(max(0, count) for count in wanted), 1 + max(given, default=0))


class Blocks:
    """Gives each sequence its table, and lays out steps."""

    def __init__(
        self, block_size: int, num_blocks: int, script: Script = (), max_length: int = 1 << 30
    ) -> None:
        self._widest = -(-max_length // block_size)
        self._size = block_size
        taken = {b for seq in {part.seq for step in script for part in step} for b in seq.blocks}
        shuffled = np.random.default_rng(0).permutation(num_blocks)[::-1]
        self._free = (int(block) for block in shuffled if block not in taken)
        self._tables: dict[Seq, list[int]] = {}
        self._padding = np.random.default_rng(1).integers(num_blocks, size=1 << 12, dtype=np.int32)

    def _table(self, seq: Seq) -> list[int]:
        if len(seq.blocks) * self._size >= seq.length:
            return seq.blocks
        if seq not in self._tables:
            table = (
                self._table(seq.shares)[: seq.shared // self._size] if seq.shares else [*seq.blocks]
            )
            self._tables[seq] = table + [
                next(self._free) for _ in range(-(-seq.length // self._size) - len(table))
            ]
        return self._tables[seq]

    def layout(self, parts: Sequence[Part]) -> BatchLayout:
        """The layout of a step that is made of these parts."""
        size = self._size
        used = [self._table(part.seq)[: -(-part.end // size)] for part in parts]
        tables = np.resize(self._padding, (len(parts), min(max(map(len, used)) + 1, self._widest)))
        for row, table in zip(tables, used, strict=True):
            row[: len(table)] = table
        rows = [
            (part, table, at)
            for part, table in zip(parts, used, strict=True)
            for at in range(part.start, part.end)
        ]
        return BatchLayout(
            positions=ints([at for _, _, at in rows]),
            slot_mapping=ints(
                [
                    -1 if at < part.seq.shared else table[at // size] * size + at % size
                    for part, table, at in rows
                ]
            ),
            query_starts=np.cumsum([0, *(part.end - part.start for part in parts)], dtype=np.int32),
            seq_lens=ints([part.end for part in parts]),
            block_tables=tables,
        )
