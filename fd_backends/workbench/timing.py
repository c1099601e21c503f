"""Timing work on a device that may run behind the host, and taking turns between two sides."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Final, TypeAlias, TypeVar

from fd_backends.contract import Ops, Tensor

Calls: TypeAlias = Sequence[Callable[[], Sequence[Tensor]]]
"""Calls to make in a row. Each starts some work, and returns its tensors."""

_Key = TypeVar("_Key", bound=Hashable)
_MIN_SECONDS: Final = 0.002  # Shorter work is repeated, so that waiting for it counts for little.
_MAX_REPEATS: Final = 500
_TURN_SECONDS: Final = 0.02  # A round has more turns of work that is shorter than this.
_MAX_TURNS: Final = 4


def _has_own_barrier(ops: Ops) -> bool:
    """A barrier knows nothing of how a subclass with its own `download` runs its ops."""
    for kind in type(ops).__mro__:
        if "wait_for_device" in vars(kind):
            return vars(kind)["wait_for_device"] is not Ops.wait_for_device
        if "download" in vars(kind):
            break
    return False


class Stopwatch:
    """Times calls until the device has finished them. With no ops, they must wait themselves."""

    def __init__(self, ops: Ops | None) -> None:
        self._ops = ops
        self.downloads = ops is not None and not _has_own_barrier(ops)
        """Whether it waits as the contract's default does, by downloading from every result."""
        self.barrier_failed = False
        """Whether the ops' own barrier was caught returning early."""

    def wait(self, results: Sequence[Tensor]) -> None:
        """Block until the device has made these results, and has done all earlier work."""
        if self._ops is not None and self.downloads:
            Ops.wait_for_device(self._ops, results)
        elif self._ops is not None:
            self._ops.wait_for_device(results)

    def run(self, work: Calls) -> list[Tensor]:
        """Make the calls, and return the results to wait for.

        A device's own barrier needs only the last. The others are dropped, as a step drops them.
        """
        results: list[Tensor] = []
        for call in work:
            if not self.downloads:
                results.clear()
            results += call()
        return results

    def seconds(self, work: Calls) -> float:
        """Measure the time of the calls and of waiting for them."""
        start = time.perf_counter()
        self.wait(results := self.run(work))
        seconds = time.perf_counter() - start
        del results  # Freeing them is not timed.
        return seconds

    def idle_seconds(self, work: Calls) -> float:
        """Measure what waiting for these calls costs once the device has finished them."""
        self.wait(results := self.run(work))
        return min(self.seconds([lambda: results]) for _ in range(3))

    def check_barrier(self, work: Calls) -> None:
        """Stop trusting the ops' barrier if a download after it still has most of the wait."""
        if (ops := self._ops) is None or self.downloads:
            return
        for _ in range(3):
            start = time.perf_counter()
            ops.wait_for_device(results := self.run(work))
            times = [start, time.perf_counter()]
            for _ in range(2):  # The second shows what the download itself costs.
                Ops.wait_for_device(ops, results)
                times.append(time.perf_counter())
            barrier, download, idle = (b - a for a, b in itertools.pairwise(times))
            if download < max(barrier, 4 * idle, _MIN_SECONDS / 2):
                return
        self.downloads = self.barrier_failed = True


class Trial:
    """Some work that is timed again and again, each time from the same state of the caches.

    With `evict`, that empties the caches first. Otherwise short work is repeated, and runs warm.
    """

    def __init__(
        self, stopwatch: Stopwatch, work: Calls, evict: Callable[[], object] | None = None
    ) -> None:
        self._stopwatch, self._work, self._evict = stopwatch, work, evict
        self.rough_seconds = max(stopwatch.seconds(work), 1e-9)
        wanted = math.ceil(_MIN_SECONDS / self.rough_seconds)
        self._repeats = 1 if evict else min(wanted, _MAX_REPEATS)
        is_short = self.rough_seconds < _TURN_SECONDS
        self._idle = 0.0
        if is_short or stopwatch.downloads:
            self._idle = stopwatch.idle_seconds([*work] * self._repeats)

    def seconds(self) -> float:
        """Measure the work once, less the cost of waiting for it."""
        if self._evict:
            self._evict()
        elif self.rough_seconds < _TURN_SECONDS:
            self._stopwatch.seconds(self._work)
        spent = self._stopwatch.seconds([*self._work] * self._repeats)
        return round(spent - self._idle, 12) / self._repeats  # No clock ticks more finely.


def take_turns(sides: Sequence[Mapping[_Key, Trial]], rounds: int) -> list[dict[_Key, list[float]]]:
    """Measure each side's trials, and return their time in each round.

    The sides' trials of one key run next to each other, first one leading and then the other, so
    that what else the machine does slows both alike. A round counts the best of its turns.
    """
    times: list[dict[_Key, list[float]]] = [{key: [] for key in side} for side in sides]
    for number in range(rounds):
        for key in dict.fromkeys(key for side in sides for key in side):
            trials = {at: side[key] for at, side in enumerate(sides) if key in side}
            longest = max(trial.rough_seconds for trial in trials.values())
            best = dict.fromkeys(trials, math.inf)
            for turn in range(min(math.ceil(_TURN_SECONDS / longest), _MAX_TURNS)):
                for at in sorted(trials, reverse=bool((number + turn) % 2)):
                    best[at] = min(best[at], trials[at].seconds())
            for at, seconds in best.items():
                times[at][key].append(seconds)
    return times
