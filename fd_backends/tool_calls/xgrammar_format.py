"""Writes the rules for a reply's tool calls as the `format` of an xgrammar structural tag."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Final

from fd_backends.tool_calls.formats import GAP, SLOT_PATTERNS, Slot, with_name
from fd_backends.tool_calls.tools import CallRules

Format = dict[str, Any]

_MOST_BARE_CHARACTERS: Final = 1000


def is_slow_in_xgrammar(rules: CallRules) -> bool:
    """Tell whether compiling could take seconds, as each character of a bare start needs a rule."""
    return rules.allows_text and sum(map(len, rules.bare_starts())) > _MOST_BARE_CHARACTERS


def write_format(rules: CallRules, max_whitespace: int) -> Format:
    """Return the structural tag's format that allows exactly the replies that the rules allow."""
    opening, calls = rules.format.opening, _calls(rules, max_whitespace)
    if rules.allows_text:
        ending = calls if rules.parallel else _sequence(calls, GAP)
        anywhere = {"type": "dispatch", "rules": [[opening, ending]], "loop": rules.parallel}
        if not rules.format.bare_starts:
            return anywhere
        text = {"type": "grammar", "grammar": _first_text(rules.bare_starts(), opening)}
        before = {"type": "optional", "content": _sequence(text, opening)}
        return _any_of([text, _sequence(before, ending, *[anywhere] * rules.parallel)])
    lead = _sequence(GAP, opening) if opening else None
    first = {"type": "optional", "content": lead} if rules.format.bare_starts else lead
    more = [{"type": "star", "content": _sequence(lead, calls)}] * _repeats(rules)
    only_calls = _sequence(first, calls, *more, GAP)
    if rules.content_schema is None:
        return only_calls
    return _any_of([_schema(rules.content_schema, "json", max_whitespace), only_calls])


def _repeats(rules: CallRules) -> bool:
    return rules.parallel and not rules.format.in_array


def _calls(rules: CallRules, max_whitespace: int) -> Format:
    """All that follows one opening: a call, or an array of calls."""
    format_ = rules.format
    style = format_.xml.xgrammar_name if format_.xml else "json"
    each = (
        _sequence(
            _any_of(_sequence(*with_name(head, name)) for head in format_.heads),
            _schema(schema, style, max_whitespace),
        )
        for name, schema in rules.schemas.items()
    )
    tail = _any_of(_sequence(*tail) for tail in format_.tails)
    call = _sequence(GAP, _any_of(each), tail)
    if not format_.in_array:
        return call
    more = [{"type": "star", "content": _sequence(GAP, ",", call)}] * rules.parallel
    return _sequence(GAP, "[", call, *more, GAP, "]")


def _schema(schema: Any, style: str, max_whitespace: int) -> Format:
    options = {"style": style, "max_whitespace_cnt": max_whitespace}
    return {"type": "json_schema", "json_schema": schema, **options}


def _any_of(formats: Iterable[Format]) -> Format:
    return {"type": "or", "elements": [*formats]}


def _sequence(*parts: Format | str | Slot | None) -> Format:
    elements = [_element(part) for part in parts if part is not None]
    return {"type": "sequence", "elements": elements} if elements else _element("")


def _element(part: Format | str | Slot) -> Format:
    if isinstance(part, Slot):
        return {"type": "regex", "pattern": SLOT_PATTERNS[part]}
    return {"type": "const_string", "value": part} if isinstance(part, str) else part


def _first_text(starts: list[str], opening: str) -> str:
    """Write EBNF for text that does not hold the opening, and begins with none of `starts`.

    A structural tag cannot exclude a string only at the beginning. So this is an automaton with one
    rule for each state: `start` rules follow a trie of the starts, and `opening` rules count how
    much of the opening has just been written. Its first character occurs in it only once.
    """
    trie: list[dict[str, int]] = [{}]
    complete = set()
    for start in starts:
        node = 0
        for character in start:
            if character not in trie[node]:
                trie[node][character] = len(trie)
                trie.append({})
            node = trie[node][character]
        complete.add(node)

    def state(name: str, moves: dict[str, str | None]) -> str:
        """A character that moves to None is forbidden, and one with no move leads to `free`."""
        moves = {opening[0]: "opening1", **moves}
        options = [f'"{_escaped(key)}" {rule}' for key, rule in moves.items() if rule]
        others = f"[^{''.join(map(_escaped, moves))}] free"
        return f"{name} ::= " + " | ".join(['""', *options, others])

    rules = [
        "root ::= start0",
        f'free ::= [^{_escaped(opening[0])}]* ("" | "{opening[0]}" opening1)',
    ]
    for node, children in enumerate(trie):
        moves: dict[str, str | None] = {} if node else dict.fromkeys(" \n", "start0")
        moves |= {key: None if to in complete else f"start{to}" for key, to in children.items()}
        rules.append(state(f"start{node}", moves))
    for count in range(1, len(opening)):
        following = f"opening{count + 1}" if count + 1 < len(opening) else None
        rules.append(state(f"opening{count}", {opening[count]: following}))
    return "\n".join(rules)


def _escaped(character: str) -> str:
    return f"\\U{ord(character):08x}"
