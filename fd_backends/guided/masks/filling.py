"""Filling a step's grammar masks into one buffer, in worker threads.

Each grammar engine fills its guides' masks in one native batch call. Such a call cannot be
interrupted, and does not tell which grammar is slow. So a guide makes its first mask by itself, and
does so again whenever it is under suspicion. The guides of a batch that fails or is stuck get new
matchers and go on one by one, which leaves only the culprit behind.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

from fd_backends.contract import Bools, Ints
from fd_backends.guided import bitmask
from fd_backends.guided.grammar import Batcher
from fd_backends.guided.masks.guide import Guide
from fd_backends.guided.masks.unbatched import UnbatchedMasks
from fd_backends.guided.threads import DaemonThreadPool
from fd_backends.support.host import usable_cpus

_PATIENCE_SECONDS: Final = 0.05  # How long a step waits for its masks before it goes on without.
_STUCK_SECONDS: Final = 0.25  # How long a batch may take before its guides leave it.
_HEAD_START_SECONDS: Final = 0.005  # How long one slow mask may keep those behind it waiting.
_MASKS_PER_THREAD: Final = 32  # Fewer would not pay for starting the thread.
_MAX_THREADS: Final = 8
_MAX_POOL_THREADS: Final = 1024  # So many, because a mask that has run away keeps its thread.

NewBatcher = Callable[[int], Batcher]


class StepMasks(NamedTuple):
    """One mask for each of a step's guides, in their order."""

    words: Ints
    may_end: Bools
    """Whether the grammar lets the reply end here."""
    missing: list[int]
    """The guides that are late or have failed. Their rows allow every token."""


@dataclass(eq=False, slots=True)
class _Batch:
    """The guides whose masks one native call fills, and their rows in the step's buffer."""

    words: Ints
    guides: list[Guide] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)
    succeeded: bool | None = None
    """None while it runs."""


class MaskFiller:
    """Makes the masks of one step at a time. Only the stepping thread may call it.

    `allocate` gives the buffer, in the memory that the device uploads most quickly.
    """

    def __init__(self, allocate: Callable[[int, int], Ints]) -> None:
        self._allocate = allocate
        self._buffer: Ints | None = None
        self._max_threads = min(_MAX_THREADS, usable_cpus())
        self._pool = DaemonThreadPool("fd-backends-mask", limit=_MAX_POOL_THREADS)
        self._batchers: dict[tuple[NewBatcher, int], Batcher] = {}
        self._guides: list[Guide] = []
        self._batches: list[_Batch] = []
        self._late_batches: list[_Batch] = []
        self._unbatched: list[int] = []
        self._progress = threading.Event()
        self._one_by_one = UnbatchedMasks(
            self._pool, self._progress, max(self._max_threads // 2, 2)
        )

    def start(self, guides: list[Guide]) -> None:
        """Start on a step's masks. The last step's masks must have been used by now."""
        words, batches = self._rows_for(guides), dict[NewBatcher, _Batch]()
        self._guides, self._unbatched = guides, []
        for row, guide in enumerate(guides):
            if guide.unbatched_masks_left > 0 or guide.waiting_mask is not None or guide.busy:
                self._unbatched.append(row)
                continue
            assert guide.matcher is not None
            if (batch := batches.get(engine := guide.matcher.new_batcher)) is None:
                batch = batches[engine] = _Batch(words)
            guide.busy = True
            batch.guides.append(guide)
            batch.rows.append(row)
        self._batches = [*batches.values()]
        for engine, batch in batches.items():
            threads = min(-(-len(batch.rows) // _MASKS_PER_THREAD), self._max_threads)
            if (engine, threads) not in self._batchers:
                self._batchers[engine, threads] = engine(threads)
            self._submit(batch, self._batchers[engine, threads])
        self._work_singly([guides[row] for row in self._unbatched])

    def wait(self) -> StepMasks:
        """Return the masks once all are made, or after a short while those that are."""
        guides, deadline = self._guides, time.monotonic() + _PATIENCE_SECONDS
        while self._is_working() and (left := deadline - time.monotonic()) > 0:
            # Waking up early would only take a core from a batch's threads.
            if not self._progress.wait(_HEAD_START_SECONDS if self._unbatched else left):
                self._one_by_one.add_thread()
            self._progress.clear()
        words, missing = self._settle_batches()
        for row in self._unbatched:
            if (mask := guides[row].waiting_mask) is None or guides[row].busy or guides[row].error:
                missing.append(row)
            else:
                words[row] = mask
        words[missing] = -1
        vocabulary, self._guides, self._batches = guides[0].vocabulary, [], []
        may_end = bitmask.take(words, vocabulary.end)
        return StepMasks(bitmask.cut(words, vocabulary.model_size), may_end, missing)

    def check_late_batches(self) -> None:
        """Look after the masks that earlier steps went on without. Call it at each step."""
        self._one_by_one.check_runaways()
        for batch in [*self._late_batches]:
            if batch.succeeded:
                for guide, row in zip(batch.guides, batch.rows, strict=True):
                    guide.waiting_mask = batch.words[row].copy()
                    guide.accepted, guide.unbatched_masks_left = len(guide.tokens), 1
                    guide.busy = False
            elif batch.succeeded is False or time.monotonic() - batch.started > _STUCK_SECONDS:
                for guide in batch.guides:
                    guide.start_again()
                    guide.busy = False
            else:
                continue
            self._late_batches.remove(batch)

    def _rows_for(self, guides: list[Guide]) -> Ints:
        if self._buffer is None or len(self._buffer) < len(guides):
            rows = 1 << (len(guides) - 1).bit_length()
            self._buffer = self._allocate(rows, bitmask.words_for(len(guides[0].vocabulary.tokens)))
        return self._buffer[: len(guides)]

    def _is_working(self) -> bool:
        return any(batch.succeeded is None for batch in self._batches) or any(
            self._guides[row].busy for row in self._unbatched
        )

    def _settle_batches(self) -> tuple[Ints, list[int]]:
        """Return the step's buffer, and the rows of the batches that have not filled it."""
        words = self._rows_for(self._guides)
        late = [batch for batch in self._batches if not batch.succeeded]
        for batch in self._batches:
            for guide in () if batch in late else batch.guides:
                guide.accepted, guide.busy = len(guide.tokens), False
        if late:  # They may still write to the buffer, and still use their batchers' threads.
            self._late_batches += late
            self._buffer, self._batchers = None, {}
            words, filled = self._rows_for(self._guides), words
            words[:] = filled
        return words, [row for batch in late for row in batch.rows]

    def _submit(self, batch: _Batch, batcher: Batcher) -> None:
        """The worker never touches a guide, which may leave the batch before it ends."""
        matchers = [guide.matcher for guide in batch.guides]
        behind = [guide for guide in batch.guides if guide.accepted < len(guide.tokens)]
        rounds: list[tuple[list[Any], list[int]]] = []  # Accepted drafts leave a guide far behind.
        while behind:
            ahead = len(rounds)
            tokens = [guide.tokens[guide.accepted + ahead] for guide in behind]
            rounds.append(([guide.matcher for guide in behind], tokens))
            behind = [guide for guide in behind if guide.accepted + ahead + 1 < len(guide.tokens)]

        def fill() -> None:
            succeeded = False
            try:
                if all(all(batcher.accept(*one)) for one in rounds):
                    batcher.fill(matchers, batch.words, batch.rows)
                    succeeded = True
            finally:  # The cause of a failure shows again when the guides go on one by one.
                batch.succeeded = succeeded
                self._progress.set()

        self._pool.submit(fill)

    def _work_singly(self, guides: list[Guide]) -> None:
        ready = [g for g in guides if not (g.busy or g.error or g.waiting_mask is not None)]
        self._one_by_one.add(ready)
        for _ in range(min(-(-len(ready) // _MASKS_PER_THREAD), self._max_threads)):
            self._one_by_one.add_thread()
