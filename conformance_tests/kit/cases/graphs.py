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
"""The rows of the steps in which every edge is tried."""
_IN_LARGE_BATCHES: Final = (129, 257, 513, 1025)
"""Each larger graph gets one of these contexts."""
_LARGE_BATCHES: Final = (70, MAX_ROWS)
_LONGEST_IN_LARGE_BATCHES: Final = 8192
"""Both are tried at this context, and the first at each shorter one where the key changes."""
_CROWD: Final = 32
_CROWDED_CONTEXTS: Final = (512, 2048, 8192)
"""Some graphs are chosen by the sum of the contexts, so a crowd decodes at each of these."""


def _recipe(subject: Subject) -> Recipe:
    """One layer, with experts if the backend runs them, since their ids are an output too."""
    recipe, ops = subject.family("qwen3-moe"), subject.own_ops()
    if recipe.architecture in subject.architectures and not (ops and lacks(ops, "apply_experts")):
        return recipe.with_one_sparse_layer()
    return subject.recipe.one_layer("one")


def sweep_model(subject: Subject) -> Model:
    """The model for `batch_size_script`, with heads that the backend's attention kernel takes."""
    return subject.model_of(subject.aimed(_recipe(subject)))


def batch_size_script(subject: Subject, max_rows: int = MAX_ROWS + 1) -> Script:
    """Decode steps that fill each graph's batch, and then pad it as far as it can be padded.

    Padding rows then lie where real rows just were. If they write a stale slot, or slot 0, the last
    step shows it, which reads every sequence's keys again without a graph.
    """
    count = subject.max_sequences(max_rows)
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


def growing_context_script(subject: Subject, longest: int) -> Script:
    """One sequence, which decodes across each power of two from 128 to `longest`."""
    room = subject.capped("max_cache_slots", 4 * longest) // 2
    length = subject.capped("max_model_len", min(longest + 2, room))
    edges = [2**power for power in range(7, (length - 2).bit_length())]
    seq, script = Seq("A", max(edges, default=0) + 2), []
    for start, edge in itertools.pairwise([-2, *edges]):
        script.append([seq[start + 2 : edge - 1].only()])
        script += [[seq[at]] for at in range(edge - 1, edge + 2)]
    return script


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
        return bool(routing.clear_rows(self._subject.routing_type(self._model))[-1])

    def _key(self, graphs: Graphs, rows: int, max_rows: int, length: int) -> Hashable:
        """Stage a step of one long sequence and some short ones, as the shared runner pads it."""
        padded, size = min(one for one in buckets(max_rows) if one >= rows), self._shape.block_size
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

    def _steps(self, max_rows: int) -> list[tuple[int, int]]:
        """The rows and the longest context of each step, in a random order."""
        longest, shortest, ops = self._longest, self._shortest, self._subject.own_ops()
        blocks = -(-longest // self._shape.block_size)
        graphs = ops.make_graphs(self._shape, max_rows, blocks) if ops else None
        powers = [2**power for power in range(4, longest.bit_length())]
        grid = [shortest, *(edge for edge in powers if edge > shortest), longest]
        larger = [rows - 1 for rows in buckets(max_rows) if rows > 8]
        steps = {*zip(larger, itertools.cycle(_IN_LARGE_BATCHES))}
        round_ones = {shortest - 1, *powers, *(3 * edge // 2 for edge in powers)}
        round_ones.update(range(128, 2048, 128))
        for wanted in (*_SMALL_BATCHES, *_LARGE_BATCHES):
            rows, is_small = min(wanted, max_rows), wanted in _SMALL_BATCHES
            last = longest if is_small else min(longest, _LONGEST_IN_LARGE_BATCHES)
            edges = {last, *(round_ones if is_small else ())}
            if graphs and wanted < MAX_ROWS:
                key = partial(self._key, graphs, rows, max_rows)
                spans = (ends for ends in itertools.pairwise(grid) if ends[1] <= last)
                edges.update(*(changes(key, *ends) for ends in spans))
            steps |= {(rows, edge + side) for edge in edges for side in (0, 1)}
        if graphs:
            graphs.close()
        chosen = sorted(step for step in steps if shortest <= step[1] <= longest)
        np.random.default_rng(0).shuffle(chosen)
        return chosen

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
        """Play all steps. A backend whose cache is limited takes them in several rounds."""
        slots = self._subject.capped("max_cache_slots", 1 << 30)
        blocks = slots // self._shape.block_size - self._needle_blocks.stop
        max_rows = self._subject.max_sequences(min(MAX_ROWS, blocks // 2))
        steps, at_once = self._steps(max_rows), blocks - max_rows
        for first in range(0, len(steps), at_once):
            self._play(steps[first : first + at_once], max_rows)

    def _script(self, steps: Sequence[tuple[int, int]], max_rows: int) -> Script:
        """The steps; reading back, without a graph, the keys that they wrote; and then crowds."""
        short = [self._seq(number, self._shortest) for number in range(max_rows)]
        long = [self._seq(number, length) for number, (_, length) in enumerate(steps, max_rows)]

        def decoding(seqs: Sequence[Seq]) -> list[Part]:
            return [seq[seq.length - 1].only(draws=1) for seq in seqs]

        script = []
        for number, ((rows, _), seq) in enumerate(zip(steps, long, strict=True)):
            seqs = [short[(number + row) % max_rows] for row in range(rows - 1)]
            seqs.insert(number % rows, seq)
            script.append(decoding(seqs))
        script += [[replace(seq, shared=seq.length)[-2:].only(draws=1)] for seq in long]
        for length in (edge + side for edge in _CROWDED_CONTEXTS for side in (0, 1)):
            if self._shortest <= length <= self._longest:
                crowd = range(min(_CROWD, max_rows))
                script.append(decoding([self._seq(number, length) for number in crowd]))
        return script

    def _play(self, steps: Sequence[tuple[int, int]], max_rows: int) -> None:
        subject, script = self._subject, self._script(steps, max_rows)
        num_blocks = self._needle_blocks.stop + max_rows + len(steps)
        rows = subject.capped("max_num_batched_tokens", 2048)
        filling = cut_to_fit([self._filling(num_blocks)], rows, max_rows)
        driver = Driver(subject, self._model, [*filling, *script], num_blocks=num_blocks)
        for parts in filling:
            driver.step(driver.batch(parts), None)
        for parts in script:
            longest = max(parts, key=lambda part: part.end)
            subject.judge.scenario = f"model {self._model.name}; " + (
                f"reading the key back that a decode step wrote at position {longest.end - 1:,}"
                if longest.seq.shared
                else f"a decode step of {len(parts)} rows, with a context of {longest.end:,}"
            )
            batch = driver.batch(parts)
            self._check(parts, driver.step(batch, driver.greedy_plan(batch)))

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
