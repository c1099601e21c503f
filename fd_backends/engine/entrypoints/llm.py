"""`LLM`: the engine behind blocking calls."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from typing_extensions import Self, Unpack

from fd_backends.engine.entrypoints.arguments import (
    Params,
    each_prompt,
    each_request_id,
    prepare_prompts,
    start_engine,
)
from fd_backends.engine.entrypoints.chats import Conversation, own_options, prepare_chats
from fd_backends.engine.entrypoints.foreign_options import check_foreign_arguments
from fd_backends.engine.inputs.chat_options import ChatOptions
from fd_backends.engine.inputs.prompts import Prompt
from fd_backends.engine.lifecycle.controls import PauseMode
from fd_backends.engine.lifecycle.staging import StagedUpdate
from fd_backends.engine.lifecycle.updates import Weights, on_the_host
from fd_backends.engine.loop import EngineLoop
from fd_backends.engine.outputs.logprobs import build_prompt_logprobs
from fd_backends.engine.outputs.queues import BlockingOutputQueue
from fd_backends.engine.outputs.results import RequestOutput
from fd_backends.engine.request import Request
from fd_backends.plugins import Plugins
from fd_backends.sampling import SamplingParams
from fd_backends.support.interrupts import run_uninterrupted
from fd_backends.support.progress import progress_bar


class LLM:
    """A model, from the hub or a folder, on a backend. `options` are `EngineOptions`' fields.

    vLLM's other keywords are accepted with a warning, or refused if they would change results.

    Threads may share one, and their requests then share steps. A call checks all its requests
    before it queues any, and raises `InvalidRequestError` for the first bad one. Ctrl-C aborts the
    requests of the call that it interrupts, and no others.
    """

    def __init__(
        self, model: str | Path, *, plugins: Plugins | None = None, **options: Any
    ) -> None:
        self.engine = start_engine(model, plugins, options)
        self._loop = EngineLoop(self.engine)
        weakref.finalize(self, self._loop.stop)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **foreign: Any,
    ) -> list[RequestOutput]:
        """Return one output per prompt, in order. `use_tqdm` shows progress on a terminal.

        `tokenization_kwargs` may hold `add_special_tokens` and `truncate_prompt_tokens`.
        `foreign` takes vLLM's other arguments when they ask for nothing, as `lora_request=None`.
        """
        check_foreign_arguments("generate", foreign)
        requests = self._prepare(
            prompts, sampling_params, stream=False, tokenization_kwargs=tokenization_kwargs
        )
        return self._gather(requests, use_tqdm)

    def stream(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: Params = None
    ) -> Generator[RequestOutput, None, None]:
        """Yield each request's deltas as they come. Closing the stream aborts what is unfinished.

        `request_id`s are numbers that rise in the order of the prompts.
        """
        return self._run(self._prepare(prompts, sampling_params, stream=True), stream=True)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Answer one conversation, or a list of them, through the model's chat template.

        With `tools`, each finished output has its calls in `tool_calls`.
        """
        own = own_options("chat", options)
        prepare = partial(prepare_chats, self.engine, messages, sampling_params, own)
        whole = partial(prepare, stream=False, tokenization_kwargs=tokenization_kwargs)
        return self._gather(run_uninterrupted(whole), use_tqdm)

    def stream_chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[RequestOutput, None, None]:
        """Answer conversations as `chat` does, and yield their deltas as `stream` does."""
        own = own_options("stream_chat", options)
        prepare = partial(prepare_chats, self.engine, messages, sampling_params, own)
        return self._run(run_uninterrupted(partial(prepare, stream=True)), stream=True)

    def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests by the ids in their streamed outputs. One that has ended is left alone."""
        self._loop.abort_by_id(each_request_id(request_id))

    @property
    def weight_version(self) -> str:
        """The name of the present weights: what `update_weights` last returned, or at first "0"."""
        return self.engine.weight_version

    def pause(self, mode: PauseMode = "wait") -> None:
        """Hold new requests until `resume`. Those under way first end, or are aborted."""
        self._loop.call(self.engine.controls.pause(mode))

    def resume(self) -> None:
        """Undo `pause`."""
        self._loop.call(self.engine.controls.resume())

    def update_weights(self, weights: Weights, *, version: str | int | None = None) -> str:
        """Replace every weight, once the requests under way have ended. Return the new version.

        Raises `ModelError` for a bad update, and the old weights then go on serving.
        """
        # This runs in the caller's thread, whose streams and modes the trainer has set.
        arrays = on_the_host(self.engine.fetch_weights(weights))
        return self._loop.call(self.engine.controls.update_weights(arrays, version))

    def begin_weight_update(
        self, *, version: str | int | None = None, lora_config: Any = None
    ) -> StagedUpdate:
        """Start an update that takes its tensors in pieces, and changes nothing until its commit.

        With `lora_config`, the pieces are those of a LoRA adapter.
        """
        return StagedUpdate(self.update_weights, version, lora_config)

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix, once the requests under way have ended. Returns True."""
        return self._loop.call(self.engine.controls.reset_prefix_cache())

    def sleep(self, level: int = 1) -> None:
        """Free the cache. Level 1 also moves the weights to the host, and 2 discards them."""
        self._loop.call(self.engine.controls.sleep(level))

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Undo `sleep`: for "weights", for "kv_cache", or by default for both."""
        self._loop.call(self.engine.controls.wake_up(tags))

    def get_default_sampling_params(self) -> SamplingParams:
        """New `SamplingParams`, filled in with what the model's `generation_config.json` sets."""
        return self.engine.default_sampling_params()

    def get_tokenizer(self) -> Any:
        """A copy of the transformers tokenizer, or None. Using it never changes the engine."""
        return self.engine.tokenizer.callers_copy

    def close(self) -> None:
        """Release the model. Calls that are still waiting raise `EngineError`. Safe to repeat."""
        run_uninterrupted(partial(self._loop.stop, close_engine=True))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self, prompts: Any, params: Params, **how: Any) -> list[Request]:
        prepare = partial(prepare_prompts, self.engine, each_prompt(prompts), params, **how)
        return run_uninterrupted(prepare)

    def _gather(self, requests: list[Request], show_progress: bool) -> list[RequestOutput]:
        results: dict[str, RequestOutput] = {}
        with (
            progress_bar("Requests", shown=show_progress) as update,
            contextlib.closing(self._run(requests, stream=False)) as finished,
        ):
            update(0, len(requests))
            for result in finished:
                results[result.request_id] = result
                update(len(results), len(requests))
        return [results[request.request_id] for request in requests]

    def _run(
        self, requests: list[Request], *, stream: bool
    ) -> Generator[RequestOutput, None, None]:
        outputs, unfinished = BlockingOutputQueue(requests, stream=stream), len(requests)
        try:
            self._loop.add(outputs)
            while unfinished:
                for output in outputs.take():
                    unfinished -= output.finished
                    yield build_prompt_logprobs(output)
                if stream and unfinished and outputs.is_empty():
                    self._loop.ask(outputs)
        finally:
            if unfinished:
                self._loop.abort(outputs)
