"""Making masks one by one, so that a slow grammar takes only a small share of the CPU.

A mask is native code over a matcher that lives in this process, so it cannot be stopped. But one
grammar gets only a few threads, however many samples use it, and a mask that has passed its time
limit runs on at the lowest priority.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter

from fd_backends.guided.masks.guide import Guide
from fd_backends.guided.threads import DaemonThreadPool, demote, is_demoted


class UnbatchedMasks:
    """Queues the guides that make their masks outside a batch. `progress` is set as they finish."""

    def __init__(self, pool: DaemonThreadPool, progress: threading.Event, per_grammar: int) -> None:
        self._pool, self._progress, self._per_grammar = pool, progress, per_grammar
        self._lock = threading.Lock()
        # By the id of their grammar. The references are weak, so an aborted request leaves no work.
        self._waiting: dict[int, list[weakref.ref[Guide]]] = {}
        self._running: dict[Guide, threading.Thread] = {}

    def add(self, guides: list[Guide]) -> None:
        """Queue guides for their next masks. `add_thread` starts the work."""
        with self._lock:
            for guide in guides:
                guide.busy = True
                key = id(guide.grammar)
                self._waiting[key] = self._waiting.pop(key, [])  # It becomes the newest.
                self._waiting[key].append(weakref.ref(guide))

    def add_thread(self) -> None:
        """Put one more thread to work, if there is a mask that it may start."""
        with self._lock:
            has_work = self._next_grammar() is not None
        if has_work:
            self._pool.submit(self._drain)

    def check_runaways(self) -> None:
        """Demote the masks that have passed their time limit, and start others in their place."""
        with self._lock:
            for guide, thread in [*self._running.items()]:
                guide.check_deadline()
                if guide.error_code == "grammar_too_slow":
                    demote(thread)
                    del self._running[guide]
        self.add_thread()

    def _next_grammar(self) -> int | None:
        """The newest comes first, so that a request need not wait behind a crowd of slow ones."""
        if not self._waiting:
            return None
        threads = Counter(id(guide.grammar) for guide in self._running)
        return next((k for k in reversed(self._waiting) if threads[k] < self._per_grammar), None)

    def _take(self) -> Guide | None:
        with self._lock:
            while (key := self._next_grammar()) is not None:
                guide = self._waiting[key].pop()()
                if not self._waiting[key]:
                    del self._waiting[key]
                if guide:
                    self._running[guide] = threading.current_thread()
                    return guide
        return None

    def _drain(self) -> None:
        while not is_demoted() and (guide := self._take()):
            guide.make_mask()
            with self._lock:
                # Another thread may have started on the guide's next mask already.
                if self._running.get(guide) is threading.current_thread():
                    del self._running[guide]
        self._progress.set()
