"""`Engine`: requests go in, and each step gives their new outputs."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from fd_backends.contract import EngineError, ExpertLayers, ModelRunner
from fd_backends.distributed.sharded import ShardedRunner
from fd_backends.engine.execution.executor import Executor
from fd_backends.engine.inputs.prompts import Prompt
from fd_backends.engine.lifecycle.controls import Control, Controls, PauseMode
from fd_backends.engine.lifecycle.startup import start
from fd_backends.engine.lifecycle.updates import Weights, downloaded
from fd_backends.engine.options import EngineOptions
from fd_backends.engine.outputs.reply_parser import ReplyFormat
from fd_backends.engine.outputs.results import RequestOutput, SampleError
from fd_backends.engine.registry import RequestRegistry
from fd_backends.engine.request import Request
from fd_backends.engine.scheduling.scheduler import Scheduler
from fd_backends.plugins import Plugins
from fd_backends.sampling import SamplingParams

_IDLE_SECONDS: Final = 0.002  # The pause of a step in which every request is held or waiting.
_OwnStep = Callable[[], object] | None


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
    num_step_rows: int = 0
    """The rows of all steps since the engine started, with any that fill up a backend's bucket."""
    num_padding_rows: int = 0
    """How many of those only filled up a bucket."""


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
            self.options, started.cache, started.backend.capabilities.buckets
        )
        self._executor = Executor(
            self.runner, self._scheduler, self.options, self.tokenizer.table, started.speculator
        )
        self._requests = RequestRegistry(self._scheduler, started)
        self.controls = Controls(started, self._requests, self._scheduler, self._executor)
        """Pausing, sleeping and updating, as commands that the engine loop runs between steps."""
        self._kept_outputs: list[RequestOutput] = []
        """What the steps of a pause produced, for the next `step` to return."""
        self._closed = False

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
        thinking = self._inputs.settings.thinking
        start, end = thinking.start, thinking.end
        marks = [] if end is None else [end] if start is None else [start, end]
        return [mark.text.decode(errors="replace") for mark in marks]

    @property
    def weight_version(self) -> str:
        """The name of the present weights: what `update_weights` last returned, or at first "0"."""
        return self.controls.sleep_state.weight_version

    @property
    def hold_reason(self) -> str | None:
        """Why new requests are held, and what to call to release them. None if they are not."""
        return self.controls.hold_reason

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
        pool, groups = scheduler.cache.pool, len(scheduler.cache.size.windows)
        return EngineStats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting) + self._requests.num_held,
            num_blocks=pool.num_blocks // groups,
            num_free_blocks=pool.num_free // groups,
            num_preemptions=scheduler.num_preemptions,
            num_drafted_tokens=scheduler.num_drafted_tokens,
            num_accepted_tokens=scheduler.num_accepted_tokens,
            num_step_rows=scheduler.buckets.num_rows,
            num_padding_rows=scheduler.buckets.num_padding_rows,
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
        self.check_open()
        self._requests.add(request)
        self._start_ready()

    def abort(self, request_id: str) -> None:
        """End a request in any state, unless it has ended. The next step reports it."""
        self._requests.abort(request_id)

    def has_unfinished_requests(self) -> bool:
        """Whether some request's last output has yet to be returned by `step`."""
        return bool(self._requests or self._kept_outputs)

    def step(self) -> list[RequestOutput]:
        """Run one step, and return what is new in each request.

        If the device fails or the step is interrupted, every request ends with an error, which the
        next step reports. The engine then starts again with an empty cache.
        """
        self._step_and_keep()
        outputs, self._kept_outputs = self._kept_outputs, []
        return outputs

    def step_requests(self) -> dict[Request, RequestOutput]:
        """Run one step as `step` does, and say whose each output is. The engine loop calls this."""
        self.check_open()
        try:
            self._requests.take_compiled()
            self._start_ready()
            if not self._executor.step() and self._requests and not self._scheduler.updated:
                time.sleep(_IDLE_SECONDS)
            self._scheduler.conclude_validated()
            return self._requests.take_outputs()
        except BaseException as error:  # It may have stopped anywhere, so nothing is trusted.
            cause = f"a step failed with {type(error).__name__}: {error}"
            self._executor.reset()
            self._requests.fail_all(SampleError("step_failed", cause))
            if isinstance(error, Exception):
                raise EngineError(cause) from error
            raise

    def close(self) -> None:
        """Release the model. Safe to repeat."""
        if not self._closed:
            self._closed = True
            self._executor.abandon()
            self._inputs.close()
            self.runner.close()
            if self._started.draft_runner:
                self._started.draft_runner.close()

    def check_open(self) -> None:
        """Raise `EngineError` if the engine is closed."""
        if self._closed:
            raise EngineError("the engine is closed")

    def _start_ready(self) -> None:
        if not self.hold_reason:
            self._requests.start_ready(self.weight_version)

    def _step_and_keep(self) -> None:
        self._kept_outputs += self.step_requests().values()

    # Control, for a caller's own loop

    def pause(self, mode: PauseMode = "wait", *, step: _OwnStep = None) -> None:
        """Hold new requests until `resume`. Those that have started first end, or are aborted.

        Ending them takes steps, whose outputs the next `Engine.step` returns. To hand them on as
        they come instead, pass your loop's own `step`. `update_weights` and `sleep` take one too.
        """
        self._run(self.controls.pause(mode), step)

    def resume(self) -> None:
        """Undo `pause`."""
        self._run(self.controls.resume())

    def fetch_weights(self, weights: Weights) -> Weights:
        """Download an update that is a hub name, and return what `update_weights` should get.

        It is thread-safe, so steps can go on meanwhile. The model's own name keeps its `revision`.
        """
        self.controls.sleep_state.require_support("update_weights")
        return downloaded(weights, self._model, self.options.revision)

    def update_weights(
        self, weights: Weights, *, version: str | int | None = None, step: _OwnStep = None
    ) -> str:
        """Replace every weight, once the requests under way have ended. Return the new version.

        Raises `ModelError` for a bad update, and the old weights then go on serving.
        """
        self._run(self.controls.update_weights(self.fetch_weights(weights), version), step)
        return self.weight_version

    def reset_prefix_cache(self, *, step: _OwnStep = None) -> bool:
        """Forget every cached prefix, once the requests under way have ended. Returns True."""
        self._run(self.controls.reset_prefix_cache(), step)
        return True

    def sleep(
        self, level: int = 1, *, tags: Collection[str] | None = None, step: _OwnStep = None
    ) -> None:
        """Free the cache. Level 1 also moves the weights to the host, and 2 discards them.

        `tags` are those that `wake_up` must then name: by default "weights" and "kv_cache".
        """
        self._run(self.controls.sleep(level, tags), step)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Undo `sleep`: for "weights", for "kv_cache", or by default for both."""
        self._run(self.controls.wake_up(tags))

    def _run(self, control: Control[object], step: _OwnStep = None) -> None:
        self.check_open()
        with contextlib.closing(control):
            for _ in control:
                (step or self._step_and_keep)()
