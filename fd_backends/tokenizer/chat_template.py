"""Renders a conversation with a chat template, so that users' text stays text and none is lost."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, SupportsIndex

from fd_backends.contract import InvalidRequestError
from fd_backends.support import checks
from fd_backends.tokenizer.codec import Guard
from fd_backends.tokenizer.control_tokens import ControlTokenEscaper
from fd_backends.tokenizer.list_edits import without_list_edits
from fd_backends.tokenizer.markers import Markers
from fd_backends.tokenizer.messages import MAX_MESSAGES, checked_message, is_text_parts

Turn = dict[str, Any]

_TEMPLATE_ARGUMENTS: Final = (
    "tokenize", "conversation", "return_tensors", "return_dict", "add_generation_prompt",
    "continue_final_message",
)  # fmt: skip


class TemplateRefusalError(InvalidRequestError):
    """The chat template has raised an error for a conversation."""


class ChatPrompt(str):
    """A rendered conversation. It is the prompt's text, with what encoding and replying need."""

    guard: Guard | None = None
    """Which of the control tokens in it are only a user's text."""
    opens_reply: bool = True
    """Whether the reply starts a new text. Otherwise it continues the last message."""
    warnings: tuple[str, ...] = ()
    roles_left_out: frozenset[str] = frozenset()
    """The roles of the turns that the template does not show in full."""

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        """Return a part of the text. In a slice, a user's control tokens are still only text."""
        text = super().__getitem__(key)
        if not (self.guard and isinstance(key, slice) and key.step is None):
            return text
        part, start = ChatPrompt(text), key.indices(len(self))[0]
        literals = {at for at in range(len(text)) if start + at in self.guard.literals}
        part.guard = self.guard._replace(literals=literals)
        return part


def render_chat(
    loaded: Any,
    messages: Sequence[Mapping[str, Any]],
    *,
    add_generation_prompt: bool,
    continue_final_message: bool,
    options: Mapping[str, Any],
    escaper: ControlTokenEscaper | None,
) -> ChatPrompt:
    """Do the work of `Tokenizer.render_chat` with the transformers tokenizer `loaded`."""
    if not (options.get("chat_template") or loaded.chat_template):
        raise InvalidRequestError(
            "messages",
            "this model has no chat template; give it a plain prompt (--raw, or `generate`)",
        )
    if taken := options.keys() & _TEMPLATE_ARGUMENTS:
        names = ", ".join(sorted(taken))
        raise InvalidRequestError("chat_template_kwargs", f"may not hold {names}")
    if not (given := checks.items("messages", messages, MAX_MESSAGES)):
        raise InvalidRequestError("messages", "is empty")

    if escaper:
        own = {"chat_template": options.get("chat_template"), **loaded.special_tokens_map}
        options = {
            name: value
            if isinstance(value, str) and value == own.get(name)
            else escaper.escape(value)
            for name, value in options.items()
        }

    source = options.get("chat_template") or loaded.chat_template
    if isinstance(source, str) and (rewritten := without_list_edits(source)) != source:
        options = {**options, "chat_template": rewritten}

    def render(turns: list[Turn], continues: bool = False) -> str:
        try:
            text = loaded.apply_chat_template(
                turns,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continues,
                **options,
            )
        except Exception as error:  # A template may raise anything.
            problem = f"the chat template refused them: {error}"
            raise TemplateRefusalError("messages", problem) from error
        return str(text)

    turns, dropped = _choose_turns(given, render)
    if escaper:
        escaped = [*map(escaper.escape_turn, turns)]
        text, guard = escaper.restore(render(escaped, continue_final_message))
        prompt = ChatPrompt(text)
        prompt.guard = guard
    else:
        prompt = ChatPrompt(render(turns, continue_final_message))
    prompt.opens_reply = not continue_final_message
    prompt.roles_left_out = frozenset(turns[at]["role"] for at in dropped)
    if dropped:
        names = ", ".join(f"messages[{at}] ({turns[at]['role']!r:.40})" for at in dropped[:5])
        more = f" and {len(dropped) - 5:,} more" if len(dropped) > 5 else ""
        prompt.warnings = (f"the model's chat template leaves out all or part of {names}{more}",)
    return prompt


# Whether the template shows every turn


def _choose_turns(
    given: Sequence[Any], render: Callable[[list[Turn]], str]
) -> tuple[list[Turn], list[int]]:
    """Return the turns to render, and the numbers of those that the template leaves out.

    Content may be a list of text parts, or None. A template that understands those forms gets them
    as they are. One that would fail, or print them as Python values, gets plain strings.
    """
    plain, markers = [checked_message(message) for message in given], Markers()
    extra_key = len(plain)  # The number of a marker that shows only if a whole part is printed.

    def trial(turns: list[Turn]) -> tuple[str, list[int]] | None:
        marked = [_marked(turn, markers[at], markers[extra_key]) for at, turn in enumerate(turns)]
        try:
            text = render([turn for turn, _ in marked])
        except InvalidRequestError:
            return None
        shown = markers.found_in(text)
        missing = [at for at, (_, count) in enumerate(marked) if shown[at] < count]
        return None if extra_key in shown else (text, missing)

    as_strings = trial(plain)
    turns = [dict(message) for message in given]
    if any(not isinstance(turn.get("content"), str) for turn in turns):
        unchanged = trial(turns)
        if unchanged and not (
            as_strings
            and (
                len(unchanged[1]) > len(as_strings[1])
                or unchanged[0].count("None") > as_strings[0].count("None")
            )
        ):
            return turns, unchanged[1]
    return plain, as_strings[1] if as_strings else []


def _marked(turn: Turn, marker: str, extra_key: str) -> tuple[Turn, int]:
    """A copy of a turn with a marker in its content and in each call, and how many that makes."""
    calls, content, turn = turn.get("tool_calls"), turn.get("content"), dict(turn)
    if is_text_parts(content) and content:
        last = {**content[-1], "text": content[-1]["text"] + marker, extra_key: ""}
        turn["content"] = [*content[:-1], last]
    elif isinstance(content, Mapping) and content:
        turn["content"] = {**content, marker: ""}
    elif content:
        turn["content"] = [*content, marker] if isinstance(content, list) else f"{content}{marker}"
    if not (isinstance(calls, list) and all(isinstance(call, Mapping) for call in calls)):
        return turn, int(bool(content))

    def named(call: Mapping[str, Any]) -> dict[str, Any]:
        if isinstance(function := call.get("function"), Mapping):
            marked, name = {**call, "function": named(function)}, f".{function.get('name')}:"
            # Kimi's template shows only the id, with the name in it.
            if name in str(call.get("id")):
                marked["id"] = f"{call['id']}{marker}"
            return marked
        return {**call, "name": f"{call.get('name')}{marker}"}

    return turn | {"tool_calls": [*map(named, calls)]}, bool(content) + len(calls)
