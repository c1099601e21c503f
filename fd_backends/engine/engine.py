"""`Engine`: requests go in, and each step gives their news."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from fd_backends.contract import EngineError, InvalidRequestError, ModelRunner
from fd_backends.distributed.sharded import ShardedRunner
from fd_backends.engine.execution.executor import Executor
from fd_backends.engine.inputs.processor import Prompt
from fd_backends.engine.inputs.request import Request
from fd_backends.engine.lifecycle.residency import Control
from fd_backends.engine.lifecycle.startup import start
from fd_backends.engine.options import EngineOptions
from fd_backends.engine.outputs.processor import News
from fd_backends.engine.outputs.results import FinishReason, RequestOutput
from fd_backends.engine.scheduling.block_pool import BlockPool
from fd_backends.engine.scheduling.scheduler import Scheduler
from fd_backends.guided.guide import Guide
from fd_backends.plugins import Plugins
from fd_backends.sampling import SamplingParams

_IDLE_SECONDS: Final = 0.002  # The pause of a step in which every request waits for its grammar.


@dataclass(frozen=True, kw_only=True, slots=True)
class EngineStats:
    num_running: int
    num_waiting: int
    num_blocks: int
    num_free_blocks: int
    """Blocks that no request holds, whether or not they remember a prefix."""
    num_preemptions: int


class Engine:
    """For callers with a loop of their own. `prepare` suits any thread; the rest, one at a time.

    `plugins` stands in for the installed ones. `on_progress` follows the loading of weights.
    """

    def __init__(
        self,
        model: str | Path,
        options: EngineOptions | None = None,
        *,
        plugins: Plugins | None = None,
        on_progress: Callable[[int, int], None] | None = None,
    ) -> None:
        self._started = start(model, options or EngineOptions(), plugins, on_progress)
        self.options = self._started.options
        """With every automatic choice filled in."""
        self.device_name = self._started.device
        self._intake = self._started.intake
        self.tokenizer = self._intake.tokenizer
        self._requests: dict[str, Request] = {}
        self._compiled: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self._held: dict[str, Request] = {}
        self._closed = False
        self._control = Control(self)
        self._start_afresh()

    def _start_afresh(self) -> None:
        started = self._started
        self._scheduler = Scheduler(
            BlockPool(started.num_blocks, started.spare_blocks), self.options
        )
        self._news = News(self._scheduler)
        self._stepper = Executor(
            started.runner,
            self._scheduler,
            self.options,
            self.tokenizer.table,
            self._news,
        )

    def _forget_cache(self) -> None:
        """Only while no request has started."""
        self._stepper.abandon()
        news, preemptions = self._news.requests, self._scheduler.preemptions
        self._start_afresh()
        self._news.requests, self._scheduler.preemptions = news, preemptions

    def _has_started_requests(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting)

    def _started_requests(self) -> list[Request]:
        return [request for request in self._requests.values() if request._weight_version]

    @property
    def runner(self) -> ModelRunner[Any]:
        """The backend's runner, for reading its counters. Only the engine may step it."""
        return self._started.runner

    @property
    def vocab_size(self) -> int:
        """The width of the model's logits."""
        return len(self.tokenizer.table.pieces)

    @property
    def max_sequence_length(self) -> int:
        """The longest prompt plus reply that both `max_model_len` and the cache allow."""
        return min(self._intake.max_model_len, self._intake.cache_slots + 1)

    @property
    def thinking_marks(self) -> list[str]:
        """The texts of the tokens that open and end thinking; none if the model has no end."""
        start, end = self._intake.thinking.start, self._intake.thinking.end
        marks = [] if end is None else [end] if start is None else [start, end]
        return [self.tokenizer.table.texts[mark] for mark in marks]

    @property
    def _lasting_failure(self) -> str | None:
        """A rank can die while no step runs. Any thread may ask."""
        runner = self._started.runner
        return runner.failure if isinstance(runner, ShardedRunner) else None

    def token_bytes(self, token_id: int) -> bytes:
        """What a token spells. It may be part of a character."""
        return self.tokenizer.table.pieces[token_id]

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        request_id: str | None = None,
        add_special_tokens: bool = True,
        stream: bool = True,
    ) -> Request:
        """Tokenize and check a request, and start compiling its grammar.

        Without `stream` it has one output, at its end, and steps cost less. Raises
        `InvalidRequestError`.
        """
        return self._intake.prepare(prompt, params, request_id, add_special_tokens, stream)

    def add(self, request: Request) -> None:
        """Queue a request. If its grammar is then refused, it ends with `finish_reason="error"`."""
        self._check_open()
        if request._added or request.request_id in self._requests:
            raise InvalidRequestError(
                "request_id", f"{request.request_id!r} has been added already"
            )
        request._added, request._unfinished = True, len(request._sequences)
        self._requests[request.request_id] = request
        if request._grammar is None or request._grammar.done():
            self._queue(request)
        else:
            compiled = self._compiled
            request._grammar.add_done_callback(lambda _: compiled.put(request))

    def abort(self, request_id: str) -> None:
        """End a request in any state, unless it has ended. The next step reports it."""
        if request := self._requests.get(request_id):
            self._held.pop(request_id, None)
            self._end(request, "abort")

    def has_unfinished_requests(self) -> bool:
        return bool(self._requests)

    def step(self) -> list[RequestOutput]:
        """Run one step, and return what is new in each request.

        If the device fails or the step is interrupted, every request ends with an error, which the
        next step reports. The engine then starts again with an empty cache.
        """
        self._check_open()
        try:
            if self._held and not self._control.hold_reason:
                held, self._held = self._held, {}
                for request in held.values():
                    self._queue(request)
            while not self._compiled.empty():
                self._queue(self._compiled.get())
            if not self._stepper.step() and self._requests and not self._news.requests:
                time.sleep(_IDLE_SECONDS)
            return self._take_news()
        except BaseException as error:
            cause = f"a step failed with {type(error).__name__}: {error}"
            self._recover(cause)
            if isinstance(error, Exception):
                raise EngineError(cause) from error
            raise

    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        return EngineStats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting) + sum(r._unfinished for r in self._held.values()),
            num_blocks=scheduler.pool.num_blocks,
            num_free_blocks=scheduler.pool.num_free,
            num_preemptions=scheduler.preemptions,
        )

    def close(self) -> None:
        """Release the model. Safe to repeat."""
        if not self._closed:
            self._closed = True
            self._stepper.abandon()
            self._started.runner.close()

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError("the engine is closed")

    def _queue(self, request: Request) -> None:
        try:
            grammar = request._grammar.result() if request._grammar else None
        except InvalidRequestError as error:
            return self._end(request, "error", str(error))
        if self._control.hold_reason:
            self._held[request.request_id] = request
            return None
        request._warnings = grammar.warnings if grammar else ()
        request._weight_version = self._control.weight_version
        for sequence in request._sequences:
            if not sequence.reply.finished:
                sequence.sampler.guide = (
                    Guide(grammar, self._intake.grammars.vocabulary) if grammar else None
                )
                self._scheduler.add(sequence)
        return None

    def _end(self, request: Request, reason: FinishReason, error: str | None = None) -> None:
        for sequence in request._sequences:
            if not sequence.reply.finished:
                sequence.reply.finish(reason, error=error)
                self._news.note([sequence])

    def _take_news(self) -> list[RequestOutput]:
        table, requests = self.tokenizer.table, self._news.requests
        outputs = [news for request in requests if (news := request._take_news(table))]
        requests.clear()
        for output in outputs:
            if output.finished:
                self._requests.pop(output.request_id)._sequences.clear()  # They point back to it.
        return outputs

    def _recover(self, cause: str) -> None:
        """A step may have stopped anywhere, so nothing that it could have touched is trusted."""
        self._stepper.abandon()
        self._start_afresh()
        for request in self._requests.values():
            self._news.requests[request] = None
            for sequence in request._sequences:
                del sequence.blocks[:]
                if sequence.reply.has_news:
                    request._with_news[sequence] = None
            self._end(request, "error", cause)
            request._unfinished = 0
