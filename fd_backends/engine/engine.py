"""`Engine`: requests go in, and each step gives their new outputs."""

from __future__ import annotations

import queue
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Final, Literal

from fd_backends.contract import EngineError, ExpertLayers, InvalidRequestError, ModelRunner
from fd_backends.distributed.sharded import ShardedRunner
from fd_backends.engine.execution.executor import Executor
from fd_backends.engine.inputs.prompts import Prompt
from fd_backends.engine.lifecycle.sleep_state import SleepState, checked_tags
from fd_backends.engine.lifecycle.startup import start
from fd_backends.engine.lifecycle.updates import Weights, checked_version, downloaded, open_update
from fd_backends.engine.options import EngineOptions
from fd_backends.engine.outputs.processor import OutputProcessor, RequestState
from fd_backends.engine.outputs.reply_parser import ReplyFormat
from fd_backends.engine.outputs.results import FinishReason, RequestOutput, SampleError
from fd_backends.engine.request import Request, added_already, take_over
from fd_backends.engine.scheduling.scheduler import Scheduler
from fd_backends.guided.grammar import Grammar
from fd_backends.guided.masks.guide import Guide
from fd_backends.plugins import Plugins
from fd_backends.sampling import SamplingParams
from fd_backends.support import checks
from fd_backends.support.interrupts import interrupts_deferred

PauseMode = Literal["wait", "abort"]
"""What `pause` does with the requests that have started."""
Step = Callable[[], object]
"""A caller's function that runs one step of the engine, and hands its outputs on."""

_IDLE_SECONDS: Final = 0.002  # The pause of a step in which every request is held or waiting.
_Arrival = tuple[RequestState, "Future[Grammar] | None"]


@dataclass(frozen=True, kw_only=True, slots=True)
class EngineStats:
    """The engine's load at one moment. It counts sequences, of which a request has `n`."""

    num_running: int
    num_waiting: int
    num_blocks: int
    num_free_blocks: int
    """Blocks that no request holds, whether or not they remember a prefix."""
    num_preemptions: int
    num_drafted_tokens: int = 0
    """The drafts that speculative decoding has verified since the engine started."""
    num_accepted_tokens: int = 0
    """How many of those were the tokens that the model drew."""


class Engine:
    """Runs a model's requests one step at a time, for a caller who has a loop of their own.

    `prepare`, `fetch_weights` and the properties are thread-safe. Other calls must not overlap.
    `plugins` stands in for the installed ones, and `on_progress` follows the loading of weights.
    """

    def __init__(
        self,
        model: str | Path,
        options: EngineOptions | None = None,
        *,
        plugins: Plugins | None = None,
        on_progress: Callable[[int, int], None] | None = None,
    ) -> None:
        self._started = started = start(model, options or EngineOptions(), plugins, on_progress)
        self._model = model
        self.options = started.options
        """The options, with every automatic choice filled in."""
        self.device_name = started.device
        self.tokenizer = started.inputs.tokenizer
        """Encodes, decodes and renders chats as the engine does."""
        self._inputs = started.inputs
        self._scheduler = Scheduler(
            self.options, started.num_blocks, started.spare_blocks, started.inputs.experts
        )
        self._executor = self._new_executor()
        self._outputs = OutputProcessor(self.tokenizer.table)
        self._sleep_state = SleepState(started)
        self._compiled: queue.SimpleQueue[_Arrival] = queue.SimpleQueue()
        """Requests whose grammars have compiled since the last step."""
        self._held: dict[str, _Arrival] = {}
        self._kept_outputs: list[RequestOutput] = []
        """What the steps of a pause produced, for the next `step` to return."""
        self._paused = False
        self._closed = False

    def _new_executor(self) -> Executor:
        if speculator := self._started.speculator:
            speculator.reset()
        table = self.tokenizer.table
        return Executor(self.runner, self._scheduler, self.options, table, speculator)

    # Facts

    @property
    def runner(self) -> ModelRunner[Any]:
        """The backend's runner, for reading its counters. Only the engine may step it."""
        return self._started.runner

    @property
    def vocab_size(self) -> int:
        """The width of the model's logits."""
        return self._started.vocab_size

    @property
    def expert_layers(self) -> ExpertLayers | None:
        """The model's layers with experts, if requests can ask which ones their tokens went to."""
        return self._inputs.experts

    @property
    def max_sequence_length(self) -> int:
        """The longest prompt plus reply that both `max_model_len` and the cache allow."""
        return min(self._inputs.max_model_len, self._inputs.cache_slots + 1)

    @property
    def thinking_marks(self) -> list[str]:
        """The texts that open and end the model's thinking. Empty if it has no mark for the end."""
        start, end = self._inputs.thinking.start, self._inputs.thinking.end
        marks = [] if end is None else [end] if start is None else [start, end]
        return [mark.text.decode(errors="replace") for mark in marks]

    @property
    def weight_version(self) -> str:
        """The name of the present weights: what `update_weights` last returned, or at first "0"."""
        return self._sleep_state.weight_version

    @property
    def unready_reason(self) -> str | None:
        """Why the device lacks its weights or its cache, if it does. A pause takes neither."""
        return self._sleep_state.missing

    @property
    def hold_reason(self) -> str | None:
        """Why new requests are held, and what to call to release them. None if they are not."""
        paused = "the engine is paused; call resume" if self._paused else None
        return self.unready_reason or paused

    @property
    def failure(self) -> str | None:
        """Why the engine can never step again, if it cannot: it is closed, or a rank has died."""
        if self._closed:
            return "the engine is closed"
        return self.runner.failure if isinstance(self.runner, ShardedRunner) else None

    @property
    def model_defaults(self) -> dict[str, Any]:
        """The fields of `SamplingParams` that the model's `generation_config.json` changes."""
        return self._inputs.defaults.of_the_model()

    def default_sampling_params(self) -> SamplingParams:
        """New `SamplingParams`, filled in with what the model's `generation_config.json` sets."""
        defaults = self._inputs.defaults
        length: Any = {"max_tokens": defaults.max_new_tokens} if defaults.max_new_tokens else {}
        return SamplingParams(**defaults.sampling, **length)

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that a token stands for. They may be part of a character."""
        return self.tokenizer.table.pieces[token_id]

    def stats(self) -> EngineStats:
        """How many sequences run and wait, and how full the cache is."""
        scheduler = self._scheduler
        held = sum(len(request.sequences) for request, _ in [*self._held.values()])
        return EngineStats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting) + held,
            num_blocks=scheduler.pool.num_blocks,
            num_free_blocks=scheduler.pool.num_free,
            num_preemptions=scheduler.num_preemptions,
            num_drafted_tokens=scheduler.num_drafted_tokens,
            num_accepted_tokens=scheduler.num_accepted_tokens,
        )

    # Requests

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        request_id: str | None = None,
        add_special_tokens: bool = True,
        stream: bool = True,
        starts_text: bool | None = None,
        cache_salt: str = "",
        reply_format: ReplyFormat | None = None,
    ) -> Request:
        """Tokenize and check a request, and start compiling its grammar.

        Without `stream` it has one output, at its end, and steps cost less. `starts_text` says
        that the reply is a text of its own, whose first space a SentencePiece tokenizer drops. By
        default that holds for a chat that `tokenizer.render_chat` returned. Requests share cached
        prefixes only if they have the same `cache_salt`, to which a prompt's own is appended.
        With a chat's `reply_format`, the outputs' `answer` and `tool_calls` are parsed by it.
        Raises `InvalidRequestError`.
        """
        return self._inputs.prepare(
            prompt,
            params,
            request_id,
            add_special_tokens,
            stream,
            starts_text,
            cache_salt,
            reply_format,
        )

    def add(self, request: Request) -> None:
        """Queue a request. If its grammar is then refused, it ends with `finish_reason="error"`."""
        self._check_open()
        if request.request_id in self._outputs.requests:
            raise added_already(request)
        state, grammar = arrival = take_over(request)
        self._outputs.add(state)
        if grammar is None or grammar.done():
            self._enqueue(*arrival)
        else:
            compiled = self._compiled  # The callback must not keep the engine alive.
            grammar.add_done_callback(lambda _: compiled.put(arrival))

    def abort(self, request_id: str) -> None:
        """End a request in any state, unless it has ended. The next step reports it."""
        if request := self._outputs.requests.get(request_id):
            self._held.pop(request_id, None)
            self._finish(request, "abort")

    def has_unfinished_requests(self) -> bool:
        """Whether some request's last output has yet to be returned by `step`."""
        return bool(self._outputs.requests or self._kept_outputs)

    def step(self) -> list[RequestOutput]:
        """Run one step, and return what is new in each request.

        If the device fails or the step is interrupted, every request ends with an error, which the
        next step reports. The engine then starts again with an empty cache.
        """
        self._check_open()
        outputs = self._step()
        if self._kept_outputs:
            outputs, self._kept_outputs = self._kept_outputs + outputs, []
        return outputs

    def close(self) -> None:
        """Release the model. Safe to repeat."""
        if not self._closed:
            self._closed = True
            self._executor.abandon()
            self._inputs.close()
            self.runner.close()
            if self._started.draft_runner:
                self._started.draft_runner.close()

    def _check_open(self) -> None:
        if self._closed:
            raise EngineError("the engine is closed")

    def _step(self) -> list[RequestOutput]:
        updated = self._scheduler.updated
        try:
            if self._held and not self.hold_reason:
                held, self._held = self._held, {}
                for arrival in held.values():
                    self._enqueue(*arrival)
            while not self._compiled.empty():
                self._enqueue(*self._compiled.get())
            if not self._executor.step() and self._outputs.requests and not updated:
                time.sleep(_IDLE_SECONDS)
            self._scheduler.conclude_validated()
            outputs = self._outputs.process(updated)
            updated.clear()
        except BaseException as error:
            cause = f"a step failed with {type(error).__name__}: {error}"
            self._recover(cause)
            if isinstance(error, Exception):
                raise EngineError(cause) from error
            raise
        return outputs

    def _enqueue(self, request: RequestState, compiling: Future[Grammar] | None) -> None:
        """Hand a request whose grammar is ready to the scheduler, or hold it."""
        unfinished = [sequence for sequence in request.sequences if sequence.status != "finished"]
        try:
            grammar = compiling.result() if compiling else None
        except InvalidRequestError as error:
            return self._finish(request, "error", SampleError("grammar_refused", str(error)))
        if unfinished and self.hold_reason:
            self._held[request.request_id] = request, compiling
            return None
        request.warnings += grammar.warnings if grammar else ()
        request.weight_version = self.weight_version
        if unfinished and self._started.speculator:
            self._started.speculator.drafter.add(unfinished)
        for sequence in unfinished:
            if grammar:
                new_guide = partial(Guide, grammar, self._inputs.grammars.vocabulary)
                sequence.sampling.follow(new_guide, starts_text=sequence.starts_text)
            self._scheduler.add(sequence)
        return None

    def _finish(
        self, request: RequestState, reason: FinishReason, error: SampleError | None = None
    ) -> None:
        for sequence in request.sequences:
            self._scheduler.finish(sequence, reason, error)

    def _recover(self, cause: str) -> None:
        """A step may have stopped anywhere, so nothing that it could have touched is trusted."""
        self._executor.abandon()
        self._executor, self._held = self._new_executor(), {}
        sequences = [
            one for request in self._outputs.requests.values() for one in request.sequences
        ]
        self._scheduler.fail_all(sequences, SampleError("step_failed", cause))

    # Control. A request that has started ends first, so one version makes all of a result.

    def pause(self, mode: PauseMode = "wait", *, step: Step | None = None) -> None:
        """Hold new requests until `resume`. Those that have started first end, or are aborted.

        Ending them takes steps, whose outputs the next `Engine.step` returns. To hand them on as
        they come instead, pass your loop's own `step`. `update_weights` and `sleep` take one too.
        """
        checks.one_of("mode", mode, ("wait", "abort"))
        self._check_open()
        step = step or (lambda: self._kept_outputs.extend(self._step()))
        self._paused = True
        for request in self._outputs.requests.values() if mode == "abort" else ():
            if request.weight_version:
                self._finish(request, "abort")
        step()  # At least one, so that every request that has ended is also reported.
        while self._scheduler.running or self._scheduler.waiting or self._scheduler.validating:
            step()

    def resume(self) -> None:
        """Undo `pause`."""
        self._paused = False

    def fetch_weights(self, weights: Weights) -> Weights:
        """Download an update that is a hub name, and return what `update_weights` should get.

        It is thread-safe, so steps can go on meanwhile. The model's own name keeps its `revision`.
        """
        return downloaded(weights, self._model, self.options.revision)

    def update_weights(
        self, weights: Weights, *, version: str | int | None = None, step: Step | None = None
    ) -> str:
        """Replace every weight, once the requests under way have ended. Return the new version.

        Raises `ModelError` for a bad update, and the old weights then go on serving.
        """
        self._check_open()
        self._sleep_state.require_support("update_weights")
        version = checked_version(version)
        weights = self.fetch_weights(weights)
        last = self._sleep_state.base
        with open_update(weights, self.options, last, self.vocab_size) as (update, base):
            with interrupts_deferred():
                self.runner.check_weights(update)
            self._drain(step)
            with interrupts_deferred():
                self._sleep_state.update_weights(update, version, base)
        return self.weight_version

    def reset_prefix_cache(self, *, step: Step | None = None) -> bool:
        """Forget every cached prefix, once the requests under way have ended. Returns True."""
        self._check_open()
        self._drain(step)
        return True

    def sleep(
        self, level: int = 1, *, tags: Collection[str] | None = None, step: Step | None = None
    ) -> None:
        """Free the cache. Level 1 also moves the weights to the host, and 2 discards them.

        `tags` are those that `wake_up` must then name: by default "weights" and "kv_cache".
        """
        self._check_open()
        self._sleep_state.require_support("sleep")
        level, tags = checks.integer("level", level, 0, 2), checked_tags(tags)
        self._drain(step)
        self._sleep_state.sleep(level, tags)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Undo `sleep`: for "weights", for "kv_cache", or by default for both."""
        self._check_open()
        self._sleep_state.require_support("wake_up")
        self._sleep_state.wake_up(tags)

    @property
    def idle_seconds(self) -> float | None:
        """After how long without requests `release_idle_memory` is worth calling, if ever."""
        return self._sleep_state.idle_seconds

    def release_idle_memory(self) -> None:
        """Give the pages of a cache in host memory back to the system, if no request is left.

        It swaps the cache for a new one, whose pages cost nothing until they are used.
        """
        if self.idle_seconds is not None and not (self._closed or self._outputs.requests):
            self._drain(step=lambda: None)
            with self._sleep_state.cache_released():
                pass

    def _drain(self, step: Step | None) -> None:
        """Let the started requests end, and forget what the cache holds."""
        was_paused = self._paused
        try:
            self.pause(step=step)
        finally:
            self._paused = was_paused
        self._executor.abandon()
        self._executor = self._new_executor()
        self._scheduler.reset()
