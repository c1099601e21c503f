"""`Request`, one prompt and its samples, and the `OutputQueue` that receives its outputs."""

from __future__ import annotations

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass, field

from fd_backends.engine.outputs.results import RequestOutput
from fd_backends.engine.scheduling.sequence import Sequence
from fd_backends.guided.grammar import Grammar


@dataclass(eq=False, repr=False, kw_only=True, slots=True)
class Request:
    """A checked and tokenized request. `Engine.prepare` makes it, and `Engine.add` takes it.

    From then on it is the engine's, and callers only read its id and its prompt's token ids.
    """

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    sequences: list[Sequence]
    """One for each sample, and none after its last output. Their `status` says where it is."""
    grammar: Future[Grammar] | None = None
    warnings: tuple[str, ...] = ()
    queue: OutputQueue | None = None
    """Where the engine loop sends its outputs. None in a caller's own loop, and once it ends."""
    weight_version: str | None = None
    """Set when it starts, which is when its sequences enter the scheduler's queue."""
    unfinished: set[int] = field(default_factory=set)
    """The indices of the samples whose end has not been reported."""
    updated: set[int] = field(default_factory=set)
    """The indices of the samples that have a delta, if the request has several."""
    has_output: bool = False

    def wait(self) -> None:
        """Block until its grammar has compiled. Raises `InvalidRequestError` if it is refused."""
        if self.grammar:
            self.grammar.result()

    async def wait_async(self) -> None:
        """Wait for its grammar as `wait` does, without blocking the event loop."""
        if self.grammar:  # Other requests share the future, so it must never be cancelled.
            await asyncio.shield(asyncio.wrap_future(self.grammar))


class OutputQueue(ABC):
    """Receives the outputs of one call's requests, which have one share of the batch together."""

    event_loop: asyncio.AbstractEventLoop | None = None
    """If it is set, `put` and `fail` are called on that event loop."""
    reader: threading.Thread | None = None
    """The thread that blocks on it, if one does. Steps run for it only while that thread waits."""

    def __init__(self, requests: Collection[Request], *, stream: bool) -> None:
        self.requests = requests
        self.stream = stream
        """Whether its reader wants each output as it comes, or only all of them at the end."""
        self.num_in_engine = 0
        """How many of its requests have been added and have not ended. The loop counts them."""
        call = object()
        for request in requests:
            for sequence in request.sequences:
                sequence.call = call

    @abstractmethod
    def put(self, outputs: list[RequestOutput]) -> None:
        """Receive one step's outputs."""

    @abstractmethod
    def fail(self, error: BaseException) -> None:
        """Have the reader raise this error."""
