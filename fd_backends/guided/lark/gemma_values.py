"""Gemma 4's notation for arguments, in Lark. `tool_calls.gemma_arguments` reads what it allows.

llguidance's lexer is greedy and never goes back, so a string is one terminal with both of its
marks, and a key is one with its colon.
"""

from __future__ import annotations

import json
from typing import Any

from fd_backends.guided.lark.calls import literal
from fd_backends.guided.lark.json_values import JsonRules, Notation, Spelling
from fd_backends.tool_calls.gemma_arguments import NULLS, QUOTE, may_be_bare

_QUOTE = literal(QUOTE)
_UNLISTED_KEY = r"/[^\s:,{}\[\]<]([^:,{}\[\]<]*[^\s:,{}\[\]<])?/"


def gemma_notation(rules: JsonRules) -> Notation:
    """Add the rules for any value in this notation, and return the notation."""

    def quoted(text: str) -> str:
        return rules.terminal(f"{_QUOTE} ((({text}) {_QUOTE}) & ~(ANY {_QUOTE} /(?s:.+)/))")

    def key(name: str) -> str:
        spellings = [f"{name}:"] * may_be_bare(name) + [f"{QUOTE}{name}{QUOTE}:"]
        return rules.terminal(" | ".join(map(literal, spellings)))

    def other_key(text: str) -> str:
        return rules.terminal(f'(({text}) & {_UNLISTED_KEY}) ":"')

    words = " | ".join(map(literal, ("true", "false", *NULLS)))
    rules.lines += [
        f"gemma_any: {quoted('ANY')} | NUMBER | {words} | gemma_array | gemma_object",
        'gemma_array: "[" WS? (gemma_any (WS? "," WS? gemma_any)* WS?)? "]"',
        f"gemma_member: {other_key('ANY')} WS? gemma_any",
        'gemma_object: "{" WS? (gemma_member (WS? "," WS? gemma_member)* WS?)? "}"',
    ]
    return Notation(
        members=Spelling(
            separator='WS? "," WS?',
            key=key,
            other_key=other_key,
            value=lambda node: (value := rules.value(node)) and f"WS? {value}",
        ),
        any_value="gemma_any",
        spellings=_spellings,
        string=lambda node: quoted(rules.unquoted_string(node)),
    )


def _spellings(value: Any) -> list[str]:
    if isinstance(value, str):
        return [] if QUOTE in value else [f"{QUOTE}{value}{QUOTE}"]
    return [*NULLS] if value is None else [json.dumps(value)]
