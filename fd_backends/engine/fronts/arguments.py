"""From the arguments of `LLM` and `AsyncLLM` to an engine, and to the requests of one call."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fd_backends.contract import ConfigError, InvalidRequestError
from fd_backends.engine.engine import Engine
from fd_backends.engine.inputs.processor import Prompt
from fd_backends.engine.inputs.request import Request
from fd_backends.engine.options import EngineOptions
from fd_backends.plugins import Plugins
from fd_backends.sampling import SamplingParams
from fd_backends.support import checks
from fd_backends.support.progress import progress_bar

Params = SamplingParams | Sequence[SamplingParams] | None
Conversation = Sequence[Mapping[str, Any]]


class ChatOptions(NamedTuple):
    """How a call's conversations go through the chat template."""

    add_generation_prompt: bool
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any] | None


def start_engine(model: str | Path, plugins: Plugins | None, options: dict[str, Any]) -> Engine:
    """Load a model with options that were given as keywords, showing progress on a terminal."""
    known = [field.name for field in dataclasses.fields(EngineOptions)]
    if unknown := options.keys() - known:
        raise ConfigError(
            f"there is no option {', '.join(sorted(unknown))}; there are: {', '.join(known)}"
        )
    with progress_bar("Loading weights") as update:
        return Engine(model, EngineOptions(**options), plugins=plugins, on_progress=update)


def each_prompt(prompts: Any) -> list[Prompt]:
    """A list of prompts, from one prompt or from any iterable of them."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    return [items] if items and isinstance(items[0], numbers.Number) else items


def prepare_chats(
    engine: Engine, messages: Any, params: Params, options: ChatOptions, *, stream: bool
) -> list[Request]:
    """Render one conversation, or a list of them, and prepare a request for each."""
    several = (
        isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
    )
    if not isinstance(kwargs := options.chat_template_kwargs or {}, Mapping):
        raise checks.refuse("chat_template_kwargs", "a dict", kwargs)
    continues = options.continue_final_message
    prompts = [
        engine.tokenizer.render_chat(
            turns,
            add_generation_prompt=options.add_generation_prompt and not continues,
            continue_final_message=continues,
            options=kwargs,
        )
        for turns in (messages if several else [messages])
    ]
    thinking_off = kwargs.get("enable_thinking") is False
    return prepare_prompts(
        engine, prompts, params, stream=stream, add_special_tokens=False, thinking_off=thinking_off
    )


def prepare_prompts(
    engine: Engine,
    prompts: Sequence[Prompt],
    params: Params,
    *,
    stream: bool,
    add_special_tokens: bool = True,
    thinking_off: bool = False,
) -> list[Request]:
    """Check all of a call's requests, and wait for their grammars, before any is queued."""
    shared = params is None or isinstance(params, SamplingParams)
    each: Any = [params or SamplingParams()] * len(prompts) if shared else params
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
                engine.prepare(
                    prompts[number], one, add_special_tokens=add_special_tokens, stream=stream
                )
            )
        for number in range(len(requests)):
            requests[number].wait()
    except InvalidRequestError as error:
        place = f" (in request {number}, counted from 0)" if len(prompts) > 1 else ""
        raise type(error)(error.field, error.problem + place) from error.__cause__
    return requests
