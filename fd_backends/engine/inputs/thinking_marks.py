"""Finds the marks with which a model opens and ends its thinking."""

from __future__ import annotations

from fd_backends.contract import ConfigError
from fd_backends.engine.options import EngineOptions
from fd_backends.sampling.channels import Channels
from fd_backends.sampling.thinking import Mark, ThinkingMarks
from fd_backends.tokenizer import Tokenizer
from fd_backends.tool_calls import formats
from fd_backends.tool_calls.formats import CallFormat


def format_in_vocabulary(tokenizer: Tokenizer) -> CallFormat | None:
    """Return the format with thinking marks and stop tokens of its own that the model has."""
    for format_ in (formats.HARMONY, formats.GEMMA_4):
        if None not in map(tokenizer.token_id, (*format_.markers, *format_.stop_tokens)):
            return format_
    return None


def find_thinking_marks(tokenizer: Tokenizer, options: EngineOptions) -> ThinkingMarks:
    """Return the marks that the options name, or else the model's usual ones.

    Those are its format's, or `<think>` and `</think>`. A model uses one of these two if that is
    one of its tokens, or if its chat template has either.
    """
    loaded, table, own = tokenizer.loaded, tokenizer.table, format_in_vocabulary(tokenizer)
    template = "" if loaded is None else str(loaded.chat_template)
    is_used = bool(own) or "<think>" in template or "</think>" in template
    usual_start, usual_end = (own and own.thinking_marks) or formats.THINK_TAGS

    def find(option: str, usual: str) -> Mark | None:
        named = getattr(options, option)
        text, mark = usual if named is None else named, None
        if (id_ := tokenizer.token_id(text)) is not None:
            return Mark(table.pieces[id_], id_)
        text = text if named is None else text.strip()
        if (named is not None or is_used) and text:
            mark = Mark.in_pieces(text.encode(), table.pieces)
        if mark is None and named is not None:
            raise ConfigError(f"{option}={named!r} cannot be written with this model's tokens")
        return mark

    start, end = find("reasoning_start", usual_start), find("reasoning_end", usual_end)
    return ThinkingMarks(start=start, end=end, pieces=table.pieces)


def find_channels(tokenizer: Tokenizer, marks: ThinkingMarks) -> Channels | None:
    """Return the headers of a model that writes harmony, unless the options name other marks."""
    format_ = formats.HARMONY
    texts = tuple(mark.text.decode(errors="replace") for mark in (marks.start, marks.end) if mark)
    if format_in_vocabulary(tokenizer) is not format_ or texts != format_.thinking_marks:
        return None
    assert format_.headers

    def first_and_later(header: str) -> list[Mark]:
        spelled = (header, format_.opening + header)
        return [*filter(None, (Mark.in_pieces(text.encode(), marks.pieces) for text in spelled))]

    names = ("start", "channel", "message", "end")
    return Channels(
        to_thinking=first_and_later(texts[0]),
        to_answer=first_and_later(format_.headers.answer),
        **{name: tokenizer.token_id(f"<|{name}|>") or 0 for name in names},
    )
