"""Translates a grammar that xgrammar has parsed into Lark rules for llguidance.

xgrammar sets no limit on the work and memory of a mask, and for an ambiguous grammar both explode.
llguidance does set one. Its lexer is greedy and never goes back, so each terminal here is a single
character, which keeps the grammar's language as it is.

The rules are read from xgrammar's serialized form. Its printed form loses a NUL in a string, and
the escape of a `^` that starts a class.
"""

from __future__ import annotations

import enum
import json
import re
from collections.abc import Iterator
from typing import Final

import xgrammar

from fd_backends.guided.grammar import GrammarError
from fd_backends.guided.lark.calls import literal

_SURROGATES: Final = range(0xD800, 0xE000)
_TOKENS: Final = "a rule that names tokens or substrings"


class _Kind(enum.IntEnum):
    """xgrammar's numbers for the kinds of expression."""

    STRING = 0
    CLASS = 1
    CLASS_STAR = 2
    EMPTY = 3
    RULE = 4
    SEQUENCE = 5
    CHOICES = 6
    DISPATCH = 7
    REPEAT = 8
    REGEX = 12


def to_lark(grammar: xgrammar.Grammar) -> str:
    """Return the Lark grammar that has the same language."""
    rules = _Rules(grammar, "r")
    return "\n".join([f"start: {rules.root}", *rules.lines()])


def _unsupported(what: str) -> GrammarError:
    return GrammarError(
        f"{what} needs xgrammar, whose memory has no bound; leave it out, or, if you trust the "
        "constraint, set guided_decoding_backend to xgrammar"
    )


class _Rules:
    """Writes one grammar's rules, under names that start with `prefix`."""

    def __init__(self, grammar: xgrammar.Grammar, prefix: str, *, in_json: bool = False) -> None:
        if found := re.search(r"^[\w.-]+\[(.*?)\] ::=", str(grammar), re.MULTILINE):
            raise _unsupported(f"the option `{found[1]}`")
        parsed = json.loads(grammar.serialize_json())
        self._data, self._starts = parsed["grammar_expr_data"], parsed["grammar_expr_indptr"]
        self._bodies = [rule[1] for rule in parsed["rules"]]
        self._prefix, self._in_json = prefix, in_json
        self.root = self._name(parsed["root_rule_id"])

    def lines(self) -> Iterator[str]:
        """Yield the definition of each rule."""
        for rule, body in enumerate(self._bodies):
            name, (kind, values) = self._name(rule), self._read(body)
            if kind == _Kind.DISPATCH:
                yield from self._dispatch(name, values)
            elif kind == _Kind.REGEX:
                pattern = xgrammar.Grammar.from_regex(bytes(values[1:]).decode())
                inner = _Rules(pattern, f"{name}_", in_json=bool(values[0]))
                yield from (f"{name}: {inner.root}", *inner.lines())
            elif kind == _Kind.CHOICES:
                yield f"{name}: {self._choices(rule)}"
            else:
                raise _unsupported(_TOKENS)

    def _name(self, rule: int) -> str:
        return f"{self._prefix}{rule}"

    def _read(self, expression: int) -> tuple[int, list[int]]:
        """Return an expression's kind and its values, which follow their count."""
        at = self._starts[expression]
        return self._data[at], self._data[at + 2 : at + 2 + self._data[at + 1]]

    def _text(self, expression: int) -> str:
        return bytes(self._read(expression)[1]).decode()

    def _options(self, rule: int) -> list[list[int]]:
        """Return a rule's sequences of expressions. Free text and patterns have none."""
        kind, values = self._read(self._bodies[rule])
        options = map(self._read, values if kind == _Kind.CHOICES else ())
        return [parts if kind == _Kind.SEQUENCE else [] for kind, parts in options]

    def _last_rule(self, sequence: list[int]) -> int | None:
        kind, values = self._read(sequence[-1]) if sequence else (None, [])
        return values[0] if kind == _Kind.RULE else None

    def _choices(self, rule: int) -> str:
        """A rule that ends with itself becomes a loop, whose cost does not grow with the text.

        It may do so through one other rule, which is how xgrammar writes `a ::= "x" a?`.
        """
        options = []
        for option in self._options(rule):
            last = self._last_rule(option)
            inner = [] if last is None or last == rule else self._options(last)
            leads_back = rule in map(self._last_rule, inner)
            options += [option[:-1] + one for one in inner] if leads_back else [option]
        loops = [option[:-1] for option in options if self._last_rule(option) == rule]
        ends = [option for option in options if self._last_rule(option) != rule]
        if loops and ends:
            return f"({self._any_of(loops)})* ({self._any_of(ends)})"
        return self._any_of(options)

    def _any_of(self, options: list[list[int]]) -> str:
        return " | ".join(" ".join(map(self._expression, option)) or '""' for option in options)

    def _expression(self, expression: int) -> str:
        kind, values = self._read(expression)
        match kind:
            case _Kind.STRING | _Kind.EMPTY:
                text = self._text(expression)
                text = json.dumps(text, ensure_ascii=False)[1:-1] if self._in_json else text
                return " ".join(map(literal, text)) or '""'
            case _Kind.CLASS | _Kind.CLASS_STAR:
                ranges = [*zip(values[1::2], values[2::2], strict=True)]
                members = _class(ranges, negated=bool(values[0]))
                members = rf"[{members}&&[^\x22\x5c\x00-\x1f]]" if self._in_json else members
                return f"/{members}/*" if kind == _Kind.CLASS_STAR else f"/{members}/"
            case _Kind.RULE:
                return self._name(values[0])
            case _Kind.REPEAT:
                rule, low, high = values
                return f"{self._name(rule)}{{{low},{'' if high < 0 else high}}}" if high else '""'
        raise _unsupported(_TOKENS)

    def _dispatch(self, name: str, values: list[int]) -> Iterator[str]:
        """Write free text in which each trigger starts its rule, and no excluded string occurs.

        There is a rule for each start of a trigger or excluded string. It stands for the texts that
        end with that start and with no longer one.
        """
        *pairs, loops, excludes = values
        triggers = dict(zip(map(self._text, pairs[::2]), map(self._name, pairs[1::2]), strict=True))
        words = {*triggers, *map(self._text, self._read(excludes)[1])}
        starts = dict.fromkeys(word[:size] for word in sorted(words) for size in range(len(word)))
        following: dict[str, set[str]] = {"": set()}
        for text in filter(None, [*starts, *words]):
            following.setdefault(text[:-1], set()).add(text[-1])
        states, names, options, ends = [""], {"": f"{name}_0"}, {"": ['""']}, list[str]()
        for state in states:  # The list grows meanwhile.
            suffixes = [state[at:] for at in range(len(state) + 1) if state[at:] in following]
            letters = sorted({letter for suffix in suffixes for letter in following[suffix]})
            others = _class([(ord(letter), ord(letter)) for letter in letters], negated=True)
            options[""].append(f"{names[state]} /{others}/")
            for letter in letters:
                step = f"{names[state]} {literal(letter)}"
                texts = [suffix + letter for suffix in suffixes if letter in following[suffix]]
                if (word := next((text for text in texts if text in words), None)) is None:
                    if texts[0] not in names:
                        states.append(texts[0])
                        names[texts[0]] = f"{name}_{len(names)}"
                    options.setdefault(texts[0], []).append(step)
                elif word in triggers:
                    (options[""] if loops else ends).append(f"{step} {triggers[word]}")
        yield f"{name}: {' | '.join([*names.values(), *ends])}"
        yield from (f"{names[state]}: {' | '.join(options[state])}" for state in states)


def _class(ranges: list[tuple[int, int]], *, negated: bool) -> str:
    """Write a class of Rust's patterns, which may neither be empty nor name a surrogate."""
    members = ""
    for low, high in ranges:
        low = _SURROGATES.stop if low in _SURROGATES else low
        high = _SURROGATES.start - 1 if high in _SURROGATES else high
        if low <= high:
            members += rf"\x{{{low:x}}}-\x{{{high:x}}}"
    if not members:
        members, negated = r"\s\S", not negated
    return f"[^{members}]" if negated else f"[{members}]"
