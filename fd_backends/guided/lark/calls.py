"""Writes the rules for a reply's tool calls in llguidance's Lark dialect.

llguidance's lexer is greedy and never goes back. Each stretch of fixed text is therefore one
terminal, together with the gap before it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping

from fd_backends.tool_calls.formats import GAP, QUOTED_NAME, SLOT_PATTERNS, Pieces, Slot, with_name
from fd_backends.tool_calls.tools import CallRules


def write_lark(rules: CallRules, arguments: Mapping[str, str], content: str | None) -> list[str]:
    """Return the grammar's lines, given the expressions for each function's arguments.

    XML arguments start after the "<" of their first tag, and end with that of the tag after them.
    `content` is the expression for the rules' `content_schema`.
    """
    reply = _messages if rules.format.headers else _reply
    return [*reply(rules, content), *_calls(rules, arguments)]


def _messages(rules: CallRules, content: str | None) -> list[str]:
    """A reply whose text has a header too. It is a call or an answer, perhaps after a preamble."""
    format_ = rules.format
    assert format_.headers
    answer, preamble = literal(format_.headers.answer), literal(format_.headers.preamble)
    if not rules.allows_text:
        return [f"start: calls | {answer} {content}" if content else "start: calls"]
    return [
        "start: PREAMBLE? (calls | ANSWER)",
        f"WORDS: ANY & ~(ANY ({' | '.join(map(literal, format_.markers))}) ANY)",
        f"PREAMBLE: {preamble} WORDS {literal(format_.opening)}",
        f"ANSWER: {answer} WORDS",
    ]


def _reply(rules: CallRules, content: str | None) -> list[str]:
    format_, lines = rules.format, [r"TRAILING: /[ \n]{1,4}/"]
    if not rules.allows_text:
        first = more = ""
        if format_.opening:
            lines.append(f"OPENING: {terminal((GAP, format_.opening))}")
            first = "OPENING?" if format_.bare_starts else "OPENING"
            more = "(OPENING calls)*" if rules.parallel and not format_.list_end else ""
        instead = f" | {content}" if content else ""
        return [f"start: {first} calls {more} TRAILING?{instead}", *lines]
    opening = terminal((format_.opening,))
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


def _calls(rules: CallRules, arguments: Mapping[str, str]) -> list[str]:
    """Define `calls`, which is all that follows one opening: a call, or a list of calls."""
    format_, lines = rules.format, []
    before_xml, tails = (GAP, "<") if format_.xml else (), format_.tails
    if format_.xml:
        tails = tuple((str(first).removeprefix("<"), *rest) for first, *rest in tails)
    if any(tails):
        lines.append(f"TAIL: {_any_of(tails)}")
    # JSON content may begin as a call does, so both must be cut into the same terminals.
    is_like_content = (
        rules.content_schema is not None and format_.bare_starts and QUOTED_NAME in format_.heads[0]
    )

    def define(rule: str, mark: str) -> None:
        """Define a rule for one call, with the array's bracket or comma that stands before it."""
        options, before = [], (GAP, mark) if mark else ()
        for number, (name, expression) in enumerate(arguments.items()):
            heads, head = [with_name(one, name) for one in format_.heads if one], ""
            if is_like_content:
                start = "TRAILING?" + f" {literal(mark)} TRAILING?" * bool(mark)
                head = f"{start} ({' | '.join(map(_as_json_tokens, heads))})"
            elif heads:
                head = f"{rule.upper()}_{number}"
                spellings = ((*before, GAP, *one, *before_xml) for one in heads)
                lines.append(f"{head}: {_any_of(spellings)}")
            options.append(f"{head} {expression}")
        lines.append(f"{rule}: ({' | '.join(options)})" + " TAIL" * any(tails))

    define("call", format_.bracket)
    if not format_.list_end:
        return [*lines, "calls: call"]
    if rules.parallel:
        define("next_call", "," if format_.in_array else "")
    marks = {"END": format_.list_end, "CLOSING": format_.closing}
    lines += [f"{name}: {terminal((GAP, text))}" for name, text in marks.items() if text]
    closing = "CLOSING?" * bool(format_.closing)
    return [*lines, f"calls: call {'next_call*' * rules.parallel} END {closing}"]


def _as_json_tokens(pieces: Pieces) -> str:
    return " ".join(map(literal, re.findall(r'"(?:\\.|[^"\\])*"|.', "".join(map(str, pieces)))))


def _any_of(options: Iterable[Pieces]) -> str:
    return " | ".join(map(terminal, options))


def terminal(pieces: Pieces) -> str:
    """Write a stretch of a call's text as the definition of a terminal."""
    return " ".join(
        f"/{SLOT_PATTERNS[piece]}/" if isinstance(piece, Slot) else literal(piece)
        for piece in pieces
    )


def literal(text: str) -> str:
    """Write a text as a Lark string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
