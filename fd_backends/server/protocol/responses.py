"""The body of `/v1/responses`. What it shares with a chat is checked once it has become one."""

from __future__ import annotations

from typing import Annotated, Any, Final, Literal

from pydantic import AfterValidator, ConfigDict, Discriminator, Field, Tag

from fd_backends.contract import InvalidRequestError
from fd_backends.server.protocol.base import (
    AS_LIST,
    AS_OBJECT,
    AS_OTHER,
    AS_TEXT,
    MISSING,
    CacheSalt,
    NonEmptyString,
    RequestModel,
    Strings,
    only,
    refuse_fields,
)
from fd_backends.server.protocol.chat import FunctionDefinition
from fd_backends.server.protocol.constraints import JsonSchemaFormat
from fd_backends.support import checks
from fd_backends.tokenizer.messages import MAX_MESSAGES, refuse_media
from fd_backends.tool_calls.tools import MAX_TOOLS

NOTHING_IS_STORED: Final = "this server stores nothing; send the whole conversation in `input`"
_NEEDED: Final = {
    "message": ("role",),
    "function_call": ("call_id", "name"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call": ("call_id", "name"),
    "custom_tool_call_output": ("call_id", "output"),
    "reasoning": (),
}
"""The kinds of input item, and the fields that each must have."""


def _refuse_hosted(given: dict[str, Any]) -> None:
    if (kind := given.get("type", "function")) not in ("function", "custom"):
        raise InvalidRequestError(
            "type",
            f"is {kind!r:.60}, and this server has no hosted tools, only those that a client runs",
        )


class TextPart(RequestModel):
    """One piece of an item's text. Unknown fields, such as `annotations`, are ignored."""

    model_config = ConfigDict(extra="ignore")

    type: Literal["input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text"]
    """Images, files and audio are refused."""
    text: str
    """The text. A `refusal` part has it under that name."""

    @classmethod
    def _select_fields(cls, given: dict[str, Any]) -> None:
        refuse_media("type", given.get("type"))
        if given.get("type") == "refusal" and "refusal" in given:
            given["text"] = given["refusal"]


_Text = Annotated[
    Annotated[str, Tag(AS_TEXT)] | Annotated[list[TextPart], Field(fail_fast=True), Tag(AS_LIST)],
    Discriminator(lambda value: AS_LIST if isinstance(value, list) else AS_TEXT),
]


class InputItem(RequestModel):
    """A message, a call, its result, or thinking. An output item may be replayed as it is.

    Unknown fields, such as `id` and `status`, are ignored.
    """

    model_config = ConfigDict(extra="ignore")

    type: Literal[
        "message", "function_call", "function_call_output", "custom_tool_call",
        "custom_tool_call_output", "reasoning",
    ] = "message"  # fmt: skip
    """The kind of item."""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    """Who speaks a `message`."""
    content: _Text = ""
    """The text of a `message`, or of `reasoning`."""
    call_id: NonEmptyString | None = None
    """The id that joins a `function_call` and its output."""
    name: str | None = None
    """The function of a `function_call`."""
    namespace: str | None = None
    """The namespace that the tool stands in."""
    arguments: str = ""
    """Its arguments, as JSON text."""
    input: str = ""
    """The text of a `custom_tool_call`."""
    output: _Text = ""
    """The result in a `function_call_output`."""
    summary: _Text = ""
    """The text of `reasoning` that has no `content`."""

    @classmethod
    def _select_fields(cls, given: dict[str, Any]) -> None:
        kind = given.get("type", "item_reference" if given.keys() == {"id"} else "message")
        if kind == "item_reference":
            raise InvalidRequestError("type", f"is 'item_reference', but {NOTHING_IS_STORED}")
        for field in _NEEDED[checks.one_of("type", kind, _NEEDED)]:
            if field not in given:
                raise InvalidRequestError(field, MISSING)
        if kind == "message" and given["role"] != "assistant" and "content" not in given:
            raise InvalidRequestError("content", MISSING)
        refuse_fields(given, ["tool_calls"], "belongs to a chat; send `function_call` items")
        if kind == "reasoning" and not given.keys() & {"content", "summary"}:
            refuse_fields(
                given, ["encrypted_content"], "can be read only by the server that wrote it"
            )


def _called_directly(callers: list[str]) -> list[str]:
    if "direct" not in callers:
        raise checks.refuse("", "a list with 'direct', since this server runs no programs", callers)
    return callers


class ClientTool(RequestModel):
    """The fields that all tools share which the client runs."""

    allowed_callers: Annotated[Strings, AfterValidator(_called_directly)] | None = None
    """It must hold `direct`, which is how the model calls every tool."""
    async_: Annotated[Literal[False], only(False)] = Field(False, alias="async")
    """Only false is accepted."""
    defer_loading: Annotated[Literal[False], only(False)] = False
    """Only false is accepted."""

    @classmethod
    def _refuse_kinds(cls, given: dict[str, Any]) -> None:
        _refuse_hosted(given)


class FunctionTool(ClientTool, FunctionDefinition):
    """A tool that takes JSON arguments."""

    type: Literal["function"] = "function"
    """The kind of tool."""
    output_schema: Any = None
    """The schema of its result, for the model to read."""


class CustomFormat(RequestModel):
    """The form of a custom tool's input."""

    type: Literal["text", "grammar"]
    """Any text, or text that follows a grammar."""
    syntax: Literal["lark", "regex"] = "lark"
    """The language of the grammar."""
    definition: str = ""
    """The grammar. The model is shown it, and is held to it only if it is a `regex`."""


class CustomTool(ClientTool):
    """A tool that takes one text. The model sees a function with the one argument `input`."""

    type: Literal["custom"]
    """The kind of tool."""
    name: NonEmptyString
    """The tool's name."""
    description: str = ""
    """What the tool does, for the model to read."""
    format: CustomFormat | None = None
    """The form of its input."""


def _kind_of_member(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return AS_TEXT if kind == "custom" else AS_OBJECT


_Function = Annotated[FunctionTool, Tag(AS_OBJECT)]
_Custom = Annotated[CustomTool, Tag(AS_TEXT)]


class NamespaceTool(RequestModel):
    """A group of tools, whose calls carry the group's name."""

    type: Literal["namespace"]
    """The kind of tool."""
    name: Annotated[str, Field(min_length=1, max_length=256)]
    """The namespace's name."""
    description: str = ""
    """What its tools are for, for the model to read."""
    tools: Annotated[
        list[Annotated[_Function | _Custom, Discriminator(_kind_of_member)]],
        Field(max_length=MAX_TOOLS, fail_fast=True),
    ] = Field(default_factory=list)
    """Its functions and custom tools."""


class CachedSearchTool(RequestModel):
    """A search in the server's cache of the web, which Codex offers by default. There is none."""

    model_config = ConfigDict(extra="ignore")

    type: Literal["web_search"]
    """The model is not shown this tool, and `warnings` say so."""
    external_web_access: Literal[False]
    """Only false is accepted."""


def _kind_of_tool(tool: Any) -> str:
    fields = tool if isinstance(tool, dict) else getattr(tool, "__dict__", {})
    if fields.get("type") == "web_search" and fields.get("external_web_access") is False:
        return AS_OTHER
    return AS_LIST if fields.get("type") == "namespace" else _kind_of_member(tool)


_Tool = Annotated[
    _Function
    | _Custom
    | Annotated[NamespaceTool, Tag(AS_LIST)]
    | Annotated[CachedSearchTool, Tag(AS_OTHER)],
    Discriminator(_kind_of_tool),
]


class ChosenFunction(RequestModel):
    """Names one of the request's tools."""

    type: Literal["function", "custom"] = "function"
    """The kind of tool."""
    name: NonEmptyString
    """The name of a tool in `tools`."""
    namespace: str | None = None
    """The namespace that it stands in, if several tools have that name."""

    @classmethod
    def _refuse_kinds(cls, given: dict[str, Any]) -> None:
        _refuse_hosted(given)


class ToolSelection(RequestModel):
    """A `tool_choice` that names one function, or that allows only some."""

    type: Literal["function", "custom", "allowed_tools"]
    """Whether `name` or `tools` is given."""
    name: NonEmptyString | None = None
    """The function that must be called."""
    namespace: str | None = None
    """The namespace that it stands in, if several tools have that name."""
    tools: Annotated[list[ChosenFunction], Field(max_length=MAX_TOOLS, fail_fast=True)] = Field(
        default_factory=list
    )
    """The functions that the model is shown, and may call."""
    mode: Literal["auto", "required"] = "auto"
    """Whether one of `tools` must be called."""

    @classmethod
    def _refuse_kinds(cls, given: dict[str, Any]) -> None:
        if given.get("type") != "allowed_tools":
            _refuse_hosted(given)

    @classmethod
    def _select_fields(cls, given: dict[str, Any]) -> None:
        is_list = given.get("type") == "allowed_tools"
        if (needed := "tools" if is_list else "name") not in given:
            raise InvalidRequestError(needed, MISSING)
        refuse_fields(
            given,
            ["name", "namespace"] if is_list else ["tools", "mode"],
            "does not go with this type",
        )


class TextFormat(JsonSchemaFormat):
    """A constraint on the reply's text."""

    type: Literal["text", "json_object", "json_schema"]
    """The kind of constraint. `text` sets none."""

    @classmethod
    def _select_fields(cls, given: dict[str, Any]) -> None:
        if given.get("type") != "json_schema":
            refuse_fields(given, ["schema"], "needs the type json_schema")


class TextOptions(RequestModel):
    """The form of the reply's text."""

    format: TextFormat | None = None
    """Plain text, any JSON object, or JSON that satisfies a schema."""
    verbosity: Literal["low", "medium", "high"] = "medium"
    """It has no effect, and `warnings` say so. openai-agents sends it by default."""


class ReasoningOptions(RequestModel):
    """How a thinking model thinks."""

    effort: NonEmptyString | None = None
    """Passed to the chat template as `reasoning_effort`."""
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    """With `current_turn`, the template gets no thinking from before the user's last message."""
    mode: NonEmptyString = "standard"
    """Any other than `standard` has no effect, and `warnings` say so."""
    summary: Any = None
    """It has no effect, because a `reasoning` item holds all of the thinking."""
    generate_summary: Any = None
    """An older name for `summary`."""


class ResponsesRequest(RequestModel):
    """Asks for the next output items of a conversation, all of which it holds."""

    input: Annotated[
        Annotated[str, Tag(AS_TEXT)]
        | Annotated[list[InputItem], Field(max_length=MAX_MESSAGES, fail_fast=True), Tag(AS_LIST)],
        Discriminator(lambda value: AS_LIST if isinstance(value, list) else AS_TEXT),
    ] = Field(default_factory=list)
    """What the user says, or the conversation's items. It is required without `instructions`."""
    instructions: str | None = None
    """A system message, which comes before `input`."""
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = Field(
        default_factory=list
    )
    """The functions that the model may call."""
    tool_choice: Annotated[
        Annotated[Literal["none", "auto", "required"], Tag(AS_TEXT)]
        | Annotated[ToolSelection, Tag(AS_OBJECT)],
        Discriminator(lambda value: AS_OBJECT if isinstance(value, dict) else AS_TEXT),
    ] = "auto"
    """Whether the model must not, may or must call tools, or which ones."""
    parallel_tool_calls: bool = True
    """If false, the reply ends after one call."""
    text: TextOptions | None = None
    """The form of the reply's text."""
    reasoning: ReasoningOptions | None = None
    """How a thinking model thinks."""
    max_output_tokens: int | None = None
    """The most tokens to draw. The default is the model's, or else to the context's end."""
    temperature: float | None = None
    """Divides the logits. 0 is greedy. The default is the model's, or 1."""
    top_p: float | None = None
    """Keep the likeliest tokens up to this total probability. The default is the model's, or 1."""
    include: Strings = Field(default_factory=list)
    """`message.output_text.logprobs` adds logprobs. The others name what no reply has here."""
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    """Add logprobs, with this many top tokens at each position."""
    stream: bool = False
    """Send the reply as server-sent events."""
    truncation: Annotated[Literal["disabled"], only("disabled")] = "disabled"
    """Only `disabled` is accepted: a conversation that does not fit is refused."""
    store: bool = False
    """Nothing is ever stored. If this is true, the reply's `warnings` say so."""
    metadata: Any = None
    """It is repeated in the reply."""

    # Beyond OpenAI's fields.
    cache_salt: CacheSalt | None = None
    """As in a chat."""
    seed: Any = None
    """As in a chat."""
    stop: Any = None
    """As in a chat."""
    top_k: Any = None
    """As in a chat."""
    min_p: Any = None
    """As in a chat."""
    repetition_penalty: Any = None
    """As in a chat."""
    presence_penalty: Any = None
    """As in a chat."""
    frequency_penalty: Any = None
    """As in a chat."""
    logit_bias: Any = None
    """As in a chat."""
    ignore_eos: Any = None
    """As in a chat."""
    chat_template_kwargs: Any = None
    """As in a chat."""

    # Fields that cannot change a reply, and so take any value.
    model: Any = None
    """It has no effect, because the server serves its one model under any name."""
    max_tool_calls: Any = None
    """It has no effect, because it limits only hosted tools."""
    stream_options: Any = None
    """It has no effect."""
    client_metadata: Any = None
    """Codex sends it. It has no effect."""
    user: Any = None
    """It has no effect."""
    service_tier: Any = None
    """It has no effect."""
    safety_identifier: Any = None
    """It has no effect."""
    prompt_cache_key: Any = None
    """It has no effect."""
    prompt_cache_retention: Any = None
    """It has no effect."""
    prompt_cache_options: Any = None
    """It has no effect."""

    @classmethod
    def _refuse_kinds(cls, given: dict[str, Any]) -> None:
        if given.get("background") is False:
            del given["background"]
        stored = "previous_response_id", "conversation", "prompt", "background"
        refuse_fields(given, stored, f"needs stored state, but {NOTHING_IS_STORED}")

    @classmethod
    def _select_fields(cls, given: dict[str, Any]) -> None:
        if "input" not in given and not given.get("instructions"):
            raise InvalidRequestError("input", MISSING)
