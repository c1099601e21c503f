"""How long a step takes by its number of rows, and so whether one more draft pays.

That differs a hundredfold between a GPU and a CPU, and with the model and its width. So it is
measured at start-up, on the runner itself.
"""

from __future__ import annotations

import bisect
import itertools
import time
from array import array
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

import numpy as np

from fd_backends.contract import ModelRunner, StateSlots, StepBatch
from fd_backends.engine.execution.batching import ints, lay_out
from fd_backends.engine.scheduling.buckets import padded_rows
from fd_backends.sampling.plan import build_plan

_STEEP: Final = 2.5  # Once a step takes this many times the quickest, it grows with its rows.
_MAX_PASSES: Final = 5
_MEASURING_SECONDS: Final = 2.0  # After two passes, it goes on only for this long.
_MAX_STATES: Final = 32  # Each trial row writes a state, and so touches that much host memory.
_HOST_SECONDS_PER_ROW: Final = 5e-5  # About what Python spends on guessing and planning a draft.


@dataclass(frozen=True, slots=True)
class StepCosts:
    """The seconds that a runner's step takes at a few numbers of rows, both rising."""

    rows: tuple[int, ...]
    seconds: tuple[float, ...]
    buckets: tuple[int, ...] = ()
    """`Buckets.tokens`. Rows that take the place of padding are free, so drafts fill a bucket."""

    def __call__(self, rows: int) -> float:
        """The seconds for any number of rows, on the line through the two nearest points."""
        if self.buckets:
            rows = padded_rows(self.buckets, rows)
        if len(self.rows) == 1:
            return self.seconds[0] * rows
        upper = min(max(bisect.bisect_left(self.rows, rows), 1), len(self.rows) - 1)
        (low, high), (quick, slow) = (v[upper - 1 : upper + 1] for v in (self.rows, self.seconds))
        return quick + (slow - quick) * (rows - low) / (high - low)


class Payoff:
    """Decides for one step whether more work raises the tokens that it yields in a second.

    Without `costs` all work is free, and so every draft is worth verifying.
    """

    def __init__(self, costs: StepCosts | None, num_decoding: int, num_rows: int) -> None:
        self._costs, self._rows = costs, num_rows
        self._tokens, self._seconds = float(num_decoding), costs(num_decoding) if costs else 1.0

    def _row_seconds(self) -> float:
        if self._costs is None:
            return 0.0
        return self._costs(self._rows + 1) - self._costs(self._rows) + _HOST_SECONDS_PER_ROW

    def gain(self, chance: float) -> float:
        """The tokens that a row with this chance adds, less those that its time would yield."""
        return chance - self.price(self._row_seconds())

    def price(self, seconds: float) -> float:
        """The tokens that so much time yields at the step's present rate."""
        return seconds * self._tokens / self._seconds

    def add_row(self, chance: float) -> None:
        """Count one more drafted row."""
        self._seconds += self._row_seconds()
        self._tokens, self._rows = self._tokens + chance, self._rows + 1

    def add_seconds(self, seconds: float) -> None:
        """Count time that was spent on guessing."""
        self._seconds += seconds


@dataclass(frozen=True, kw_only=True, slots=True)
class TrialSteps:
    """Times steps on a runner that serves no request yet. Their results are never read."""

    runner: ModelRunner[Any]
    vocab_limit: int
    block_size: int
    num_blocks: int
    num_cache_groups: int
    num_states: int
    max_rows: int
    rows_per_sequence: int
    buckets: tuple[int, ...] = ()

    def measure(self) -> StepCosts:
        """Time 1, 2, 4, ... rows, and keep the best of a few passes, since noise only adds."""
        deadline, best = time.monotonic() + _MEASURING_SECONDS, dict[int, float]()
        per_sequence = min(self.rows_per_sequence, self.num_blocks * self.block_size)
        fitting = self.num_blocks // -(-per_sequence // self.block_size) * per_sequence
        if self.num_states:
            fitting = min(fitting, self.num_states, _MAX_STATES)
        for number in range(_MAX_PASSES):
            if number >= 2 and time.monotonic() > deadline:
                break
            for rows in (1 << n for n in range(min(self.max_rows, fitting).bit_length())):
                seconds = self._time(rows, per_sequence)
                best[rows] = min(seconds, best.get(rows, seconds))
                if rows >= 8 and best[rows] > _STEEP * min(best.values()):
                    break
        falling = itertools.accumulate(reversed(best.values()), min)
        return StepCosts(tuple(best), tuple(falling)[::-1], self.buckets)

    def _time(self, rows: int, per_sequence: int) -> float:
        lengths = ints(min(per_sequence, rows - row) for row in range(0, rows, per_sequence))
        each, zeros = -(-per_sequence // self.block_size), np.zeros_like(lengths)
        tables = [array("i", range(n * each, (n + 1) * each)) for n in range(len(lengths))]
        layout = lay_out(zeros, lengths, zeros, tables, self.block_size)
        every_row = np.arange(rows, dtype=np.int32)
        batch = StepBatch(
            # Distinct tokens go to distinct experts, as real ones do.
            token_ids=ints((row + 1) * 7919 % self.vocab_limit for row in range(rows)),
            layout=layout,
            other_layouts=(layout,) * (self.num_cache_groups - 1),
            states=StateSlots(read=zeros - 1, write=every_row) if self.num_states else None,
            sample_rows=every_row,
        )
        runner, started = self.runner, time.perf_counter()
        handle = runner.forward(batch)
        plan, _ = build_plan([None] * rows, self.vocab_limit, partial(runner.read_logits, handle))
        runner.sample(handle, plan)
        runner.collect(handle)
        return time.perf_counter() - started
