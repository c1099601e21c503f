"""`RequestRegistry`: the one record of an engine's unfinished requests."""

from __future__ import annotations

import queue
from functools import partial

from fd_backends.contract import InvalidRequestError
from fd_backends.engine.lifecycle.startup import Started
from fd_backends.engine.outputs.processor import process_outputs
from fd_backends.engine.outputs.results import FinishReason, RequestOutput, SampleError
from fd_backends.engine.request import Request
from fd_backends.engine.scheduling.scheduler import Scheduler
from fd_backends.guided.masks.guide import Guide


class RequestRegistry:
    """Keeps each request from `Engine.add` until its last output.

    A request starts, and so enters the scheduler's queue, once its grammar has compiled and the
    engine no longer holds new requests. They start in the order in which they become ready.
    """

    def __init__(self, scheduler: Scheduler, started: Started) -> None:
        self._scheduler = scheduler
        self._inputs, self._speculator = started.inputs, started.speculator
        self._requests: dict[str, Request] = {}
        self._compiled: queue.SimpleQueue[Request] = queue.SimpleQueue()
        """The compiler's threads put a request here when its grammar is done."""
        self._ready: dict[Request, None] = {}
        """The requests that start next. They stay here only while they are held."""

    def __len__(self) -> int:
        return len(self._requests)

    @property
    def num_held(self) -> int:
        """How many sequences are held. Any thread may ask."""
        return sum(len(request.sequences) for request in [*self._ready])

    def add(self, request: Request) -> None:
        """Take a request over. Raises `InvalidRequestError` if it, or its id, comes again."""
        is_new = request.sequences and request.sequences[0].status == "new"
        if not is_new or request.request_id in self._requests:
            raise InvalidRequestError(
                "request_id", f"{request.request_id!r} has been added already"
            )
        self._requests[request.request_id] = request
        if request.grammar is None or request.grammar.done():
            self._make_ready(request)
            return
        for sequence in request.sequences:
            self._scheduler.defer(sequence, "compiling")
        compiled = self._compiled  # The callback must not keep the engine alive.
        request.grammar.add_done_callback(lambda _: compiled.put(request))

    def take_compiled(self) -> None:
        """Move on the requests whose grammars are done, unless they have been aborted since."""
        while not self._compiled.empty():
            request = self._compiled.get()
            if request.sequences and request.sequences[0].status == "compiling":
                self._make_ready(request)

    def start_ready(self, weight_version: str) -> None:
        """Start every request that is ready, on these weights."""
        if self._ready:
            ready, self._ready = self._ready, {}
            for request in ready:
                self._start(request, weight_version)

    def abort(self, request_id: str) -> None:
        """End a request in any state, unless it has ended."""
        if request := self._requests.get(request_id):
            self._finish(request, "abort")

    def abort_started(self) -> None:
        """End the requests that have started, and leave the others."""
        for request in self._requests.values():
            if request.weight_version:
                self._finish(request, "abort")

    def fail_all(self, error: SampleError) -> None:
        """End every request, after a step that may have stopped anywhere."""
        self._ready = {}
        sequences = [one for request in self._requests.values() for one in request.sequences]
        self._scheduler.fail_all(sequences, error)

    def take_outputs(self) -> dict[Request, RequestOutput]:
        """Return what is new in each request, and forget the requests that have finished."""
        updated = self._scheduler.updated
        outputs = process_outputs(updated, self._requests, self._inputs.tokenizer.table)
        updated.clear()
        for request, output in outputs.items():
            if output.finished:
                del self._requests[request.request_id]
                request.sequences.clear()
        return outputs

    def _make_ready(self, request: Request) -> None:
        try:
            request.wait()
        except InvalidRequestError as error:
            self._finish(request, "error", SampleError("grammar_refused", str(error)))
            return
        for sequence in request.sequences:
            self._scheduler.defer(sequence, "held")
        self._ready[request] = None

    def _start(self, request: Request, weight_version: str) -> None:
        grammar = request.grammar.result() if request.grammar else None
        request.warnings += grammar.warnings if grammar else ()
        request.weight_version = weight_version
        if self._speculator:
            self._speculator.drafter.add(request.sequences)
        for sequence in request.sequences:
            if grammar:
                new_guide = partial(Guide, grammar, self._inputs.grammars.vocabulary)
                sequence.sampling.follow(new_guide, starts_text=sequence.starts_text)
            self._scheduler.add(sequence)

    def _finish(
        self, request: Request, reason: FinishReason, error: SampleError | None = None
    ) -> None:
        self._ready.pop(request, None)
        for sequence in request.sequences:
            self._scheduler.finish(sequence, reason, error)
