"""Writes the rules for a reply's tool calls in llguidance's Lark dialect.

llguidance's lexer is greedy and never goes back. Each stretch of fixed text is therefore one
terminal, together with the gap before it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import Any

from fd_backends.tool_calls.formats import GAP, SLOT_PATTERNS, Pieces, Slot, with_name
from fd_backends.tool_calls.tools import CallRules


def fits_lark(rules: CallRules) -> bool:
    """Tell whether `write_lark` can express these rules.

    llguidance has no XML arguments, and its lexer cannot tell JSON content from a bare call.
    """
    competes = rules.content_schema is not None and rules.format.bare_starts
    return not (rules.format.xml or competes)


def write_lark(rules: CallRules, write_json: Callable[[Any], str]) -> list[str]:
    """Return the grammar's lines. `write_json` makes the expression for a JSON schema."""
    return [*_reply(rules, write_json), *_calls(rules, write_json)]


def _reply(rules: CallRules, write_json: Callable[[Any], str]) -> list[str]:
    format_, lines = rules.format, [r"TRAILING: /[ \n]{1,4}/"]
    if not rules.allows_text:
        first = more = ""
        if format_.opening:
            lines.append(f"OPENING: {_terminal((GAP, format_.opening))}")
            first = "OPENING?" if format_.bare_starts else "OPENING"
            more = "(OPENING calls)*" if rules.parallel and not format_.in_array else ""
        content = "" if rules.content_schema is None else f" | {write_json(rules.content_schema)}"
        return [f"start: {first} calls {more} TRAILING?{content}", *lines]
    opening = _terminal((format_.opening,))
    lines += ["TEXT: /(?s:.*)/", f"opening[lazy]: TEXT {opening}"]
    more = " (opening calls)* TEXT" if rules.parallel else " TRAILING?"
    if not format_.bare_starts:
        return [f"start: TEXT | opening calls{more}", *lines]
    return [
        f"start: FIRST_TEXT | first_opening? calls{more}",
        rf"BARE: /[ \n]*/ ({_any_of((start,) for start in rules.bare_starts())}) TEXT",
        "FIRST_TEXT: TEXT & ~BARE",
        f"first_opening[lazy]: FIRST_TEXT {opening}",
        *lines,
    ]


def _calls(rules: CallRules, write_json: Callable[[Any], str]) -> list[str]:
    """Define `calls`, which is all that follows one opening: a call, or an array of calls."""
    format_, lines, options = rules.format, [], []
    for number, (name, schema) in enumerate(rules.schemas.items()):
        heads = _any_of((GAP, *with_name(head, name)) for head in format_.heads)
        if any(format_.heads):
            lines.append(f"HEAD_{number}: {heads}")
        options.append(f"HEAD_{number} " * any(format_.heads) + write_json(schema))
    if any(format_.tails):
        lines.append(f"TAIL: {_any_of(format_.tails)}")
    lines.append(f"call: ({' | '.join(options)})" + " TAIL" * any(format_.tails))
    if not format_.in_array:
        return [*lines, "calls: call"]
    for terminal, text in (("BEGIN", "["), ("COMMA", ","), ("END", "]")):
        lines.append(f"{terminal}: {_terminal((GAP, text))}")
    return [*lines, f"calls: BEGIN call {'(COMMA call)*' * rules.parallel} END"]


def _any_of(options: Iterable[Pieces]) -> str:
    return " | ".join(map(_terminal, options))


def _terminal(pieces: Pieces) -> str:
    return " ".join(
        f"/{SLOT_PATTERNS[piece]}/"
        if isinstance(piece, Slot)
        else json.dumps(piece, ensure_ascii=False).replace("\x7f", "\\u007f")
        for piece in pieces
    )
