"""Sharing the GIL, so that preparing a large request starves neither steps nor the event loop."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import Final

_SWITCH_SECONDS: Final = 0.0002
_LONG_CALL_SECONDS: Final = 0.02
_LONGEST_REST_SECONDS: Final = 0.2


class _ThreadSwitching:
    """Makes Python code give up the GIL sooner while any request or reply is being prepared.

    A step gives up the GIL for each op, and the event loop for each read and write. Beside a busy
    thread, they would wait Python's usual 5 ms to get it back every time.
    """

    def __init__(self) -> None:
        self._blocks = 0
        self._lock = threading.Lock()
        self._usual = sys.getswitchinterval()

    @contextlib.contextmanager
    def frequent(self) -> Iterator[None]:
        """Switch often during a block. Blocks may overlap."""
        with self._lock:
            if self._blocks == 0:
                self._usual = sys.getswitchinterval()
                sys.setswitchinterval(min(self._usual, _SWITCH_SECONDS))
            self._blocks += 1
        try:
            yield
        finally:
            with self._lock:
                self._blocks -= 1
                if self._blocks == 0:
                    sys.setswitchinterval(self._usual)


SWITCHING: Final = _ThreadSwitching()  # There is one, because the setting is the process's.


@contextlib.contextmanager
def rest_after() -> Iterator[None]:
    """Sleep after a block for about as long as it took, if that was long.

    It is for native calls that cannot give up the GIL. A small request then waits for one of them,
    and not for all that a large request makes in a row.
    """
    start = time.thread_time()
    yield
    if (seconds := time.thread_time() - start) > _LONG_CALL_SECONDS:
        time.sleep(min(seconds, _LONGEST_REST_SECONDS))
