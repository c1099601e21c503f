"""`AsyncLLM`: the engine behind coroutines."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import (
    AsyncGenerator,
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from typing_extensions import Self, Unpack

from fd_backends.engine.engine import Engine
from fd_backends.engine.entrypoints.arguments import (
    Params,
    each_prompt,
    each_request_id,
    prepare_prompts,
    start_engine,
)
from fd_backends.engine.entrypoints.chats import Conversation, own_options, prepare_chats
from fd_backends.engine.inputs.chat_options import ChatOptions
from fd_backends.engine.inputs.prompts import Prompt
from fd_backends.engine.lifecycle.controls import Control, PauseMode
from fd_backends.engine.lifecycle.staging import AsyncStagedUpdate
from fd_backends.engine.lifecycle.updates import Weights, on_the_host
from fd_backends.engine.loop import EngineLoop
from fd_backends.engine.outputs.logprobs import build_prompt_logprobs
from fd_backends.engine.outputs.queues import AsyncOutputQueue
from fd_backends.engine.outputs.results import RequestOutput
from fd_backends.engine.request import Request
from fd_backends.errors import EngineError, InvalidRequestError
from fd_backends.plugins import Plugins
from fd_backends.sampling import SamplingParams
from fd_backends.support import checks

_T = TypeVar("_T")
_Prepare = Callable[..., list[Request]]


@dataclass(slots=True)
class _Call:
    """What `abort` needs of a call. It has no queue until its requests have been prepared."""

    outputs: AsyncOutputQueue | None = None
    is_aborted: bool = False


class AsyncLLM:
    """`LLM` for asyncio. It has the same methods and results, and its calls share steps.

    Making one blocks while the model loads; nothing else blocks the event loop. Cancelling a call,
    or closing a stream, aborts its requests. While the engine is paused or asleep, calls wait.

    A call's `request_id` names it for `abort`. Its outputs carry that id, followed by "-0", "-1"
    and so on if it has several prompts.
    """

    engine: Engine

    def __init__(
        self, model: str | Path, *, plugins: Plugins | None = None, **options: Any
    ) -> None:
        self._start(start_engine(model, plugins, options))

    def _start(self, engine: Engine, **listeners: Any) -> None:
        self.engine = engine
        self._named_calls: dict[str, _Call] = {}
        idle_seconds = engine.controls.sleep_state.idle_seconds
        self._loop = EngineLoop(engine, idle_seconds=idle_seconds, **listeners)
        self._stop_loop = weakref.finalize(self, self._loop.stop)

    async def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        request_id: str | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Return one output per prompt, in order. `tokenization_kwargs` are as on `LLM`."""
        prepare = partial(prepare_prompts, self.engine, each_prompt(prompts), sampling_params)
        return await self._gather(
            partial(prepare, tokenization_kwargs=tokenization_kwargs), request_id
        )

    def stream(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        request_id: str | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield each request's deltas as they come. A slow reader gets fewer and longer ones."""
        prepare = partial(prepare_prompts, self.engine, each_prompt(prompts), sampling_params)
        return self._run(prepare, request_id, stream=True)

    async def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        request_id: str | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Answer one conversation, or a list of them, through the model's chat template.

        With `tools`, each finished output has its calls in `tool_calls`.
        """
        own = own_options("chat", options)
        prepare = partial(prepare_chats, self.engine, messages, sampling_params, own)
        return await self._gather(
            partial(prepare, tokenization_kwargs=tokenization_kwargs), request_id
        )

    def stream_chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        request_id: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[RequestOutput, None]:
        """Answer conversations as `chat` does, and yield their deltas as `stream` does."""
        own = own_options("stream_chat", options)
        prepare = partial(prepare_chats, self.engine, messages, sampling_params, own)
        return self._run(prepare, request_id, stream=True)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End the calls with these ids, which return what they have. Others' ids do nothing."""
        for call in filter(None, map(self._named_calls.get, each_request_id(request_id))):
            call.is_aborted = True
            if call.outputs:
                self._loop.abort(call.outputs)

    @property
    def weight_version(self) -> str:
        """The name of the present weights: what `update_weights` last returned, or at first "0"."""
        return self.engine.weight_version

    async def pause(self, mode: PauseMode = "wait") -> None:
        """Hold new requests until `resume`. Those under way first end, or are aborted."""
        await self._loop.call_async(self.engine.controls.pause(mode))

    async def resume(self) -> None:
        """Undo `pause`."""
        await self._loop.call_async(self.engine.controls.resume())

    async def update_weights(self, weights: Weights, *, version: str | int | None = None) -> str:
        """Replace every weight, once the requests under way have ended. Return the new version.

        Raises `ModelError` for a bad update, and the old weights then go on serving.
        """
        arrays = await asyncio.to_thread(lambda: on_the_host(self.engine.fetch_weights(weights)))
        return await self._loop.call_async(
            self.engine.controls.update_weights(arrays, version),
            wait_if_cancelled=isinstance(arrays, dict),
        )

    def begin_weight_update(
        self, *, version: str | int | None = None, lora_config: Any = None
    ) -> AsyncStagedUpdate:
        """Start an update that takes its tensors in pieces, and changes nothing until its commit.

        With `lora_config`, the pieces are those of a LoRA adapter.
        """
        return AsyncStagedUpdate(self.update_weights, version, lora_config)

    async def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix, once the requests under way have ended. Returns True."""
        return await self._loop.call_async(self.engine.controls.reset_prefix_cache())

    async def sleep(self, level: int = 1) -> None:
        """Free the cache. Level 1 also moves the weights to the host, and 2 discards them."""
        await self._loop.call_async(self.engine.controls.sleep(level))

    async def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Undo `sleep`: for "weights", for "kv_cache", or by default for both."""
        await self._loop.call_async(self.engine.controls.wake_up(tags))

    def get_default_sampling_params(self) -> SamplingParams:
        """New `SamplingParams`, filled in with what the model's `generation_config.json` sets."""
        return self.engine.default_sampling_params()

    def get_tokenizer(self) -> Any:
        """A copy of the transformers tokenizer, or None. Using it never changes the engine."""
        return self.engine.tokenizer.callers_copy

    async def close(self) -> None:
        """Release the model. Calls that are still waiting raise `EngineError`. Safe to repeat."""
        await asyncio.to_thread(self._loop.stop, close_engine=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    # For the server, which brings its own engine and prepares its own requests

    @classmethod
    def from_engine(
        cls,
        engine: Engine,
        *,
        on_step: Callable[[list[RequestOutput]], object],
        on_failure: Callable[[BaseException], object],
    ) -> Self:
        """Step an engine that exists, until `detach`. The callbacks run in the engine's thread."""
        llm = cls.__new__(cls)
        llm._start(engine, on_step=on_step, on_failure=on_failure)
        return llm

    async def detach(self) -> None:
        """Stop stepping the engine as `close` does, but leave it open."""
        await asyncio.to_thread(self._stop_loop)

    @contextlib.contextmanager
    def submit(self, outputs: AsyncOutputQueue) -> Iterator[None]:
        """Run a queue's requests during a block, and abort those that it leaves unfinished."""
        self._loop.add(outputs)
        try:
            yield
        finally:
            if not outputs.exhausted:
                outputs.fail(EngineError("the call was aborted"))  # It takes no more outputs.
                self._loop.abort(outputs)

    async def run_control(self, control: Control[_T]) -> _T:
        """Run a command that was made from `Engine.controls`, and return its result."""
        return await self._loop.call_async(control)

    async def _gather(self, prepare: _Prepare, name: str | None) -> list[RequestOutput]:
        async with contextlib.aclosing(self._run(prepare, name, stream=False)) as results:
            return [result async for result in results]

    async def _run(
        self, prepare: _Prepare, name: str | None, *, stream: bool
    ) -> AsyncGenerator[RequestOutput, None]:
        with self._named(name) as call:
            requests = await asyncio.to_thread(prepare, stream=stream)
            outputs = call.outputs = AsyncOutputQueue(requests, stream=stream)
            with self.submit(outputs):
                if call.is_aborted:
                    self._loop.abort(outputs)
                while not outputs.exhausted:
                    for number, output in sorted((await outputs.take()).items()):
                        if output.prompt_logprobs:
                            await asyncio.to_thread(build_prompt_logprobs, output)
                        if name:
                            output.request_id = name if len(requests) == 1 else f"{name}-{number}"
                        yield output

    @contextlib.contextmanager
    def _named(self, name: str | None) -> Iterator[_Call]:
        """Let `abort` find a call during a block. The engine keeps its own ids, so none clash."""
        if name is None:
            yield _Call()
            return
        if checks.text("request_id", name) in self._named_calls:
            raise InvalidRequestError("request_id", f"{name!r} names a call that is still running")
        try:
            yield self._named_calls.setdefault(name, _Call())
        finally:
            del self._named_calls[name]
