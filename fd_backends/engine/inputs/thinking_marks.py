"""Finds the marks with which a model opens and ends its thinking."""

from __future__ import annotations

from fd_backends.contract import ConfigError
from fd_backends.engine.options import EngineOptions
from fd_backends.sampling.thinking import Mark, ThinkingMarks
from fd_backends.tokenizer import Tokenizer


def find_thinking_marks(tokenizer: Tokenizer, options: EngineOptions) -> ThinkingMarks:
    """Return the marks that the options name, or else `<think>` and `</think>` if it uses those.

    A model uses a usual mark if that is one of its tokens, or if its chat template has either.
    """
    loaded, table = tokenizer.loaded, tokenizer.table
    template = "" if loaded is None else str(loaded.chat_template)
    in_template = "<think>" in template or "</think>" in template

    def find(option: str, usual: str) -> Mark | None:
        named = getattr(options, option)
        text, mark = usual if named is None else named, None
        id_ = None if loaded is None else loaded.backend_tokenizer.token_to_id(text)
        if id_ is not None and id_ < table.size:
            return Mark(table.pieces[id_], id_)
        if (named is not None or in_template) and text.strip():
            mark = Mark.in_pieces(text.strip().encode(), table.pieces)
        if mark is None and named is not None:
            raise ConfigError(f"{option}={named!r} cannot be written with this model's tokens")
        return mark

    start, end = find("reasoning_start", "<think>"), find("reasoning_end", "</think>")
    return ThinkingMarks(start=start, end=end, pieces=table.pieces)
