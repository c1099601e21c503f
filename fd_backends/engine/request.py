"""`Request`: a checked prompt that is ready to be added to the engine."""

from __future__ import annotations

import asyncio
from concurrent.futures import Future

from fd_backends.engine.outputs.processor import RequestState
from fd_backends.errors import InvalidRequestError
from fd_backends.guided.grammar import Grammar


class Request:
    """A checked and tokenized request. `Engine.prepare` makes it, and `Engine.add` takes it."""

    def __init__(self, state: RequestState, grammar: Future[Grammar] | None) -> None:
        self.request_id = state.request_id
        self.prompt_token_ids = state.prompt_token_ids
        self._state: RequestState | None = state
        self._grammar = grammar

    def wait(self) -> None:
        """Block until its grammar has compiled. Raises `InvalidRequestError` if it is refused."""
        if self._grammar:
            self._grammar.result()

    async def wait_async(self) -> None:
        """Wait for its grammar as `wait` does, without blocking the event loop."""
        if self._grammar:  # Other requests share the future, so it must never be cancelled.
            await asyncio.shield(asyncio.wrap_future(self._grammar))


def added_already(request: Request) -> InvalidRequestError:
    """The error for a request, or an id, that is added a second time."""
    return InvalidRequestError("request_id", f"{request.request_id!r} has been added already")


def take_over(request: Request) -> tuple[RequestState, Future[Grammar] | None]:
    """Hand a request's state and its grammar to the engine. That can be done only once."""
    state, request._state = request._state, None
    if state is None:
        raise added_already(request)
    return state, request._grammar


def count_samples(request: Request) -> int:
    """How many sequences a request will add to the engine."""
    return len(request._state.sequences) if request._state else 0


def leave_prompt_logprobs_unbuilt(request: Request) -> None:
    """Have the request's result hold `UnbuiltLogprobs`, for a front of the engine loop to build."""
    if request._state:
        request._state.has_front = True
