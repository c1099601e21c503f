"""From the arguments of `LLM` and `AsyncLLM` to an engine, and to the requests of one call."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fd_backends.contract import InvalidRequestError
from fd_backends.engine.engine import Engine
from fd_backends.engine.entrypoints.keywords import read_options
from fd_backends.engine.entrypoints.tokenization import Tokenization
from fd_backends.engine.entrypoints.translation import translate
from fd_backends.engine.inputs.prompts import Prompt
from fd_backends.engine.request import Request
from fd_backends.plugins import Plugins
from fd_backends.sampling import SamplingParams
from fd_backends.support import checks
from fd_backends.support.progress import loading_progress

Params = SamplingParams | Sequence[SamplingParams] | None


def start_engine(model: str | Path, plugins: Plugins | None, keywords: dict[str, Any]) -> Engine:
    """Load a model with options that were given as keywords, and show its progress."""
    options = read_options(keywords)
    with loading_progress("Loading weights") as update:
        return Engine(model, options, plugins=plugins, on_progress=update)


def each_prompt(prompts: Any) -> list[Prompt]:
    """A list of prompts, from one prompt or from any iterable of them."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    return [items] if items and isinstance(items[0], numbers.Number) else items


def each_request_id(request_ids: Any) -> list[str]:
    """A list of request ids, from one or from any iterable of them."""
    ids = [request_ids] if isinstance(request_ids, str) else request_ids
    return [checks.text("request_id", one) for one in checks.items("request_id", ids, 1 << 20)]


def prepare_prompts(
    engine: Engine,
    prompts: Sequence[Prompt],
    params: Params,
    *,
    stream: bool,
    tokenization_kwargs: Mapping[str, Any] | None = None,
) -> list[Request]:
    """Prepare a request for each prompt."""
    asked = Tokenization.read(tokenization_kwargs)
    special = asked.add_special_tokens is not False

    def prepare(prompt: Prompt, own: SamplingParams) -> Request:
        own = asked.applied_to(own)
        return translate(engine, prompt, own, add_special_tokens=special, stream=stream).request

    return prepare_each(engine, prepare, prompts, params)


def prepare_each(
    engine: Engine,
    prepare: Callable[[Any, SamplingParams], Request],
    prompts: Sequence[Any],
    params: Params,
) -> list[Request]:
    """Check all of a call's requests, and wait for their grammars, before any is queued."""
    shared = params is None or isinstance(params, SamplingParams)
    each: Any = [params or engine.default_sampling_params()] * len(prompts) if shared else params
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
            if not isinstance(one, SamplingParams):
                raise checks.refuse("sampling_params", "a SamplingParams", one)
            requests.append(prepare(prompts[number], one))
        for number in range(len(requests)):
            requests[number].wait()
    except InvalidRequestError as error:
        place = f" (in request {number}, counted from 0)" if len(prompts) > 1 else ""
        raise type(error)(error.field, error.problem + place) from error.__cause__
    return requests
