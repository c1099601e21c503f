"""`LLM`: the engine behind blocking calls."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import threading
import time
from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from typing_extensions import Self

from fd_backends.contract import ConfigError, EngineError, InvalidRequestError
from fd_backends.engine.engine import Engine
from fd_backends.engine.inputs.processor import Prompt
from fd_backends.engine.inputs.request import Request
from fd_backends.engine.lifecycle.residency import PauseMode
from fd_backends.engine.lifecycle.updates import Weights
from fd_backends.engine.options import EngineOptions
from fd_backends.engine.outputs.results import RequestOutput
from fd_backends.plugins import Plugins
from fd_backends.sampling import SamplingParams
from fd_backends.support import checks
from fd_backends.support.progress import progress_bar

_POLL_SECONDS = 0.005
Params = SamplingParams | Sequence[SamplingParams] | None
Conversation = Sequence[Mapping[str, Any]]


class LLM:
    """A model, from the hub or a folder, on a backend. `options` are `EngineOptions`' fields.

    Threads may share one, and their requests then share steps. A call checks all its requests
    before it queues any, and raises `InvalidRequestError` for the first bad one.
    """

    def __init__(
        self, model: str | Path, *, plugins: Plugins | None = None, **options: Any
    ) -> None:
        known = [field.name for field in dataclasses.fields(EngineOptions)]
        if unknown := options.keys() - known:
            raise ConfigError(
                f"there is no option {', '.join(sorted(unknown))}; there are: {', '.join(known)}"
            )
        with progress_bar("Loading weights") as update:
            self.engine = Engine(
                model, EngineOptions(**options), plugins=plugins, on_progress=update
            )
        self._lock = threading.Lock()
        self._mailboxes: dict[str, deque[RequestOutput]] = {}
        self._errands: deque[Request | str] = deque()
        self._holders: set[threading.Thread] = set()
        """The threads whose calls keep new requests waiting."""
        self._turnstile = threading.Lock()

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Return one output per prompt, in order. `use_tqdm` shows progress on a terminal."""
        return self._gather(
            self._prepare(_each_prompt(prompts), sampling_params, stream=False), use_tqdm
        )

    def stream(
        self, prompts: Prompt | Iterable[Prompt], sampling_params: Params = None
    ) -> Generator[RequestOutput, None, None]:
        """Yield each request's news as it comes. Closing the stream aborts what is unfinished.

        `request_id`s are numbers that rise in the order of the prompts.
        """
        return self._run(self._prepare(_each_prompt(prompts), sampling_params, stream=True))

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """`generate`, for one conversation or a list of them, through the model's chat template."""
        requests = self._prepare_chat(
            messages,
            sampling_params,
            add_generation_prompt,
            continue_final_message,
            chat_template_kwargs,
            stream=False,
        )
        return self._gather(requests, use_tqdm)

    def stream_chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """`stream`, for conversations."""
        return self._run(
            self._prepare_chat(
                messages,
                sampling_params,
                add_generation_prompt,
                continue_final_message,
                chat_template_kwargs,
                stream=True,
            )
        )

    @property
    def weight_version(self) -> str:
        """What `update_weights` last returned; at first, "0"."""
        return self.engine._control.weight_version

    def pause(self, mode: PauseMode = "wait") -> None:
        """Hold new requests until `resume`. Those under way first end, or are aborted."""
        with self._controlling():
            self.engine._control.pause(self._step, mode)

    def resume(self) -> None:
        with self._controlling():
            self.engine._control.resume()

    def update_weights(self, weights: Weights, *, version: str | None = None) -> str:
        """Replace every weight, once the requests under way have ended. Return the new version.

        Raises `ModelError` for a bad update, and the old weights then go on serving.
        """
        with self._controlling():
            return self.engine._control.update_weights(self._step, weights, version)

    def sleep(self, level: int = 1) -> None:
        """Free the cache. Level 1 also moves the weights to the host, and 2 discards them."""
        with self._controlling():
            self.engine._control.sleep(self._step, level)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Undo `sleep`: for "weights", for "kv_cache", or by default for both."""
        with self._controlling():
            self.engine._control.wake_up(tags)

    @contextlib.contextmanager
    def _controlling(self) -> Iterator[None]:
        with self._turnstile, self._lock:  # Or a thread that steps could retake the lock for ever.
            before = self.engine._control.hold_reason
            try:
                yield
            finally:
                if not (reason := self.engine._control.hold_reason):
                    self._holders.clear()
                elif reason != before:
                    self._holders.add(threading.current_thread())

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer, or None if the model has none."""
        return self.engine.tokenizer.loaded

    def close(self) -> None:
        with self._lock:
            self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare_chat(
        self,
        messages: Any,
        params: Params,
        opens_reply: bool,
        continues: bool,
        kwargs: Mapping[str, Any] | None,
        *,
        stream: bool,
    ) -> list[Request]:
        several = (
            isinstance(messages, list | tuple)
            and messages
            and isinstance(messages[0], list | tuple)
        )
        tokenizer, kwargs = self.engine.tokenizer, kwargs or {}
        if not isinstance(kwargs, Mapping):
            raise checks.refuse("chat_template_kwargs", "a dict", kwargs)
        prompts = [
            tokenizer.render_chat(
                turns,
                add_generation_prompt=opens_reply and not continues,
                continue_final_message=continues,
                options=kwargs,
            )
            for turns in (messages if several else [messages])
        ]
        thinking_off = kwargs.get("enable_thinking") is False
        return self._prepare(
            prompts, params, stream=stream, add_special_tokens=False, thinking_off=thinking_off
        )

    def _prepare(
        self,
        prompts: Sequence[Prompt],
        params: Params,
        *,
        stream: bool,
        add_special_tokens: bool = True,
        thinking_off: bool = False,
    ) -> list[Request]:
        each = (
            [params or SamplingParams()] * len(prompts)
            if params is None or isinstance(params, SamplingParams)
            else params
        )
        if not isinstance(each, list | tuple) or len(each) != len(prompts):
            raise checks.refuse(
                "sampling_params",
                f"a SamplingParams, or a list of one for each of the {len(prompts)} prompts",
                params,
            )
        requests: list[Request] = []
        number = 0
        try:
            for number, one in enumerate(each):
                if thinking_off and isinstance(one, SamplingParams) and one.enable_thinking is None:
                    one = dataclasses.replace(one, enable_thinking=False)
                requests.append(
                    self.engine.prepare(
                        prompts[number], one, add_special_tokens=add_special_tokens, stream=stream
                    )
                )
            for number in range(len(requests)):
                requests[number].wait()
        except InvalidRequestError as error:
            place = f" (in request {number}, counted from 0)" if len(prompts) > 1 else ""
            raise InvalidRequestError(error.field, error.problem + place) from error.__cause__
        return requests

    def _gather(self, requests: list[Request], show_progress: bool) -> list[RequestOutput]:
        results: dict[str, RequestOutput] = {}
        with (
            progress_bar("Requests", shown=show_progress) as update,
            contextlib.closing(self._run(requests)) as stream,
        ):
            update(0, len(requests))
            for result in stream:
                results[result.request_id] = result
                update(len(results), len(requests))
        return [results[request.request_id] for request in requests]

    def _run(self, requests: list[Request]) -> Generator[RequestOutput, None, None]:
        """Whichever thread holds the lock steps for all, so nobody waits for it to add or abort."""
        mailbox: deque[RequestOutput] = deque()
        unfinished = {request.request_id for request in requests}
        try:
            self._mailboxes.update(dict.fromkeys(unfinished, mailbox))
            self._errands.extend(requests)
            while unfinished:
                if not mailbox:
                    self._try_to_step()
                while mailbox:
                    if (news := mailbox.popleft()).finished:
                        unfinished.remove(news.request_id)
                    yield news
        finally:
            for request in requests:
                self._mailboxes.pop(request.request_id, None)
            self._errands.extend(unfinished)
            if self._lock.acquire(blocking=False):
                try:
                    self._run_errands()
                finally:
                    self._lock.release()

    def _try_to_step(self) -> None:
        if self._turnstile.locked():
            time.sleep(_POLL_SECONDS)
        elif self._lock.acquire(timeout=_POLL_SECONDS):
            try:
                if threading.current_thread() in self._holders:  # It would wait for itself.
                    raise EngineError(self.engine._control.hold_reason)
                self._step()
            finally:
                self._lock.release()

    def _run_errands(self) -> None:
        while self._errands:
            errand = self._errands.popleft()
            if isinstance(errand, str):
                self.engine.abort(errand)
            elif errand.request_id in self._mailboxes:
                self.engine.add(errand)

    def _step(self) -> None:
        self._run_errands()
        for news in self.engine.step():
            if (mailbox := self._mailboxes.get(news.request_id)) is not None:
                mailbox.append(news)


def _each_prompt(prompts: Any) -> list[Prompt]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    return [items] if items and isinstance(items[0], numbers.Number) else items
