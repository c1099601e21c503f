"""The messages, tools and template options of a chat."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any, Final, Literal

from pydantic import (
    AfterValidator,
    ConfigDict,
    Discriminator,
    Field,
    PrivateAttr,
    Tag,
    WithJsonSchema,
    model_validator,
)

from fd_backends.contract import InvalidRequestError
from fd_backends.server.protocol.base import (
    AS_LIST,
    AS_OBJECT,
    AS_TEXT,
    MISSING,
    NonEmptyString,
    RequestModel,
    only,
)
from fd_backends.support import checks
from fd_backends.tokenizer.messages import MAX_MESSAGES, refuse_media
from fd_backends.tool_calls.tools import MAX_TOOLS

TEMPLATE_FIELDS: Final = (
    "chat_template", "chat_template_kwargs", "documents", "add_generation_prompt",
    "continue_final_message", "disable_chat_template", "reasoning_effort",
)  # fmt: skip
"""The fields of `ChatFields` that say how to render `messages`."""


class ContentPart(RequestModel):
    """One piece of a message's content. Unknown fields, such as `cache_control`, are ignored."""

    model_config = ConfigDict(extra="ignore")

    type: Literal["text", "refusal"] = "text"
    """Which of the other two fields holds the part's text. That field is required."""
    text: str = ""
    """The text of a `text` part."""
    refusal: str = ""
    """The text of a `refusal` part."""

    @classmethod
    def _select_fields(cls, given: dict[str, Any]) -> None:
        for named in [given["type"]] if "type" in given else given:
            refuse_media("type", named)
        if (kind := given.get("type", "text")) in ("text", "refusal"):
            if kind not in given:
                raise InvalidRequestError(kind, MISSING)
            given.pop("refusal" if kind == "text" else "text", None)


class FunctionCall(RequestModel):
    """The function that an earlier reply called. Unknown fields are ignored."""

    model_config = ConfigDict(extra="ignore")

    name: str
    """The function's name. That of a broken call may be empty."""
    arguments: Any = None
    """Its arguments, as JSON text or as an object."""


class ToolCall(RequestModel):
    """A tool call of an earlier reply, as the client replays it. Unknown fields are ignored."""

    model_config = ConfigDict(extra="ignore")

    id: Any = None
    """The id by which a `tool` message refers to this call."""
    function: FunctionCall
    """What was called."""


class ChatMessage(RequestModel):
    """One turn of a conversation. A reply may be replayed with all that an SDK added to it.

    Any other field is passed to the chat template, and is refused if the template does not read it.
    """

    model_config = ConfigDict(extra="allow")

    role: Literal[
        "system", "developer", "user", "assistant", "tool",
        "observation", "ipython", "tool_results", "tool_response",
    ]  # fmt: skip
    """Who speaks. `developer` becomes `system`, unless the chat template knows that role. The last
    four are some templates' own names for `tool`."""
    content: Annotated[
        Annotated[str, Tag(AS_TEXT)]
        | Annotated[list[ContentPart], Field(fail_fast=True), Tag(AS_LIST)],
        Discriminator(lambda value: AS_LIST if isinstance(value, list) else AS_TEXT),
    ] = ""
    """The text, or a list of parts. Newlines join them, unless the chat template does."""
    name: Any = None
    """The speaker's name, which is passed to the chat template."""
    tool_call_id: Any = None
    """The call that a `tool` message answers."""
    tool_calls: Annotated[list[ToolCall], Field(max_length=4096, fail_fast=True)] | None = None
    """The calls that an `assistant` message made."""
    reasoning_content: Any = None
    """The thinking of an `assistant` message, which is passed to the chat template."""
    reasoning: Any = None
    """An alias of `reasoning_content`, which wins if both are set."""
    type: Annotated[Literal["text"], only("text")] = "text"
    """Only `text` is accepted."""
    parsed: Any = None
    """Added to a reply by OpenAI's SDK. It has no effect."""
    refusal: Any = None
    """Part of OpenAI's replies. It has no effect."""
    annotations: Any = None
    """Part of OpenAI's replies. It has no effect."""
    prompt_token_ids: Any = None
    """Added to a reply by `return_token_ids`. It has no effect."""
    completion_token_ids: Any = None
    """Added to a reply by `return_token_ids`. It has no effect."""
    prompt_tokens: Any = None
    """Added to a reply by `return_token_ids`. It has no effect."""
    completion_tokens: Any = None
    """Added to a reply by `return_token_ids`. It has no effect."""


def _schema_or_empty(value: Any) -> Any:
    if value and not isinstance(value, dict):
        raise checks.refuse("", "a JSON schema", value)
    return value


class FunctionDefinition(RequestModel):
    """A function that the model may call."""

    name: NonEmptyString
    """The function's name. No two tools may share one."""
    description: Any = None
    """What the function does, for the model to read."""
    parameters: Annotated[
        Any, AfterValidator(_schema_or_empty), WithJsonSchema({"type": "object"})
    ] = None
    """The JSON schema of its arguments. Without one, the function takes no arguments."""
    strict: Any = None
    """Whether the arguments keep the order of their schema. Every schema is enforced."""
    return_: Any = Field(None, alias="return")
    """The schema of its result, for the model to read. transformers writes it from type hints."""


class ToolDefinition(RequestModel):
    """One entry of `tools`."""

    type: Literal["function"] = "function"
    """Functions are the only kind of tool."""
    function: FunctionDefinition
    """The function."""
    _given: dict[str, Any] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _remember_order(cls, value: Any, handler: Callable[[Any], ToolDefinition]) -> Any:
        tool = handler(value)
        if isinstance(value, dict):
            tool._given = value
        return tool

    def as_given(self) -> dict[str, Any]:
        """Return the fields that are set, in the client's order, in which templates print them."""
        known = {key.removesuffix("_") for key in self.function.model_fields_set}
        function = {key: value for key, value in self._given["function"].items() if key in known}
        tool = {"type": self.type, "function": function}
        is_reversed = [key for key in self._given if key in tool] == ["function", "type"]
        return dict(reversed(tool.items())) if is_reversed else tool


class FunctionName(RequestModel):
    """Names one of the request's tools."""

    name: NonEmptyString
    """The name of a function in `tools`."""


class NamedToolChoice(RequestModel):
    """A `tool_choice` that makes the model call one function."""

    type: Literal["function"] = "function"
    """Functions are the only kind of tool."""
    function: FunctionName
    """The function to call."""


class AllowedTools(RequestModel):
    """The functions that an `allowed_tools` choice leaves."""

    mode: Literal["auto", "required"] = "auto"
    """Whether one of them must be called."""
    tools: Annotated[list[NamedToolChoice], Field(max_length=MAX_TOOLS, fail_fast=True)]
    """The functions that the model is shown, and may call."""


class AllowedToolsChoice(RequestModel):
    """A `tool_choice` that allows only some of the request's tools."""

    type: Literal["allowed_tools"]
    """The kind of choice."""
    allowed_tools: AllowedTools
    """Which tools, and whether one must be called."""


def _kind_of_choice(value: Any) -> str:
    if not isinstance(value, dict):
        return AS_TEXT
    return AS_LIST if value.get("type") == "allowed_tools" else AS_OBJECT


class ChatFields(RequestModel):
    """The fields that make a prompt from a conversation, in a chat request or for `/tokenize`."""

    messages: (
        Annotated[list[ChatMessage], Field(max_length=MAX_MESSAGES, fail_fast=True)] | None
    ) = None
    """The conversation. It is required, unless the prompt is given in another field."""
    tools: Annotated[list[ToolDefinition], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = (
        None
    )
    """The functions that the model may call."""
    tool_choice: Annotated[
        Annotated[Literal["none", "auto", "required"], Tag(AS_TEXT)]
        | Annotated[NamedToolChoice, Tag(AS_OBJECT)]
        | Annotated[AllowedToolsChoice, Tag(AS_LIST)],
        Discriminator(_kind_of_choice),
    ] = "auto"
    """Whether the model must not, may or must call tools, or which ones."""
    parallel_tool_calls: bool = True
    """If false, the reply ends after one call."""
    chat_template: str | None = None
    """A Jinja template to use in place of the model's. It needs `--trust-request-chat-template`."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Variables for the chat template, such as `enable_thinking`."""
    reasoning_effort: NonEmptyString | None = None
    """Passed to the chat template under this name, unless `chat_template_kwargs` sets it."""
    documents: Any = None
    """Documents for a chat template that has a place for them."""
    add_generation_prompt: bool | None = None
    """End the prompt by opening the assistant's turn. It is on unless a message is continued."""
    continue_final_message: bool = False
    """Leave the last message open, so that the model continues it."""
    disable_chat_template: bool = False
    """Join the messages' contents as they are, with no template."""

    @classmethod
    def _select_fields(cls, given: dict[str, Any]) -> None:
        super()._select_fields(given)
        if "messages" in given and not given.get("chat_template"):
            given.pop("chat_template", None)
