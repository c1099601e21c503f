"""Patterns as users write them, for Python or JavaScript, in the Rust dialect of llguidance."""

from __future__ import annotations

from typing import Final

import regex  # `re` has possessive repeats only from Python 3.11.

# Dialects disagree on whether these classes reach past ASCII. Each takes what both readings allow.
_ESCAPES: Final = {
    r"\d": "[0-9]",
    r"\w": "[0-9A-Za-z_]",
    r"\D": r"\P{Nd}",
    r"\W": r"[^\p{L}\p{N}\p{M}\p{Pc}]",
    r"\<": "<",
    r"\>": ">",
    r"\Z": "$",
}
# A negated class must leave out whatever either reading puts into these.
_IN_A_NEGATED_CLASS: Final = _ESCAPES | {
    r"\d": r"\p{Nd}",
    r"\w": r"\p{Alphabetic}\p{M}\p{N}\p{Pc}\p{Join_Control}",
}
_ESCAPE: Final = r"\\[pPux]\{[^}]*\}|\\."
_OUTSIDE: Final = regex.compile(
    rf"{_ESCAPE}|\[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*+\]|\{{(?:\d+,?\d*|,\d+)\}}|[{{}}]", regex.DOTALL
)
_INSIDE: Final = regex.compile(rf"(?:\\[dwDW]-)|{_ESCAPE}|\[:\w+:\]|\[|&&|~~", regex.DOTALL)
_PIECE: Final = regex.compile(f"{_OUTSIDE.pattern}|.", regex.DOTALL)
_ANY_TEXT: Final = "(?s:.*)"


def to_rust(pattern: str) -> str:
    """Translate a Python or JavaScript pattern into the Rust dialect that llguidance reads."""
    return _OUTSIDE.sub(_outside_a_class, pattern)


def to_whole_match(pattern: str) -> str:
    """Return the Rust pattern that a whole text matches if it holds a match of `pattern`."""
    branches, depth = [list[str]()], 0
    for piece in _PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    for pieces in branches:
        pieces[:1] = [] if pieces[:1] in (["^"], [r"\A"]) else [_ANY_TEXT, *pieces[:1]]
        pieces[-1:] = [] if pieces[-1:] in (["$"], [r"\Z"]) else [*pieces[-1:], _ANY_TEXT]
    return to_rust("|".join(map("".join, branches)))


def _outside_a_class(found: regex.Match[str]) -> str:
    text = found[0]
    if text in ("{", "}"):
        return "\\" + text
    if text.startswith("["):
        is_negated = text.startswith("[^")
        return "[" + _INSIDE.sub(lambda part: _inside_a_class(part[0], is_negated), text[1:])
    return "{0" + text[1:] if text.startswith("{,") else _ESCAPES.get(text, text)


def _inside_a_class(text: str, is_negated: bool) -> str:
    if is_negated and text.startswith("[:"):  # Only in Rust are these classes ASCII alone.
        return text + r"[^\x00-\x7F]"
    escapes = _IN_A_NEGATED_CLASS if is_negated else _ESCAPES
    if text in ("[", "&&", "~~"):  # Rust nests classes, and has operators on them.
        return "\\" + text[0]
    return escapes[text[:2]] + r"\-" if text[2:] == "-" else escapes.get(text, text)
