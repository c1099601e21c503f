"""From a request's body to a `ParsedRequest`: the engine's requests, and how to answer them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fd_backends.contract import InvalidRequestError
from fd_backends.engine import Engine, Request
from fd_backends.sampling import SamplingParams
from fd_backends.server.constraints import RequestedConstraint, one_constraint, read_constraints
from fd_backends.server.fields import Fields
from fd_backends.server.messages import read_chat
from fd_backends.server.options import MOST_EDITS, MOST_LOGPROBS, ServerOptions
from fd_backends.server.sampling_fields import NEUTRAL, WITHOUT_EFFECT, read_sampling, token_ids
from fd_backends.server.tools import Tools, read_tools
from fd_backends.support import checks


@dataclass(kw_only=True, slots=True)
class ParsedRequest:
    samples: int
    stream: bool
    include_usage: bool
    continuous_usage: bool
    echo: bool
    return_token_ids: bool
    tokens_as_ids: bool
    decodes_tokens: bool
    hides_special: bool
    logprobs: int | None = None
    """How many top tokens to list beside each one; None lists nothing."""
    prompt_logprobs: int | None = None
    tools: Tools | None = None
    requests: list[Request] = field(default_factory=list)
    echoes: list[str] = field(default_factory=list)
    """By prompt, what `echo` puts before a reply."""
    aliases: dict[str, str] = field(default_factory=dict)
    """The request's own names for fields of `SamplingParams`."""

    @contextlib.contextmanager
    def errors_under_aliases(self) -> Iterator[None]:
        try:
            yield
        except InvalidRequestError as error:
            name = self.aliases.get(error.field.partition(".")[0], error.field)
            raise InvalidRequestError(name, error.problem) from None


class RequestParser:
    """Any thread may use it."""

    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self._engine = engine
        self._options = options

    def chat(self, body: Fields) -> ParsedRequest:
        parsed, asked = self._start(body)
        if "max_completion_tokens" in body:
            asked["max_tokens"] = body.take("max_completion_tokens")
            parsed.aliases["max_tokens"] = "max_completion_tokens"
        parsed.aliases |= {"logprobs": "top_logprobs", "prompt": "messages"}
        top = body.take("top_logprobs", 0)
        if body.flag("logprobs"):
            parsed.logprobs = self._top("top_logprobs", top)
        elif top != 0:
            raise InvalidRequestError("top_logprobs", "needs logprobs=true")
        tools, add_special = read_tools(body), body.flag("add_special_tokens")
        parsed.tools = tools if tools and tools.choice != "none" else None
        prompt, echo = self._given_ids(body), ""
        if prompt is None or "messages" in body:
            chat = read_chat(body, tools, self._engine.tokenizer, self._options)
            asked["enable_thinking"] = False if chat.thinking_off else None
            prompt, echo = prompt or chat.text, chat.continued
        constraints = read_constraints(body)
        constraints = tools.constraints(constraints) if tools else constraints
        with parsed.errors_under_aliases():
            ids = self._ids(prompt, add_special)
        ids += self._token_ids("completion_token_ids", body.take("completion_token_ids"))
        parsed.echoes = [echo]
        return self._finish(parsed, body, asked, constraints, [ids])

    def completion(self, body: Fields) -> ParsedRequest:
        parsed, asked = self._start(body)
        asked.setdefault("max_tokens", 16)
        if (top := body.take("logprobs", False)) is not False:
            parsed.logprobs = self._top("logprobs", top)
        if body.take("suffix"):
            raise InvalidRequestError("suffix", "is not supported by this server")
        text = body.take("prompt")
        given = self._given_ids(body) or text
        if given is None:
            raise InvalidRequestError("prompt", "is missing or empty")
        several = isinstance(given, list) and isinstance(given[0], str | list)
        prompts, add_special = given if several else [given], body.flag("add_special_tokens", True)
        self._check_sequences(len(prompts) * parsed.samples)
        ids = [self._ids(prompt, add_special) for prompt in prompts]
        parsed.echoes = [
            prompt if isinstance(prompt, str) else self._engine.tokenizer.decode(tokens)
            for prompt, tokens in zip(prompts, ids, strict=True)
        ]
        if parsed.echo and parsed.logprobs is not None:
            asked["prompt_logprobs"] = parsed.logprobs
        return self._finish(parsed, body, asked, read_constraints(body), ids)

    def _start(self, body: Fields) -> tuple[ParsedRequest, dict[str, Any]]:
        asked = read_sampling(body, self._options, self._engine.tokenizer.table.size)
        stream, has_options = body.flag("stream"), "stream_options" in body
        if has_options and not stream:
            raise InvalidRequestError("stream_options", "needs stream=true")
        streaming = body.object("stream_options")
        parsed = ParsedRequest(
            samples=asked["n"],
            stream=stream,
            include_usage=streaming.flag("include_usage", has_options),
            continuous_usage=streaming.flag("continuous_usage_stats"),
            echo=body.flag("echo"),
            return_token_ids=body.flag("return_token_ids"),
            tokens_as_ids=body.flag("return_tokens_as_token_ids"),
            decodes_tokens=body.flag("include_logprobs_decode_token", True),
            hides_special=asked.get("skip_special_tokens") is not False,
            aliases={"logits_processors": "reasoning_max_tokens"},
        )
        streaming.drop(("include_obfuscation",))
        streaming.finish()
        self._check_sequences(parsed.samples)
        if "prompt_logprobs" in asked:
            parsed.prompt_logprobs = self._top("prompt_logprobs", asked["prompt_logprobs"])
        return parsed, asked

    def _check_sequences(self, count: int) -> None:
        if count > (most := self._options.max_concurrency):
            raise InvalidRequestError(
                "n",
                f"the request asks for {count:,} replies, and the server takes {most:,} at once",
            )

    def _top(self, name: str, value: Any) -> int:
        size, most = self._engine.vocab_size, self._options.max_logprobs
        count = size if checks.integer(name, value, -1, size) == -1 else int(value)
        if 0 <= most < count:
            raise InvalidRequestError(name, f"is {value}, and --max-logprobs is {most}")
        return count

    def _given_ids(self, body: Fields) -> Any:
        given = body.take("prompt_token_ids")
        if given is not None and not (isinstance(given, list) and str not in map(type, given)):
            raise checks.refuse("prompt_token_ids", "a list of token ids", given)
        return given

    def _token_ids(self, name: str, value: Any) -> list[int]:
        return token_ids(name, value, self._engine.vocab_size)

    def _ids(self, prompt: Any, add_special_tokens: bool) -> list[int]:
        if not isinstance(prompt, str):
            if not isinstance(prompt, list):
                raise checks.refuse("prompt", "text or a list of token ids", prompt)
            return self._token_ids(
                "prompt", checks.items("prompt", prompt, self._engine.max_sequence_length)
            )
        return self._engine.tokenizer.encode_prompt(
            "prompt",
            prompt,
            self._engine.max_sequence_length,
            add_special_tokens=add_special_tokens,
        )

    def _finish(
        self,
        parsed: ParsedRequest,
        body: Fields,
        asked: dict[str, Any],
        constraints: list[RequestedConstraint],
        prompts: list[list[int]],
    ) -> ParsedRequest:
        body.drop(WITHOUT_EFFECT)
        body.finish(NEUTRAL)
        if constraints:
            parsed.aliases["guided_decoding"] = constraints[0].field
        if parsed.prompt_logprobs is not None:
            asked["prompt_logprobs"] = max(parsed.prompt_logprobs, asked["prompt_logprobs"])
        with parsed.errors_under_aliases():
            # Without max_tokens, a chat has one prompt and runs to the context's end.
            asked.setdefault(
                "max_tokens", max(1, self._engine.max_sequence_length - len(prompts[0]))
            )
            guided = one_constraint(constraints, self._options)
            params = SamplingParams(**asked, logprobs=parsed.logprobs, guided_decoding=guided)
            self._check_volume(params, prompts, parsed.echo)
            parsed.requests = [self._engine.prepare(prompt, params) for prompt in prompts]
        return parsed

    def _check_volume(self, params: SamplingParams, prompts: list[list[int]], echo: bool) -> None:
        edits = len(params.logit_bias or ()) + len(params.stop_token_ids or ())
        if edits * len(prompts) > MOST_EDITS:
            raise InvalidRequestError(
                "logit_bias", f"with stop_token_ids, over all prompts it exceeds {MOST_EDITS:,} ids"
            )
        length, volumes = self._engine.max_sequence_length, {"logprobs": 0, "prompt_logprobs": 0}
        for prompt in prompts:
            new_tokens = min(params.max_tokens or 0, max(0, length - len(prompt)))
            for name, count in (("logprobs", new_tokens), ("prompt_logprobs", len(prompt))):
                if (top := getattr(params, name)) is not None:
                    volumes["logprobs" if echo else name] += params.n * count * (top + 1)
        if (volume := sum(volumes.values())) > MOST_LOGPROBS:
            raise InvalidRequestError(
                max(volumes, key=volumes.__getitem__),
                f"the reply could hold {volume:,} logprobs, and the limit is {MOST_LOGPROBS:,}; "
                "ask for fewer top tokens, prompts, samples or max_tokens",
            )
