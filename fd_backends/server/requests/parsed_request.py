"""Turns the body of a chat or a completion into requests for the engine."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from fd_backends.contract import InvalidRequestError
from fd_backends.engine import Engine, Request
from fd_backends.engine.entrypoints.translation import translate
from fd_backends.engine.inputs.chat import Chat, rendered_by_caller
from fd_backends.engine.outputs import routed_experts
from fd_backends.engine.outputs.reply_parser import ReplyFormat
from fd_backends.errors import ContextLengthError
from fd_backends.sampling import SamplingParams
from fd_backends.server.options import (
    MAX_LOGPROBS,
    MAX_PROMPT_TOKENS,
    MAX_SEQUENCES,
    ServerOptions,
)
from fd_backends.server.protocol.base import MISSING
from fd_backends.server.protocol.generation import (
    ChatCompletionRequest,
    CompletionRequest,
    GenerationRequest,
)
from fd_backends.server.requests.constraints import (
    GUIDED_DECODING_IS_OFF,
    one_constraint,
    read_constraints,
)
from fd_backends.server.requests.messages import chat_options, read_chat
from fd_backends.server.requests.responses_tools import DeclaredTool
from fd_backends.server.requests.sampling_fields import read_sampling, token_ids
from fd_backends.support import checks
from fd_backends.tokenizer.chat_template import ChatPrompt


@dataclass(kw_only=True, slots=True)
class ParsedRequest:
    """Holds the engine requests for one HTTP request, and says how to write its reply."""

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
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)
    starts_text: bool | None = None
    """Whether a chat's reply is a text of its own. None leaves that to the engine."""
    warnings: tuple[str, ...] = ()
    """What the client should know of how its chat was rendered."""
    requests: list[Request] = field(default_factory=list)
    echoes: list[str] = field(default_factory=list)
    """For each prompt, the text that `echo` puts before its replies."""
    echo_offsets: list[list[int] | None] = field(default_factory=list)
    """For each prompt that was given as text, where its tokens start in that text."""
    is_guided: bool = False
    aliases: dict[str, str] = field(default_factory=dict)
    """The request's own names for fields of `SamplingParams`."""
    repeated_fields: dict[str, Any] = field(default_factory=dict)
    """The fields of the request that a reply of `/v1/responses` repeats."""
    declared_tools: dict[str, DeclaredTool] = field(default_factory=dict)
    """For `/v1/responses`: how the client declared each tool, by the name that the model sees."""
    reply_id: str | None = None
    """Fixes the reply's id, its calls' ids and its time, for a file that must come out the same."""

    @contextlib.contextmanager
    def errors_under_aliases(self) -> Iterator[None]:
        """Make an error from the engine name the field as the client named it."""
        try:
            yield
        except InvalidRequestError as error:
            name = self.aliases.get(error.field.partition(".")[0], error.field)
            raise type(error)(name, error.problem) from None


class RequestParser:
    """Turns a validated body into a `ParsedRequest`. It is thread-safe.

    It renders and tokenizes the prompts, checks the limits that depend on the model or on the
    server's options, and has the engine prepare each prompt.
    """

    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self._engine = engine
        self._options = options
        self._default_max_tokens: int | None = engine.model_defaults.get("max_tokens")

    def chat(self, body: ChatCompletionRequest, *, client: str = "") -> ParsedRequest:
        """Render and tokenize a chat, and prepare its one engine request for this client."""
        parsed, sampling = self._start(body)
        if body.max_completion_tokens is not None:
            sampling["max_tokens"] = body.max_completion_tokens
            parsed.aliases["max_tokens"] = "max_completion_tokens"
        parsed.aliases |= {"logprobs": "top_logprobs", "prompt": "messages"}
        if body.logprobs:
            parsed.logprobs = self._top("top_logprobs", body.top_logprobs)
        if body.messages or not body.prompt_token_ids:
            chat = read_chat(body, self._engine, self._options)
        else:
            options = chat_options(body, self._options)
            chat = rendered_by_caller(self._engine, body.prompt_token_ids, options)
        if isinstance(chat.prompt, ChatPrompt) and not body.prompt_token_ids:
            parsed.warnings = chat.prompt.warnings
        if body.verbosity != "medium":
            parsed.warnings += ("verbosity has no effect; ask for a length in a system message",)
        if chat.tools and chat.tools.choice != "none":
            if not self._options.guided_decoding:
                raise InvalidRequestError("tools", GUIDED_DECODING_IS_OFF)
            parsed.aliases["guided_decoding"] = "tools"
        with parsed.errors_under_aliases():
            ids = self._ids(body.prompt_token_ids or chat.prompt, body.add_special_tokens)
        ids += token_ids("completion_token_ids", body.completion_token_ids, self._engine.vocab_size)
        _check_prompt_tokens(len(ids), parsed.samples)
        if sampling.get("max_tokens") is None:
            sampling |= self._length_for_logprobs(parsed, len(ids))
        parsed.echoes = [chat.continued]
        parsed.starts_text = not (body.continue_final_message or body.completion_token_ids)
        return self._finish(body, client, parsed, sampling, [ids], chat)

    def completion(self, body: CompletionRequest, *, client: str = "") -> ParsedRequest:
        """Tokenize a completion's prompts, and prepare an engine request for each."""
        parsed, sampling = self._start(body)
        if "max_tokens" not in body.model_fields_set and self._default_max_tokens:
            sampling["max_tokens"] = None  # The model's limit comes before OpenAI's 16.
        if body.logprobs is not None:
            parsed.logprobs = self._top("logprobs", body.logprobs)
        given: Any = body.prompt_token_ids or body.prompt
        if given is None:
            raise InvalidRequestError("prompt", MISSING)
        several = isinstance(given, list) and isinstance(given[0], str | list)
        prompts = given if several else [given]
        self._check_sequences(len(prompts) * parsed.samples)
        ids, total = [], 0
        for prompt in prompts:
            ids.append(self._ids(prompt, body.add_special_tokens))
            _check_prompt_tokens(total := total + len(ids[-1]), parsed.samples)
        parsed.echoes = [
            prompt if isinstance(prompt, str) else self._engine.tokenizer.decode(tokens)
            for prompt, tokens in zip(prompts, ids, strict=True)
        ]
        if parsed.echo and parsed.logprobs is not None:
            sampling["prompt_logprobs"] = parsed.logprobs
            offsets = partial(
                self._engine.tokenizer.offsets, add_special_tokens=body.add_special_tokens
            )
            parsed.echo_offsets = [
                offsets(one) if isinstance(one, str) else None for one in prompts
            ]
        return self._finish(body, client, parsed, sampling, ids)

    def _start(self, body: GenerationRequest) -> tuple[ParsedRequest, dict[str, Any]]:
        """Read the fields that both routes share. Also returns `SamplingParams`' arguments."""
        sampling = read_sampling(body, self._engine.tokenizer.table.size)
        streaming = body.stream_options
        if streaming and not body.stream:
            raise InvalidRequestError("stream_options", "needs stream=true")
        parsed = ParsedRequest(
            samples=body.n,
            stream=body.stream,
            include_usage=bool(streaming and streaming.include_usage),
            continuous_usage=bool(streaming and streaming.continuous_usage_stats),
            echo=body.echo,
            return_token_ids=body.return_token_ids,
            tokens_as_ids=body.return_tokens_as_token_ids,
            decodes_tokens=body.include_logprobs_decode_token,
            hides_special=body.skip_special_tokens,
            aliases={"logits_processors": "reasoning_max_tokens"},
        )
        self._check_sequences(parsed.samples)
        if body.prompt_logprobs is not None:
            parsed.prompt_logprobs = self._top("prompt_logprobs", body.prompt_logprobs)
        return parsed, sampling

    def _check_sequences(self, count: int) -> None:
        if count > (most := min(self._options.max_concurrency, MAX_SEQUENCES)):
            raise InvalidRequestError(
                "n",
                f"the request asks for {count:,} replies, and the server takes {most:,} at once",
            )

    def _length_for_logprobs(self, parsed: ParsedRequest, prompt_length: int) -> dict[str, int]:
        """The `max_tokens` of a chat that gives none, if its logprobs could exceed their limit."""
        if parsed.logprobs is None:
            return {}
        room = MAX_LOGPROBS // parsed.samples
        if parsed.prompt_logprobs is not None:
            room -= prompt_length * (parsed.prompt_logprobs + 1)
        most = max(1, room // (parsed.logprobs + 1))
        if most >= self._engine.max_sequence_length - prompt_length:
            return {}
        return {"max_tokens": min(most, self._default_max_tokens or most)}

    def _top(self, name: str, value: int) -> int:
        size, most = self._engine.vocab_size, self._options.max_logprobs
        count = size if checks.integer(name, value, -1, size) == -1 else value
        if 0 <= most < count:
            raise InvalidRequestError(name, f"is {value}, and --max-logprobs is {most}")
        return count

    def _ids(self, prompt: str | Sequence[int], add_special_tokens: bool) -> list[int]:
        if not isinstance(prompt, str):
            if len(prompt) > (limit := self._engine.max_sequence_length):
                raise ContextLengthError.of("prompt", f"has {len(prompt):,} tokens", limit)
            return [*checks.token_ids("prompt", prompt, self._engine.vocab_size)]
        return self._engine.tokenizer.encode_prompt(
            "prompt",
            prompt,
            self._engine.max_sequence_length,
            add_special_tokens=add_special_tokens,
        )

    def _finish(
        self,
        body: GenerationRequest,
        client: str,
        parsed: ParsedRequest,
        sampling: dict[str, Any],
        prompts: list[list[int]],
        chat: Chat | None = None,
    ) -> ParsedRequest:
        """Prepare an engine request for each prompt. A chat has one, which its ids stand for."""
        constraints = read_constraints(body)
        forces_calls = chat and chat.tools and chat.tools.choice in ("required", "named")
        # Forced calls leave no content for a JSON constraint, so a fault then lies in the tools.
        if constraints and not (forces_calls and "json" in constraints[0].kind):
            parsed.aliases["guided_decoding"] = constraints[0].field
        if parsed.prompt_logprobs is not None:
            sampling["prompt_logprobs"] = max(parsed.prompt_logprobs, sampling["prompt_logprobs"])
        with parsed.errors_under_aliases():
            guided = one_constraint(constraints, self._options)
            params = SamplingParams(**sampling, logprobs=parsed.logprobs, guided_decoding=guided)
            self._check_volume(params, prompts, parsed.echo)
            for ids in prompts:
                request, parsed.reply_format = translate(
                    self._engine,
                    replace(chat, prompt=ids) if chat else ids,
                    params,
                    max_whitespace=self._options.max_whitespace,
                    caller_parses=True,
                    starts_text=parsed.starts_text,
                    # All clients' names have one length, so no salt can spell another's.
                    cache_salt=client + (body.cache_salt or ""),
                )
                parsed.requests.append(request)
        parsed.is_guided = guided is not None
        return parsed

    def _check_volume(self, params: SamplingParams, prompts: list[list[int]], echo: bool) -> None:
        """Refuse a request whose reply could hold too many logprobs or routed experts."""
        positions = 0
        length, volumes = self._engine.max_sequence_length, {"logprobs": 0, "prompt_logprobs": 0}
        if (wanted := params.max_tokens) is None:
            wanted = max(params.min_tokens, self._default_max_tokens or length)
        for prompt in prompts:
            new_tokens = min(wanted, max(0, length - len(prompt)))
            scored = len(prompt) if len(prompt) <= length else 0  # The engine refuses the others.
            positions += params.n * (scored + new_tokens)
            for name, count in (("logprobs", new_tokens), ("prompt_logprobs", scored)):
                if (top := getattr(params, name)) is not None:
                    volumes["logprobs" if echo else name] += params.n * count * (top + 1)
        if params.return_routed_experts and (layers := self._engine.expert_layers):
            routed_experts.check_volume(layers, positions)
        if (volume := sum(volumes.values())) > MAX_LOGPROBS:
            raise InvalidRequestError(
                max(volumes, key=volumes.__getitem__),
                f"the reply could hold {volume:,} logprobs, and the limit is {MAX_LOGPROBS:,}; "
                "ask for fewer top tokens, prompts, samples or max_tokens",
            )


def _check_prompt_tokens(count: int, samples: int) -> None:
    if count * samples > MAX_PROMPT_TOKENS:
        raise InvalidRequestError(
            "n" if samples > 1 else "prompt",
            f"{count:,} prompt tokens times n={samples} exceed the limit of {MAX_PROMPT_TOKENS:,}; "
            "divide the prompts or samples between several requests",
        )
