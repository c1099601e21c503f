"""Steps on both sides of each size at which a runner may choose another graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Final

import numpy as np
import pytest

from conformance_tests.kit.models import crafted
from conformance_tests.kit.models.checkpoints import Model
from conformance_tests.kit.models.recipes import Recipe
from conformance_tests.kit.references import oracle
from conformance_tests.kit.scripts import plans
from conformance_tests.kit.scripts.driver import Driver
from conformance_tests.kit.scripts.script import Part, Script, Seq, cut_to_fit, ints
from conformance_tests.kit.subject import Subject
from fd_backends.contract import BatchLayout, CacheShape, Graphs, StepResult
from fd_backends.kernels.implementations import lacks
from fd_backends.runner.decode_graphs import MAX_ROWS, buckets

_TEXTS: Final = 7
_DRAFTS: Final = ((2,), (3, 1), (3, 2), (1, 3, 3, 2), (3,) * 11)
"""The rows of each sequence, in steps that verify drafts."""
_SMALL_BATCHES: Final = (1, 5)
_LARGE_BATCH: Final = 37
_LONGEST_IN_A_LARGE_BATCH: Final = 8192


def _recipe(subject: Subject) -> Recipe:
    """One layer, with experts if the backend runs them, since their ids are an output too."""
    recipe, ops = subject.family("qwen3-moe"), subject.own_ops()
    if recipe.architecture in subject.architectures and not (ops and lacks(ops, "apply_experts")):
        return recipe.with_one_sparse_layer()
    return subject.recipe.one_layer("one")


def sweep_model(subject: Subject) -> Model:
    """The model for `batch_size_script`, with heads that the backend's attention kernel takes."""
    return subject.model_of(subject.aimed(_recipe(subject)))


def batch_size_script(subject: Subject) -> Script:
    """Decode steps that fill each graph's batch, and then pad it as far as it can be padded.

    Padding rows then lie where real rows just were. If they write a stale slot, or slot 0, the last
    step shows it, which reads every sequence's keys again without a graph.
    """
    count = subject.max_sequences(MAX_ROWS + 1)
    count = min(
        count, subject.capped("max_cache_slots", 1 << 30) // max(48, 2 * subject.block_size)
    )
    full = [0, *buckets(min(count, MAX_ROWS))]
    pairs = [(size, below + 1) for below, size in itertools.pairwise(full)]
    np.random.default_rng(0).shuffle(pairs)
    sizes = [count, *(size for pair in pairs for size in pair)]
    length = -(-sum(sizes) // count) + 7
    texts = [Seq(f"T{number}", length).tokens for number in range(_TEXTS)]
    seqs = [Seq(f"S{number}", length, texts[number % _TEXTS]) for number in range(count)]
    seqs[0].blocks = [0]
    done = dict.fromkeys(seqs, 0)

    def advance(seq: Seq, rows: int, draws: int, *, scored: bool = False) -> Part:
        done[seq] += rows
        return seq[done[seq] - rows : done[seq]].only(scored=scored, draws=draws)

    script = [[advance(seq, 2, 0) for seq in seqs]]
    ring = itertools.cycle(seqs)  # Taking turns, all stay short, so that a wrong key weighs much.
    for size in sizes:
        script.append([advance(next(ring), 1, 1, scored=row == size - 1) for row in range(size)])
    for rows in _DRAFTS:
        if sum(rows) <= count:
            script.append([advance(next(ring), own, own) for own in rows])
    return [*script, [advance(seq, 2, 1) for seq in seqs]]


def changes(key: Callable[[int], Hashable], low: int, high: int) -> Iterator[int]:
    """Each size n from `low` to `high` whose key differs from that of n + 1, by bisection."""
    if low < high and key(low) != key(high):
        if high - low == 1:
            yield low
        else:
            yield from changes(key, low, middle := (low + high) // 2)
            yield from changes(key, middle, high)


class ContextSweep:
    """Decodes one row on each side of each context length at which the graph may change.

    Those are the lengths at which `Graphs.stage` gives another key, and the round ones at which a
    runner that shows no keys would change.

    The row is a probe. Half its heads attend to its own key, which the step writes, and the others
    to one needle somewhere in the context. All else is blank, so one block stands for any number of
    them, and the right result is that of the needles and the probe alone, at any length.
    """

    def __init__(self, subject: Subject) -> None:
        self._subject, size = subject, subject.block_size
        self._longest = subject.capped("max_model_len", subject.sizes.sparse_context)
        recipe = subject.aimed(_recipe(subject).with_heads(2, 1, 64)).with_window(None)
        self._model = subject.model_of(crafted.self_seeking_model(recipe, self._longest))
        _, kv_heads, dim = recipe.heads
        self._shape = CacheShape(block_size=size, num_kv_heads=kv_heads, head_dim=dim)
        self._needles = [*crafted.NEEDLES[: crafted.code_width(dim)]]
        self._probes = [one for one in crafted.PROBES[: len(self._needles)] if self._is_clear(one)]
        if not self._probes:
            pytest.skip(f"in {subject.dtype}, a near-tie may route every row otherwise")
        # Block 0 is blank, and the needles' blocks follow. Each sequence has one more of its own.
        self._needle_blocks = range(1, 1 + -(-len(self._needles) // size))
        self._shortest = len(self._needle_blocks) * size + 2

    def _is_clear(self, probe: int) -> bool:
        if not self._model.has_experts:
            return True
        routing = self._model.routing([*self._needles, probe])
        return bool(routing.clear_rows(self._subject.precision[0])[-1])

    def _key(self, graphs: Graphs, rows: int, most_rows: int, length: int) -> Hashable:
        """Stage a step of one long sequence and some short ones, as the shared runner pads it."""
        padded, size = min(one for one in buckets(most_rows) if one >= rows), self._shape.block_size
        lengths = ints([length, *[self._shortest] * (rows - 1), *[1] * (padded - rows)])
        layout = BatchLayout(
            positions=lengths - 1,
            slot_mapping=np.where(lengths > 1, (lengths - 1) % size, -1).astype(np.int32),
            query_starts=np.arange(padded + 1, dtype=np.int32),
            seq_lens=lengths,
            block_tables=np.zeros((padded, -(-length // size)), np.int32),
        )
        staged = graphs.stage([np.zeros(padded, np.int32)], layout)
        return staged and staged.key

    def _steps(self) -> list[tuple[int, int]]:
        """The rows and the longest context of each step, in a random order."""
        subject, longest, shortest = self._subject, self._longest, self._shortest
        most_rows, ops = subject.max_sequences(_LARGE_BATCH), subject.own_ops()
        blocks = -(-longest // subject.block_size)
        graphs = ops and ops.make_graphs(self._shape, most_rows, blocks)
        powers = [2**power for power in range(4, longest.bit_length())]
        edges = {(most_rows, edge) for edge in powers if edge <= _LONGEST_IN_A_LARGE_BATCH}
        grid = [shortest, *(edge for edge in powers if edge > shortest), longest]
        for rows in {min(rows, most_rows) for rows in _SMALL_BATCHES}:
            found = {*powers, *(3 * edge // 2 for edge in powers), *range(128, 2048, 128)}
            for low, high in itertools.pairwise(grid) if graphs else ():
                found.update(changes(partial(self._key, graphs, rows, most_rows), low, high))
            edges |= {(rows, edge) for edge in (shortest - 1, *found, longest)}
        if graphs:
            graphs.close()
        sides = {(rows, edge + side) for rows, edge in edges for side in (0, 1)}
        steps = sorted(step for step in sides if shortest <= step[1] <= longest)
        np.random.default_rng(0).shuffle(steps)
        return steps

    def _seq(self, number: int, length: int) -> Seq:
        """The needles lie at the context's start, middle or end, in turn."""
        needles, blocks = self._needle_blocks, [0] * -(-length // self._shape.block_size)
        at = (len(blocks) - 1 - len(needles)) * (number % 3) // 2
        blocks[at : at + len(needles)], blocks[-1] = needles, needles.stop + number
        probe = self._probes[number % len(self._probes)]
        tokens = [crafted.BLANK] * (length - 1) + [probe, crafted.BLANK]
        return Seq(f"S{number}", length, tokens, blocks)

    def _filling(self, num_blocks: int) -> list[Part]:
        """The parts that write the needles to their blocks, and blanks to all others."""
        size, needles = self._shape.block_size, self._needle_blocks
        blanks = [crafted.BLANK] * (size + 1)
        seqs = [Seq("needles", len(needles) * size, self._needles + blanks, [*needles])]
        seqs += [
            Seq("blanks", size, blanks, [one]) for one in (0, *range(needles.stop, num_blocks))
        ]
        return [seq[:].only() for seq in seqs]

    def run(self) -> None:
        """Play every step. Then, without a graph, read back the key that each long row wrote."""
        subject, steps = self._subject, self._steps()
        most_rows = max(rows for rows, _ in steps)
        short = [self._seq(number, self._shortest) for number in range(most_rows)]
        long = [self._seq(number, length) for number, (_, length) in enumerate(steps, most_rows)]
        script: list[list[Part]] = []
        for number, ((rows, _), seq) in enumerate(zip(steps, long, strict=True)):
            seqs = [short[(number + row) % most_rows] for row in range(rows - 1)]
            seqs.insert(number % rows, seq)
            script.append([one[one.length - 1].only(draws=1) for one in seqs])
        script += [[replace(seq, shared=seq.length)[-2:].only(draws=1)] for seq in long]
        num_blocks = self._needle_blocks.stop + len(short) + len(long)
        rows = subject.capped("max_num_batched_tokens", 512)
        filling = cut_to_fit([self._filling(num_blocks)], rows, most_rows)
        driver = Driver(subject, self._model, [*filling, *script], num_blocks=num_blocks)
        for parts in filling:
            driver.step(driver.batch(parts), None)
        for step in script:
            longest = max(step, key=lambda part: part.end)
            subject.judge.scenario = f"model {self._model.name}; " + (
                f"reading the key back that a decode step wrote at position {longest.end - 1:,}"
                if longest.seq.shared
                else f"a decode step of {len(step)} rows, with a context of {longest.end:,}"
            )
            batch = driver.batch(step)
            self._check(step, driver.step(batch, driver.greedy_plan(batch)))

    def _check(self, parts: Sequence[Part], result: StepResult) -> None:
        judge, model, limit = self._subject.judge, self._model, self._subject.limit(self._model)
        texts = [[*self._needles, part.seq.tokens[part.end - 1]] for part in parts]
        logits, drawn = np.array([model.logits(text)[-1] for text in texts]), result.token_ids
        assert result.raw_scores is not None
        query = plans.query(len(parts))
        oracle.check_scores(judge, "the draws", result.raw_scores, logits, [*drawn], query, limit)
        own = logits[range(len(parts)), drawn]
        judge.close("the logits of the greedy draws", own, logits.max(axis=1), 2 * limit)
        if result.routed_experts is not None:
            expected = np.array([model.routing(text).ids[-1].ravel() for text in texts])
            routed = np.sort(result.routed_experts[-len(parts) :])
            judge.equal("the routed_experts, sorted", routed, expected)
