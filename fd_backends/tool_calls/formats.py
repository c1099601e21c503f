"""The ways in which model families write a tool call, as data."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Final


class Slot(Enum):
    """Stands for a part of a call's text that is not fixed."""

    NAME = auto()
    """The function's name, as it is."""
    QUOTED_NAME = auto()
    """The function's name, as a JSON string."""
    GAP = auto()
    """A few spaces or line breaks, or none."""
    CALL_ID = auto()
    """An id of nine letters or digits, which the model makes up."""
    CALL_NUMBER = auto()
    """How many calls the model believes it has made before."""


NAME, QUOTED_NAME, GAP, CALL_ID, CALL_NUMBER = Slot
SLOT_PATTERNS: Final = {GAP: r"[ \n]{0,4}", CALL_ID: "[a-zA-Z0-9]{9}", CALL_NUMBER: "[0-9]{1,6}"}
THINK_TAGS: Final = ("<think>", "</think>")
Pieces = tuple[str | Slot, ...]
"""A stretch of a call's text, as fixed strings and slots."""


def with_name(pieces: Pieces, name: str) -> Pieces:
    """Put a function's name into the slots that stand for it."""
    names: dict[str | Slot, str] = {NAME: name, QUOTED_NAME: json.dumps(name, ensure_ascii=False)}
    return tuple(names.get(piece, piece) for piece in pieces)


@dataclass(frozen=True, kw_only=True, slots=True)
class XmlStyle:
    """Describes arguments that are written as one element each, with strings unquoted."""

    before_key: str
    after_key: str
    before_value: str
    after_value: str
    padding: str
    """What stands on both sides of each value without being part of it."""
    python_words: bool = False
    """Whether the template writes `True`, `False` and `None` for JSON's true, false and null."""


@dataclass(frozen=True, kw_only=True, slots=True)
class TextHeaders:
    """The headers of text, in a format whose reply is several messages, each with a header."""

    answer: str
    preamble: str
    """That of a remark to the user, which another message follows."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Replay:
    """Says how a family's templates want earlier replies. Results follow the order of the calls."""

    thinking_key: str = ""
    """The key of a message under which they read its thinking."""
    has_no_text_before_calls: bool = False
    """Whether they have no place for a reply's words before its calls, except in its thinking."""
    numbered_id: str = ""
    """The id of a call, with places for its function and its number in the conversation."""


@dataclass(frozen=True, kw_only=True, slots=True)
class CallFormat:
    """Describes how one family of models writes its tool calls.

    A call is the `opening`, one of the `heads`, the arguments, and one of the `tails`. A gap may
    stand before the opening and before the head. The first head and the first tail are the usual
    ones.
    """

    name: str
    opening: str
    """The marker that ends free text and starts a call."""
    heads: tuple[Pieces, ...]
    tails: tuple[Pieces, ...] = ((),)
    in_array: bool = False
    """Whether one opening is followed by a JSON array that holds all the calls."""
    closing: str = ""
    """The marker that usually follows that array."""
    section_end: str = ""
    """If one opening is followed by all the calls with nothing between them, what ends them."""
    xml: XmlStyle | None = None
    """How the arguments are written, if they are XML elements."""
    gemma_notation: bool = False
    """Whether the arguments are written as `gemma_arguments` describes."""
    headers: TextHeaders | None = None
    """If it is set, text needs a header, and the opening stands only between two messages."""
    thinking_marks: tuple[str, str] | None = None
    stop_tokens: tuple[str, ...] = ()
    """The tokens that end a reply, even if the model's `generation_config.json` omits them."""
    replay: Replay | None = None
    needs_descriptions: bool = False
    """Whether its templates fail on a function that has no description."""
    bare_starts: tuple[Pieces, ...] = ()
    """The beginnings by which a reply is a call even though it has no opening."""
    allows_parallel: bool = True
    markers: tuple[str, ...] = ()
    """The strings of this format that a tokenizer may hold as special tokens."""
    answer_tags: tuple[str, str] | None = None
    """The tags around an answer in words. They and the whitespace beside them are not content."""
    short_ids: bool = False
    """Whether the id of a call is nine letters or digits."""
    gap: str = ""
    """What the family usually writes in a gap, and between two calls."""
    result_role: str = "tool"
    """The role of a tool's result, if the template names none."""
    lists_bare_functions: bool = False
    """Whether the template gets each tool without OpenAI's `{"type", "function"}` around it."""

    @property
    def bracket(self) -> str:
        """What starts the array of calls after the opening, which may end with it already."""
        return "[" if self.in_array and not self.opening.endswith("[") else ""

    @property
    def list_end(self) -> str:
        """What follows the last of the calls that share one opening. Empty if each has its own."""
        return "]" if self.in_array else self.section_end

    @property
    def writes_json(self) -> bool:
        """Whether a call's arguments are JSON as the model writes them."""
        return not (self.xml or self.gemma_notation)


_JSON_HEAD: Final = ('{"name": ', QUOTED_NAME, ', "arguments": ')
_TAGS: Final = ("<tool_call>", "</tool_call>")

HERMES: Final = CallFormat(
    name="hermes",
    opening="<tool_call>",
    heads=(_JSON_HEAD,),
    tails=(("}", GAP, "</tool_call>"),),
    markers=_TAGS,
    gap="\n",
)
ERNIE: Final = replace(
    HERMES,
    name="ernie45",
    markers=(*_TAGS, "<response>", "</response>"),
    answer_tags=("<response>", "</response>"),
)
_QWEN_STYLE: Final = XmlStyle(
    before_key="<parameter=",
    after_key=">",
    before_value="",
    after_value="</parameter>",
    padding="\n",
)
QWEN_XML: Final = CallFormat(
    name="qwen3_xml",
    opening="<tool_call>",
    heads=(("<function=", NAME, ">\n"),),
    tails=(("</function>", GAP, "</tool_call>"),),
    xml=_QWEN_STYLE,
    markers=(*_TAGS, "<function=", "</function>", "<parameter=", "</parameter>"),
    gap="\n",
)
QWEN_CODER: Final = replace(
    QWEN_XML, name="qwen3_coder", xml=replace(_QWEN_STYLE, python_words=True)
)
GLM_45: Final = CallFormat(
    name="glm45",
    opening="<tool_call>",
    heads=((NAME,),),
    tails=(("</tool_call>",),),
    xml=XmlStyle(
        before_key="<arg_key>",
        after_key="</arg_key>",
        before_value="<arg_value>",
        after_value="</arg_value>",
        padding="",
    ),
    markers=(*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)
# Each call is an assistant's turn whose first line is the function's name. The first line of an
# answer in words is empty.
GLM_4: Final = CallFormat(
    name="glm4",
    opening="<|assistant|>",
    heads=((NAME, "\n"),),
    bare_starts=((NAME, "\n{"),),
    markers=("<|assistant|>",),
    answer_tags=("", ""),
    result_role="observation",
)
LLAMA: Final = CallFormat(
    name="llama3_json",
    opening="<|python_tag|>",
    heads=(
        ('{"name": ', QUOTED_NAME, ', "parameters": '),
        ('{"type": "function", "name": ', QUOTED_NAME, ', "parameters": '),
    ),
    tails=(("}",),),
    bare_starts=(('{"name": ', QUOTED_NAME), ('{"type": "function", "name": ', QUOTED_NAME)),
    allows_parallel=False,  # Its templates refuse to replay a turn that has several calls.
    markers=("<|python_tag|>",),
)
MISTRAL_ARRAY: Final = CallFormat(
    name="mistral_array",
    opening="[TOOL_CALLS]",
    heads=(_JSON_HEAD,),
    tails=(("}",), (', "id": "', CALL_ID, '"}')),
    in_array=True,
    markers=("[TOOL_CALLS]",),
    short_ids=True,
)
MISTRAL_ARGS: Final = CallFormat(
    name="mistral_args",
    opening="[TOOL_CALLS]",
    heads=((NAME, "[ARGS]", GAP), (NAME, "[CALL_ID]", GAP, CALL_ID, "[ARGS]", GAP)),
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    short_ids=True,
)
GRANITE: Final = CallFormat(
    name="granite",
    opening="<|tool_call|>",
    heads=(_JSON_HEAD,),
    tails=(("}",),),
    in_array=True,
    markers=("<|tool_call|>",),
)
PHI4_MINI: Final = replace(
    GRANITE,
    name="phi4_mini_json",
    heads=(_JSON_HEAD, ('{"name":', QUOTED_NAME, ',"arguments":')),
    closing="<|/tool_call|>",
    bare_starts=(('[{"name": ', QUOTED_NAME), ('[{"name":', QUOTED_NAME)),
    markers=("<|tool_call|>", "<|/tool_call|>"),
    result_role="tool_response",
    lists_bare_functions=True,
)
# vLLM's own template for Phi-4-mini teaches this one.
FUNCTOOLS: Final = replace(GRANITE, name="functools", opening="functools[", markers=())
_DEEPSEEK_CALL, _DEEPSEEK_END = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
_DEEPSEEK_SEPARATOR: Final = "<｜tool▁sep｜>"
_DEEPSEEK_SECTION: Final = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
DEEPSEEK_V31: Final = CallFormat(
    name="deepseek_v31",
    opening=_DEEPSEEK_SECTION[0],
    heads=((_DEEPSEEK_CALL, NAME, _DEEPSEEK_SEPARATOR),),
    tails=((_DEEPSEEK_END,),),
    section_end=_DEEPSEEK_SECTION[1],
    markers=(*_DEEPSEEK_SECTION, _DEEPSEEK_CALL, _DEEPSEEK_SEPARATOR, _DEEPSEEK_END),
    thinking_marks=THINK_TAGS,
    replay=Replay(thinking_key="reasoning_content"),
)
DEEPSEEK_V3: Final = replace(
    DEEPSEEK_V31,
    name="deepseek_v3",
    heads=((f"{_DEEPSEEK_CALL}function{_DEEPSEEK_SEPARATOR}", NAME, "\n```json", GAP),),
    tails=((GAP, f"```{_DEEPSEEK_END}"),),
    gap="\n",
)
_KIMI_CALL, _KIMI_END = "<|tool_call_begin|>", "<|tool_call_end|>"
_KIMI_ARGUMENTS: Final = "<|tool_call_argument_begin|>"
_KIMI_SECTION: Final = ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")
KIMI: Final = CallFormat(
    name="kimi_k2",
    opening=_KIMI_SECTION[0],
    heads=((_KIMI_CALL, GAP, "functions.", NAME, ":", CALL_NUMBER, GAP, _KIMI_ARGUMENTS, GAP),),
    tails=((GAP, _KIMI_END),),
    section_end=_KIMI_SECTION[1],
    markers=(*_KIMI_SECTION, _KIMI_CALL, _KIMI_ARGUMENTS, _KIMI_END),
    thinking_marks=THINK_TAGS,
    replay=Replay(thinking_key="reasoning_content", numbered_id="functions.{}:{}"),
)
GEMMA_4: Final = CallFormat(
    name="gemma4",
    opening="<|tool_call>",
    heads=(("call:", NAME),),
    tails=(("<tool_call|>",),),
    gemma_notation=True,
    markers=("<|tool_call>", "<tool_call|>", '<|"|>'),
    thinking_marks=("<|channel>thought\n", "<channel|>"),
    stop_tokens=("<turn|>", "<|tool_response>"),
    replay=Replay(thinking_key="reasoning_content", has_no_text_before_calls=True),
)
_NEXT_MESSAGE: Final = "<|end|><|start|>assistant"
_CONTENT_TYPES: Final = (" json", " <|constrain|>json", "<|constrain|>json", "")
# A call is a message to a function, which is named before or after the channel.
HARMONY: Final = CallFormat(
    name="harmony",
    opening=_NEXT_MESSAGE,
    heads=tuple(
        (before, NAME, f"{after}{content_type}<|message|>")
        for before, after in (
            ("to=functions.", "<|channel|>commentary"),
            ("<|channel|>commentary to=functions.", ""),
        )
        for content_type in _CONTENT_TYPES
    ),
    allows_parallel=False,  # `<|call|>` ends the reply.
    markers=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    headers=TextHeaders(
        answer="<|channel|>final<|message|>", preamble="<|channel|>commentary<|message|>"
    ),
    thinking_marks=("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
    stop_tokens=("<|return|>", "<|call|>"),
    replay=Replay(thinking_key="thinking", has_no_text_before_calls=True),
    needs_descriptions=True,
    gap=" ",
)
# These two belong to no family. They serve forced calls where a template teaches no known format.
PLAIN_ARRAY: Final = replace(GRANITE, name="plain_array", opening="", markers=())
PLAIN_ARGUMENTS: Final = CallFormat(name="plain_arguments", opening="", heads=((),))

FORMATS: Final = {
    format_.name: format_
    for format_ in (
        HERMES, ERNIE, QWEN_XML, QWEN_CODER, GLM_45, GLM_4, LLAMA, MISTRAL_ARRAY, MISTRAL_ARGS,
        GRANITE, PHI4_MINI, FUNCTOOLS, DEEPSEEK_V3, DEEPSEEK_V31, KIMI, GEMMA_4, HARMONY,
        PLAIN_ARRAY, PLAIN_ARGUMENTS,
    )
}  # fmt: skip
MARKERS: Final = frozenset(
    marker for format_ in FORMATS.values() if not format_.headers for marker in format_.markers
)
"""Every string that some format needs inside a turn, and that may be a special token.

Harmony's are not among them: they open and end turns, and other families have `<|end|>` too.
"""
