"""`Backoff`: trying something that has not paid ever more rarely."""

from __future__ import annotations


class Backoff:
    """Counts the steps of a wait. Each wait is twice as long as the last, up to `longest`."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self.reset()

    def reset(self) -> None:
        """End the wait, and make the next one short again."""
        self._length, self._left = self._shortest, 0

    def wait(self) -> None:
        """Start a wait."""
        self._left, self._length = self._length, min(2 * self._length, self._longest)

    def is_waiting(self) -> bool:
        """Count one step, and return whether it lies within a wait."""
        self._left -= 1
        return self._left >= 0
