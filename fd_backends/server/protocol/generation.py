"""The bodies of `/v1/chat/completions` and `/v1/completions`.

The models check types. The ranges of sampling fields are checked by `SamplingParams`, and whatever
depends on the served model, such as the range of a token id, when the request is prepared.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator, WithJsonSchema

from fd_backends.contract import InvalidRequestError
from fd_backends.sampling import LogprobsMode
from fd_backends.server.options import MAX_SAMPLES
from fd_backends.server.protocol.base import (
    UNSUPPORTED,
    CacheSalt,
    Described,
    RequestModel,
    Strings,
    TokenIds,
    only,
    refuse_fields,
)
from fd_backends.server.protocol.chat import TEMPLATE_FIELDS, ChatFields
from fd_backends.server.protocol.constraints import JsonDocument, ResponseFormat, StructuredOutputs
from fd_backends.support import checks


def _with_integer_keys(value: Any) -> dict[int, Any]:
    """Convert the keys. `SamplingParams` checks the biases, and stops at the first bad one."""
    try:
        return {int(token): bias for token, bias in value.items()}
    except (AttributeError, ValueError):
        raise checks.refuse("", "an object from token id to bias", value) from None


def _whole_number_as_integer(value: Any) -> Any:
    return int(value) if isinstance(value, bool | float) and value % 1 == 0 else value


LogitBias = Annotated[
    dict[int, Any],
    PlainValidator(_with_integer_keys),
    WithJsonSchema({"type": "object", "additionalProperties": {"type": "number"}}),
]


class LogitsProcessorsArgs(RequestModel):
    """The object in which FastDeploy's clients send a logit bias."""

    logit_bias: LogitBias | None = None
    """The same as the request's own `logit_bias`. Only one of the two may be set."""


class StreamOptions(RequestModel):
    """What a streamed reply reports about token usage."""

    include_usage: bool = False
    """End the stream with a chunk that holds the usage."""
    continuous_usage_stats: bool = False
    """Put the usage so far into every chunk."""
    include_obfuscation: Any = None
    """It has no effect."""


class GenerationRequest(RequestModel):
    """The fields that chat completions and completions share."""

    # Sampling.
    n: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    """How many samples to draw for each prompt."""
    best_of: Annotated[int, BeforeValidator(_whole_number_as_integer)] = 1
    """Only 1, or the value of `n`, is accepted."""
    max_tokens: int | None = None
    """The most tokens to draw. The default is the model's, or else to the context's end."""
    min_tokens: int = 0
    """No stop token is drawn, and no stop string counts, until this many tokens are out."""
    temperature: float | None = None
    """Divides the logits. 0 is greedy. The default is the model's, or 1."""
    top_p: float | None = None
    """Keep the likeliest tokens up to this total probability. The default is the model's, or 1."""
    top_k: int | None = None
    """Keep this many of the likeliest tokens. 0 and -1 keep all. The default is the model's."""
    min_p: float | None = None
    """Drop tokens below this share of the top probability. The default is the model's, or 0."""
    repetition_penalty: float | None = None
    """Above 1, tokens of the prompt and the reply get less likely. The default is the model's."""
    presence_penalty: float = 0.0
    """Subtracted from the logit of each token that the reply already has. From -2 to 2."""
    frequency_penalty: float = 0.0
    """Subtracted from a token's logit for each time that the reply has it. From -2 to 2."""
    logit_bias: LogitBias | None = None
    """For each token id, a number to add to its logit."""
    logits_processors_args: LogitsProcessorsArgs | None = None
    """FastDeploy's place for `logit_bias`."""
    bad_words: Annotated[str | Strings, Described("a string or a list of strings")] | None = None
    """Words that the reply must not contain."""
    bad_words_token_ids: TokenIds | None = None
    """Tokens that are never drawn."""
    allowed_token_ids: TokenIds | None = None
    """The only tokens that may be drawn."""
    seed: Annotated[int, Field(ge=-(2**63), le=2**64 - 1)] | None = None
    """Makes the samples repeatable. -1 means no seed, as in vLLM."""
    stop: Annotated[str | Strings, Described("a string or a list of strings")] | None = None
    """Strings that end the reply."""
    stop_token_ids: TokenIds | None = None
    """Tokens that end the reply."""
    ignore_eos: bool = False
    """The model's own stop tokens do not end the reply. `stop_token_ids` still do."""
    include_stop_str_in_output: bool = False
    """Keep the stop string in the reply's text."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the reply's text."""
    reasoning_max_tokens: Annotated[int, Field(ge=0)] | None = None
    """The most tokens that the model may spend on thinking."""

    # Scores.
    prompt_logprobs: int | None = None
    """Score each prompt token, and list this many top tokens. -1 is the whole vocabulary."""
    entropy: bool = False
    """Report the entropy at each new token and, with `prompt_logprobs`, at each prompt token."""
    logprobs_mode: LogprobsMode | None = None
    """Which values are reported as logprobs. The default is the server's `--logprobs-mode`."""
    temp_scaled_logprobs: bool = False
    """FastDeploy's alias of `logprobs_mode: "temperature_logprobs"`."""
    include_logprobs_decode_token: bool = True
    """Give each token's text in `prompt_logprobs`."""
    return_tokens_as_token_ids: bool = False
    """In `logprobs`, write each token as `token_id:<id>` in place of its text."""

    # Guided decoding. A request may set one constraint.
    response_format: ResponseFormat | None = None
    """A constraint in OpenAI's format."""
    structured_outputs: StructuredOutputs | None = None
    """A constraint in vLLM's format."""
    guided_json: JsonDocument = None
    """A JSON schema that the reply must satisfy."""
    guided_regex: str | None = None
    """A regular expression that the whole reply must match."""
    guided_choice: Strings | None = None
    """The reply must be one of these strings."""
    guided_grammar: str | None = None
    """An EBNF grammar that starts at the rule `root`."""
    structural_tag: JsonDocument = None
    """Free text, in which tagged parts must satisfy their schemas."""

    # The prefix cache.
    cache_salt: CacheSalt | None = None
    """The request shares cached prefixes only with requests that have the same salt."""

    # The reply.
    stream: bool = False
    """Send the reply in chunks, as server-sent events."""
    stream_options: StreamOptions | None = None
    """What the stream reports about token usage. It needs `stream`."""
    echo: bool = False
    """Start the reply with the prompt or, in a chat, with the final message that it continues."""
    return_token_ids: bool = False
    """Add the token ids of the prompt and the reply, under vLLM's keys and FastDeploy's."""
    return_routed_experts: bool = False
    """Add each token's experts to a finished choice, as a base64-encoded `.npy` file."""

    # Features that this server lacks. Each accepts only the value that turns it off.
    use_beam_search: Annotated[Literal[False], only(False)] = False
    """Only false is accepted."""
    length_penalty: Annotated[Literal[1], only(1)] = 1
    """Only 1 is accepted."""
    priority: Annotated[Literal[0], only(0)] = 0
    """Only 0 is accepted."""
    modalities: Annotated[list[Literal["text"]], only(["text"])] | None = None
    """Only `["text"]` is accepted."""
    include_reasoning: Annotated[Literal[True], only(True)] = True
    """Only true is accepted."""
    collect_metrics: Annotated[Literal[False], only(False)] = False
    """Only false is accepted."""
    top_p_normalized_logprobs: Annotated[Literal[False], only(False)] = False
    """Only false is accepted."""
    include_draft_logprobs: Annotated[Literal[False], only(False)] = False
    """Only false is accepted."""
    truncate_prompt_tokens: Annotated[Literal[-1], only(-1)] = -1
    """Only -1 is accepted. A prompt that fits is never cut, and any other is refused."""

    # Fields that cannot change a reply, and so take any value.
    model: Any = None
    """It has no effect, because the server serves its one model under any name."""
    user: Any = None
    """It has no effect."""
    store: Any = None
    """It has no effect."""
    metadata: Any = None
    """It has no effect."""
    service_tier: Any = None
    """It has no effect."""
    include_obfuscation: Any = None
    """It has no effect."""
    safety_identifier: Any = None
    """It has no effect."""
    prompt_cache_key: Any = None
    """It has no effect."""
    prompt_cache_retention: Any = None
    """It has no effect."""
    prompt_cache_options: Any = None
    """It has no effect."""
    request_id: Any = None
    """It has no effect."""
    trace_context: Any = None
    """It has no effect."""
    max_streaming_response_tokens: Any = None
    """It has no effect."""
    guided_decoding_backend: Any = None
    """It has no effect."""
    spaces_between_special_tokens: Any = None
    """It has no effect, because a reply's text is its tokens' bytes with nothing added."""


class ChatCompletionRequest(GenerationRequest, ChatFields):
    """Asks for the assistant's next turn in a conversation."""

    prompt_token_ids: TokenIds | None = None
    """The prompt as token ids, which are used in place of the rendered `messages`."""
    completion_token_ids: TokenIds | None = None
    """Tokens to append to the prompt, such as those of an interrupted reply."""
    add_special_tokens: bool = False
    """Let the tokenizer add its special tokens. A chat template usually writes them itself."""
    max_completion_tokens: int | None = None
    """An alias of `max_tokens`. If both are set, this one is used."""
    verbosity: Literal["low", "medium", "high"] = "medium"
    """It has no effect, and `warnings` say so."""
    logprobs: bool = False
    """Report the logprob of each drawn token."""
    top_logprobs: int = 0
    """List this many top tokens at each position. -1 lists all. It needs `logprobs`."""

    @classmethod
    def _select_fields(cls, given: dict[str, Any]) -> None:
        super()._select_fields(given)
        if "max_completion_tokens" in given:
            given.pop("max_tokens", None)
        if given.get("logprobs", False) is False and given.pop("top_logprobs", 0) != 0:
            raise InvalidRequestError("top_logprobs", "needs logprobs=true")
        if "prompt_token_ids" in given and "messages" not in given:
            refuse_fields(given, TEMPLATE_FIELDS, "needs messages")


class CompletionRequest(GenerationRequest):
    """Asks for the continuation of one prompt or of several."""

    prompt: (
        Annotated[
            str | TokenIds | Annotated[list[str | TokenIds], Field(fail_fast=True)],
            Described("text, a list of token ids, or a list of either"),
        ]
        | None
    ) = None
    """Text, token ids, or a list of either. It is required, unless `prompt_token_ids` is set."""
    prompt_token_ids: (
        Annotated[
            TokenIds | Annotated[list[TokenIds], Field(fail_fast=True)],
            Described("a list of token ids, or a list of such lists"),
        ]
        | None
    ) = None
    """One prompt or several as token ids, which are used in place of `prompt`."""
    add_special_tokens: bool = True
    """Let the tokenizer add its special tokens, such as a first one, to a prompt that is text."""
    max_tokens: int = 16
    """The most tokens to draw. The model may have another default. 0 only scores the prompt."""
    logprobs: int | None = None
    """Report each token's logprob, and list this many top tokens. -1 lists all; false is unset."""
    suffix: Literal[""] = ""
    """Only an empty value is accepted."""
    parallel_tool_calls: Any = None
    """It has no effect, because a completion has no tools."""

    @classmethod
    def _select_fields(cls, given: dict[str, Any]) -> None:
        if "prompt_token_ids" in given:
            given.pop("prompt", None)
        if given.get("logprobs") is False:
            del given["logprobs"]
        if given.pop("suffix", None):
            raise InvalidRequestError("suffix", UNSUPPORTED)
