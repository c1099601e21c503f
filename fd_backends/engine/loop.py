"""`EngineLoop`: the thread that steps an engine. `LLM`, `AsyncLLM` and the server all use it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, Final, NamedTuple, TypeVar

from fd_backends.contract import EngineError
from fd_backends.engine.engine import Engine, Step
from fd_backends.engine.outputs.queues import BlockingOutputQueue, OutputQueue
from fd_backends.engine.outputs.results import RequestOutput
from fd_backends.engine.request import leave_prompt_logprobs_unbuilt
from fd_backends.support.interrupts import interrupts_deferred

logger = logging.getLogger(__name__)
_T = TypeVar("_T")

_ABORT_SECONDS: Final = 1.0  # How long a blocking caller waits to see its requests aborted.


class _Command(NamedTuple):
    """Work for the loop's thread, which runs it between two steps."""

    run: Callable[[], object]
    refuse: Callable[[BaseException], object] = lambda error: None
    """Called in its place if the loop has stopped."""
    is_control: bool = False
    """A control command may run steps of its own, during which other such commands wait."""


class _Cancellable:
    """A control command whose caller may stop waiting. It then ends at its next step.

    Between steps it may be reading the caller's tensors, so the caller must wait for those parts.
    """

    def __init__(self, action: Callable[[Step], object]) -> None:
        self._action = action
        self._is_cancelled = False
        self._is_working = False

    def run(self, step: Step) -> object:
        """Run the command, in the loop's thread."""

        def step_unless_cancelled() -> None:
            self._go_on(is_working=False)
            step()
            self._go_on(is_working=True)

        self._go_on(is_working=True)
        return self._action(step_unless_cancelled)

    def cancel(self) -> bool:
        """Stop it if it can be stopped. Return whether the caller must wait for its end."""
        self._is_cancelled = True
        return self._is_working

    def _go_on(self, *, is_working: bool) -> None:
        self._is_working = is_working  # Before the test, so that one side always sees the other.
        if self._is_cancelled:
            raise CancelledError


class EngineLoop:
    """Steps an engine in a thread of its own, runs commands between steps, and hands outputs out.

    Only that thread changes the engine. Every public method is thread-safe, and does no more than
    put a command in a queue, so an interrupt in the caller's thread cannot damage anything.

    With `on_demand`, it steps only while a caller is waiting for an output. With `stop_on_failure`,
    a failed step ends the loop. `on_step` and `on_failure` are called in the loop's thread.
    """

    def __init__(
        self,
        engine: Engine,
        *,
        on_demand: bool = False,
        stop_on_failure: bool = False,
        on_step: Callable[[list[RequestOutput]], object] = lambda outputs: None,
        on_failure: Callable[[BaseException], object] = lambda error: None,
    ) -> None:
        self._engine = engine
        self._on_demand, self._stop_on_failure = on_demand, stop_on_failure
        self._on_step, self._on_failure = on_step, on_failure
        self._commands: queue.SimpleQueue[_Command] = queue.SimpleQueue()
        self._stop_reason: str | None = None
        self._has_ended = False
        self._process = os.getpid()
        # The rest belongs to the loop's thread.
        self._deferred: deque[_Command] = deque()
        self._queues: dict[str, OutputQueue] = {}
        """By the id of an unfinished request."""
        self._unfinished: dict[OutputQueue, set[str]] = {}
        self._demand: dict[OutputQueue, Callable[[], str | None]] = {}
        """The queues whose readers are waiting, the longest first, each with its objection."""
        self._is_stepping = False
        self._start_thread()

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._run, name="fd-backends-steps", daemon=True)
        self._thread.start()

    # For any thread

    def add(self, outputs: OutputQueue) -> None:
        """Start a queue's requests. Their outputs, or an error, then arrive in it."""
        self._submit(_Command(partial(self._add, outputs), partial(_fail, outputs)))

    def ask(self, outputs: BlockingOutputQueue, objection: Callable[[], str | None]) -> None:
        """Say that a queue's reader is waiting, so that a loop which runs on demand steps.

        If `objection` gives a reason why that wait would never end, the reader raises it instead.
        """
        if threading.current_thread() is self._thread:
            raise EngineError("a hook cannot wait for the engine that is running it")
        self._submit(_Command(partial(self._ask, outputs, objection), outputs.fail))

    def abort(self, outputs: OutputQueue, *, wait: bool = False) -> None:
        """Abort whichever of a queue's requests are unfinished, and deliver nothing more to it."""
        done: queue.SimpleQueue[object] = queue.SimpleQueue()

        def run() -> None:
            self._abort(outputs)
            done.put(None)

        self._submit(_Command(run, done.put))
        if wait and threading.current_thread() is not self._thread:
            with contextlib.suppress(queue.Empty):
                done.get(timeout=_ABORT_SECONDS)

    def call(self, action: Callable[[Step], _T]) -> _T:
        """Run a control command, such as a pause, between steps, and return its result.

        It gets the loop's own step, with which it can let the running requests end. After Ctrl-C
        it has either ended or will not take effect.
        """
        if threading.current_thread() is self._thread:
            raise EngineError("a hook cannot control the engine that is running it")
        outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        command, ended = _Cancellable(action), []

        def settle(result: Any, error: BaseException | None) -> None:
            ended.append(True)
            outcome.put((result, error))

        try:
            self._control(command.run, settle)
            result, error = outcome.get()
        except BaseException:
            with interrupts_deferred():
                if command.cancel() and not ended:
                    outcome.get()
            raise
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    async def call_async(
        self, action: Callable[[Step], _T], *, wait_if_cancelled: bool = False
    ) -> _T:
        """`call`, for an event loop. The command runs to its end even if the task is cancelled.

        `wait_if_cancelled` is for a command that reads memory which the caller may then reuse.
        """
        future: Future[_T] = Future()
        future.set_running_or_notify_cancel()

        def settle(result: Any, error: BaseException | None) -> None:
            future.set_exception(error) if error else future.set_result(result)

        self._control(action, settle)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            while wait_if_cancelled and not future.done():
                with contextlib.suppress(asyncio.CancelledError, Exception):
                    await asyncio.wrap_future(future)
            raise

    def stop(self, *, close_engine: bool = False) -> None:
        """End the thread after the commands given so far. Waiting callers get an `EngineError`."""

        def end() -> None:
            self._stop_reason = "the engine is closed"

        self._submit(_Command(end, is_control=True))
        if threading.current_thread() is not self._thread:
            self._thread.join()
        if close_engine:
            self._engine.close()

    def _control(
        self, action: Callable[[Step], object], settle: Callable[[Any, BaseException | None], None]
    ) -> None:
        def run() -> None:
            try:
                result = action(self._step_within_control)
            except BaseException as error:
                if self._stop_on_failure and isinstance(error, EngineError):
                    self._end_with(error)
                settle(None, error)
            else:
                settle(result, None)
            self._refuse_endless_waits([*self._demand])

        self._submit(_Command(run, partial(settle, None), is_control=True))

    def _submit(self, command: _Command) -> None:
        if os.getpid() != self._process:
            self._go_on_after_fork()
        self._commands.put(command)
        if self._has_ended:
            self._refuse_commands()

    def _go_on_after_fork(self) -> None:
        """A forked process has the engine, but not the loop's thread, so it starts its own."""
        self._process, self._commands, self._demand = os.getpid(), queue.SimpleQueue(), {}
        if self._is_stepping:
            self._stop_reason = "this process was forked during a step; make a new engine in it"
        if self._stop_reason:
            self._has_ended = True
        else:
            self._start_thread()

    def _refuse_commands(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self._commands.get_nowait().refuse(EngineError(self._stop_reason))

    # In the loop's thread

    def _run(self) -> None:
        try:
            while not self._stop_reason:
                self._turn()
        except BaseException as error:
            self._end_with(error)
        for command in self._deferred:
            command.refuse(EngineError(self._stop_reason))
        for outputs in self._unfinished:
            _fail(outputs, EngineError(self._stop_reason))
        self._has_ended = True
        self._refuse_commands()

    def _end_with(self, error: BaseException) -> None:
        logger.error("the engine has failed, and must be restarted", exc_info=error)
        self._on_failure(error)
        self._stop_reason = f"the engine has failed: {error}"

    def _turn(self) -> None:
        """Run one command if any has come, or else one step if there is work. Otherwise wait."""
        engine = self._engine
        has_work = self._demand if self._on_demand else engine.has_unfinished_requests()
        if self._deferred:
            self._deferred.popleft().run()
        elif not has_work or not self._commands.empty():
            self._next_command().run()
        else:
            try:
                self._step()
            except BaseException as error:
                self._survive(error)

    def _next_command(self) -> _Command:
        if not self._on_demand:
            with contextlib.suppress(queue.Empty):
                return self._commands.get(timeout=self._engine.idle_seconds)
            self._engine.release_idle_memory()
        return self._commands.get()

    def _survive(self, error: BaseException) -> None:
        """The engine has ended every request, and its next step reports them with an error."""
        if self._stop_on_failure or (self._engine.failure and not self._demand):
            raise error
        if not self._demand:
            logger.error("a step failed, and its requests end with an error", exc_info=error)
            return
        outputs = next(iter(self._demand))  # One blocking caller also gets the exception itself.
        self._abort(outputs)
        outputs.fail(error)

    def _step_within_control(self) -> None:
        while not self._commands.empty():
            command = self._commands.get()
            self._deferred.append(command) if command.is_control else command.run()
        self._step()

    def _step(self) -> None:
        engine = self._engine
        if engine.hold_reason and (cause := engine.failure):
            raise EngineError(cause)  # Held requests never reach the device, which would say so.
        self._is_stepping = True
        try:
            outputs = engine.step()
        finally:
            self._is_stepping = False
        self._on_step(outputs)
        if outputs:
            self._hand_out(outputs)

    def _hand_out(self, outputs: list[RequestOutput]) -> None:
        """Each event loop is woken once in a step, however many of its queues get something."""
        by_queue: defaultdict[OutputQueue, list[RequestOutput]] = defaultdict(list)
        for output in outputs:
            if (target := self._queues.get(output.request_id)) is None:
                continue
            by_queue[target].append(output)
            if output.finished:
                del self._queues[output.request_id]
                self._unfinished[target].remove(output.request_id)
        deliveries = defaultdict(list)
        for target, own in by_queue.items():
            if not self._unfinished[target]:
                del self._unfinished[target]
            if target.stream or target not in self._unfinished:
                self._demand.pop(target, None)
            deliveries[target.event_loop].append((target, own))
        for event_loop, pairs in deliveries.items():
            _call_on(event_loop, partial(_deliver, pairs))

    def _add(self, outputs: OutputQueue) -> None:
        added = self._unfinished[outputs] = set()
        try:
            for request in outputs.requests:
                leave_prompt_logprobs_unbuilt(request)
                self._engine.add(request)
                self._queues[request.request_id] = outputs
                added.add(request.request_id)
        except Exception as error:
            self._abort(outputs)
            _fail(outputs, error)
        if not added:
            self._unfinished.pop(outputs, None)

    def _ask(self, outputs: BlockingOutputQueue, objection: Callable[[], str | None]) -> None:
        if outputs in self._unfinished and outputs.is_empty():
            self._demand[outputs] = objection
            self._refuse_endless_waits([outputs])

    def _refuse_endless_waits(self, waiting: list[OutputQueue]) -> None:
        for outputs in waiting:
            if reason := self._demand[outputs]():
                self._abort(outputs)
                outputs.fail(EngineError(reason))

    def _abort(self, outputs: OutputQueue) -> None:
        self._demand.pop(outputs, None)
        for request_id in self._unfinished.pop(outputs, ()):
            del self._queues[request_id]
            self._engine.abort(request_id)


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
