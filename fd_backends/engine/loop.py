"""`EngineLoop`: the thread that steps an engine for `LLM` and `AsyncLLM`."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final, NamedTuple, TypeVar

from fd_backends.contract import EngineError
from fd_backends.engine.engine import Engine
from fd_backends.engine.lifecycle.controls import Control
from fd_backends.engine.outputs.queues import BlockingOutputQueue
from fd_backends.engine.outputs.results import RequestOutput
from fd_backends.engine.request import OutputQueue, Request
from fd_backends.support.interrupts import interrupts_deferred

logger = logging.getLogger(__name__)
_T = TypeVar("_T")

_ABORT_SECONDS: Final = 1.0  # How long a blocking caller waits to see its requests aborted.


class _Command(NamedTuple):
    """Work for the loop's thread, which runs it between two steps."""

    run: Callable[[], object]
    refuse: Callable[[BaseException], object]
    """Called in its place if the loop has stopped."""


@dataclass(eq=False, slots=True)
class _ControlCall:
    """A control command, with the way back to its caller."""

    control: Control[Any]
    settle: Callable[[Any, BaseException | None], object]
    """Gets its result, or its error."""
    caller: threading.Thread | None = None
    is_cancelled: bool = False
    working: threading.Lock = field(default_factory=threading.Lock)
    """Held while the command runs between two steps, when it may read its caller's tensors."""


class EngineLoop:
    """Steps an engine in a thread of its own, runs commands between steps, and hands outputs out.

    Only that thread changes the engine. Every public method is thread-safe, and does no more than
    put a command in a queue, so an interrupt in the caller's thread cannot damage anything.

    It steps for as long as an output queue or a control command is waiting. After `idle_seconds`
    without either, it frees the cache's memory. `on_step` and `on_failure` run in its thread.
    """

    def __init__(
        self,
        engine: Engine,
        *,
        idle_seconds: float | None = None,
        on_step: Callable[[list[RequestOutput]], object] | None = None,
        on_failure: Callable[[BaseException], object] | None = None,
    ) -> None:
        self._engine, self._idle_seconds = engine, idle_seconds
        self._on_step, self._on_failure = on_step, on_failure
        self._stop_reason: str | None = None
        self._has_ended = False
        # These three belong to the loop's thread.
        self._waiting: dict[OutputQueue, None] = {}
        """The queues that wait for an output, the one that has waited longest first."""
        self._controls: deque[_ControlCall] = deque()
        """The first waits for a step, and the others for their turn."""
        self._holders: set[threading.Thread | None] = set()
        """The threads whose control commands keep new requests held."""
        self._start_thread()

    def _start_thread(self) -> None:
        self._commands: queue.SimpleQueue[_Command] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="fd-backends-steps", daemon=True)
        self._process = os.getpid()
        self._thread.start()

    # For any thread

    def add(self, outputs: OutputQueue) -> None:
        """Start a queue's requests. Their outputs, or an error, then arrive in it."""
        self._refuse_hook("wait for")
        self._submit(partial(self._add, outputs), partial(_fail, outputs))

    def ask(self, outputs: BlockingOutputQueue) -> None:
        """Say that this thread has read all that a queue held, and waits for more."""
        self._refuse_hook("wait for")
        outputs.reader = threading.current_thread()
        self._submit(partial(self._ask, outputs), outputs.fail)

    def abort(self, outputs: OutputQueue) -> None:
        """Abort a queue's unfinished requests. A blocking reader waits to see that done."""
        done: queue.SimpleQueue[object] = queue.SimpleQueue()

        def run() -> None:
            self._abort(outputs)
            done.put(None)

        self._submit(run, done.put)
        if outputs.reader and threading.current_thread() is not self._thread:
            with contextlib.suppress(queue.Empty):
                done.get(timeout=_ABORT_SECONDS)

    def abort_by_id(self, request_ids: Collection[str]) -> None:
        """Abort these requests before the next step. Their readers get what they have so far."""
        for request_id in request_ids:
            self._submit(partial(self._engine.abort, request_id), lambda error: None)

    def call(self, control: Control[_T]) -> _T:
        """Run a control command, such as a pause, and return its result.

        After Ctrl-C it has either ended, or will go no further.
        """
        self._refuse_hook("control")
        self._engine.check_open()
        outcome: queue.SimpleQueue[tuple[_T, BaseException | None]] = queue.SimpleQueue()
        call = _ControlCall(control, lambda *end: outcome.put(end), threading.current_thread())
        try:
            self._submit_control(call)
            result, error = outcome.get()
        except BaseException:
            call.is_cancelled = True
            with interrupts_deferred(), call.working:
                raise
        if error:
            raise error
        return result

    async def call_async(self, control: Control[_T], *, wait_if_cancelled: bool = False) -> _T:
        """`call`, for an event loop. The command runs to its end even if the task is cancelled.

        `wait_if_cancelled` is for a command that reads memory which the caller may then reuse.
        """
        self._engine.check_open()
        future: Future[_T] = Future()
        future.set_running_or_notify_cancel()

        def settle(result: Any, error: BaseException | None) -> None:
            future.set_exception(error) if error else future.set_result(result)

        self._submit_control(_ControlCall(control, settle))
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            while wait_if_cancelled and not future.done():
                with contextlib.suppress(asyncio.CancelledError, Exception):
                    await asyncio.wrap_future(future)
            raise

    def stop(self, *, close_engine: bool = False) -> None:
        """End the thread after the commands given so far. Waiting callers get an `EngineError`."""

        def end() -> Control[None]:
            self._stop_reason = "the engine is closed"
            yield from ()

        self._submit_control(_ControlCall(end(), lambda *_: None))
        if threading.current_thread() is not self._thread:
            self._thread.join()
        if close_engine:
            self._engine.close()

    def _refuse_hook(self, verb: str) -> None:
        if threading.current_thread() is self._thread:
            raise EngineError(f"a hook cannot {verb} the engine that is running it")

    def _submit_control(self, call: _ControlCall) -> None:
        self._submit(partial(self._queue_control, call), partial(call.settle, None))

    def _submit(self, run: Callable[[], object], refuse: Callable[[BaseException], object]) -> None:
        if os.getpid() != self._process:  # A fork has copied the engine, but not the thread.
            if (self._waiting or self._controls) and not self._stop_reason:
                self._stop_reason = "this process was forked during a step; make a new engine in it"
            self._waiting, self._controls = {}, deque()
            self._start_thread()
        self._commands.put(_Command(run, refuse))
        if self._has_ended:
            self._refuse_commands()

    def _refuse_commands(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._commands.get_nowait().refuse(EngineError(self._stop_reason))

    # In the loop's thread

    def _run(self) -> None:
        try:
            while not self._stop_reason:
                if (self._waiting or self._controls) and self._commands.empty():
                    self._step()
                else:
                    self._next_command().run()
                if self._holders and not self._controls:
                    self._refuse_endless_waits()
        except BaseException as error:
            logger.error("the engine has failed, and must be restarted", exc_info=error)
            self._stop_reason = f"the engine has failed: {error}"
            if self._on_failure:
                self._on_failure(error)
        for call in self._controls:
            call.control.close()
            call.settle(None, EngineError(self._stop_reason))
        for outputs in self._waiting:
            _fail(outputs, EngineError(self._stop_reason))
        self._has_ended = True
        self._refuse_commands()

    def _next_command(self) -> _Command:
        with contextlib.suppress(queue.Empty):
            return self._commands.get(timeout=self._idle_seconds)
        if not self._engine.failure:
            self._engine.controls.release_idle_memory()
        return self._commands.get()

    def _step(self) -> None:
        engine = self._engine
        if engine.hold_reason and (cause := engine.failure):
            raise EngineError(cause)  # Held requests never reach the device, which would say so.
        try:
            outputs = engine.step_requests()
        except BaseException as error:
            if engine.failure:
                raise
            self._report_failed_step(error)
            return
        if self._on_step:
            self._on_step([*outputs.values()])
        self._hand_out(outputs)
        self._advance_controls()

    def _report_failed_step(self, error: BaseException) -> None:
        """The next step ends every request with an error. One caller also gets the exception."""
        if self._on_failure:
            self._on_failure(error)
        if self._controls:
            self._advance_controls(error)
        elif blocked := next((outputs for outputs in self._waiting if outputs.reader), None):
            self._abort(blocked)
            blocked.fail(error)
        else:
            logger.error("a step failed, and its requests end with an error", exc_info=error)

    def _hand_out(self, outputs: dict[Request, RequestOutput]) -> None:
        """Each event loop is woken once in a step, however many of its queues get something."""
        by_queue: defaultdict[OutputQueue, list[RequestOutput]] = defaultdict(list)
        for request, output in outputs.items():
            if target := request.queue:
                by_queue[target].append(output)
                if output.finished:
                    request.queue = None
                    target.num_in_engine -= 1
        deliveries = defaultdict(list)
        for target, own in by_queue.items():
            if not target.num_in_engine or (target.reader and target.stream):
                self._waiting.pop(target, None)
            deliveries[target.event_loop].append((target, own))
        for event_loop, pairs in deliveries.items():
            _call_on(event_loop, partial(_deliver, pairs))

    def _add(self, outputs: OutputQueue) -> None:
        try:
            for request in outputs.requests:
                self._engine.add(request)
                request.queue = outputs
                outputs.num_in_engine += 1
                self._waiting[outputs] = None
        except Exception as error:
            self._abort(outputs)
            _fail(outputs, error)

    def _ask(self, outputs: BlockingOutputQueue) -> None:
        if outputs.num_in_engine and outputs.is_empty():
            self._waiting[outputs] = None

    def _abort(self, outputs: OutputQueue) -> None:
        if outputs.reader:
            self._waiting.pop(outputs, None)
        for request in outputs.requests:
            if request.queue is outputs:
                self._engine.abort(request.request_id)

    def _queue_control(self, call: _ControlCall) -> None:
        self._controls.append(call)
        if len(self._controls) == 1:
            self._advance_controls()

    def _advance_controls(self, failure: BaseException | None = None) -> None:
        """Run the control commands in turn until one needs a step. The first gets `failure`."""
        while self._controls and not self._stop_reason:
            call, result, error = self._controls[0], None, None
            try:
                self._advance(call, failure)
                return
            except StopIteration as end:
                result = end.value
            except BaseException as raised:
                error = raised
            failure = None
            self._controls.popleft().settle(result, error)

    def _advance(self, call: _ControlCall, failure: BaseException | None) -> None:
        held_before = self._engine.hold_reason
        try:
            with call.working:
                if call.is_cancelled:
                    call.control.close()
                call.control.throw(failure) if failure else next(call.control)
        finally:
            if not (held := self._engine.hold_reason):
                self._holders.clear()
            elif held != held_before and call.caller:
                self._holders.add(call.caller)

    def _refuse_endless_waits(self) -> None:
        """A thread that has paused the engine would wait for itself, so it is told what to call."""
        if reason := self._engine.hold_reason:
            for outputs in [one for one in self._waiting if one.reader in self._holders]:
                self._abort(outputs)
                outputs.fail(EngineError(reason))


def _deliver(pairs: list[tuple[OutputQueue, list[RequestOutput]]]) -> None:
    for target, outputs in pairs:
        target.put(outputs)


def _fail(outputs: OutputQueue, error: BaseException) -> None:
    _call_on(outputs.event_loop, partial(outputs.fail, error))


def _call_on(event_loop: asyncio.AbstractEventLoop | None, call: Callable[[], None]) -> None:
    if event_loop is None:
        call()
        return
    with contextlib.suppress(RuntimeError):  # The event loop has closed, and its readers with it.
        event_loop.call_soon_threadsafe(call)
