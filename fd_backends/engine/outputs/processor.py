"""`News`: which requests the next step has to report."""

from __future__ import annotations

from fd_backends.engine.inputs.request import Request
from fd_backends.engine.scheduling.scheduler import Scheduler
from fd_backends.engine.scheduling.sequence import Sequence


class News:
    def __init__(self, scheduler: Scheduler) -> None:
        self.requests: dict[Request, None] = {}
        self._scheduler = scheduler

    def note(self, sequences: list[Sequence]) -> None:
        """Their replies have grown or ended. An ended one leaves the scheduler."""
        for sequence in sequences:
            request = sequence.request
            if len(request._sequences) > 1:
                request._with_news[sequence] = None
            if sequence.reply.finished:
                request._unfinished -= 1
                self._scheduler.remove(sequence)
            if request._stream or not request._unfinished:
                self.requests[request] = None
