"""Grammars compiled by xgrammar."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import xgrammar

from fd_backends.contract import Ints
from fd_backends.guided.grammar import (
    Batcher,
    GrammarError,
    Matcher,
    UnsatisfiableError,
    Vocabulary,
)

_SOURCE_LOCATION = re.compile(r"\[[\d:]+\] \S+:\d+: ")
_LITERAL = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]')


class _Batcher:
    """The `Batcher` for xgrammar's matchers."""

    def __init__(self, threads: int) -> None:
        self._native = xgrammar.BatchGrammarMatcher(threads)

    def accept(self, matchers: Sequence[_Matcher], tokens: list[int]) -> list[bool]:
        """Advance each matcher past its token, and return whether each was allowed."""
        return self._native.batch_accept_token([matcher.native for matcher in matchers], tokens)

    def fill(self, matchers: Sequence[_Matcher], words: Ints, rows: list[int]) -> None:
        """Write each matcher's mask into its row of `words`."""
        natives = [matcher.native for matcher in matchers]
        self._native.batch_fill_next_token_bitmask(natives, words, rows)


class _Matcher:
    """The `Matcher` for a grammar that xgrammar has compiled."""

    new_batcher: Callable[[int], Batcher] = _Batcher

    def __init__(self, compiled: xgrammar.CompiledGrammar) -> None:
        self.native = xgrammar.GrammarMatcher(compiled)

    def accept(self, token: int) -> bool:
        """Advance past a token, and return whether the grammar allowed it."""
        return bool(self.native.accept_token(token))

    def fill(self, words: Ints) -> None:
        """Write the mask of the tokens that may come next."""
        self.native.fill_next_token_bitmask(words[None])


class Xgrammar:
    """Compiles constraints with xgrammar. Each method returns a factory of matchers."""

    name = "xgrammar"

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokens = xgrammar.TokenizerInfo(
            list(vocabulary.tokens),
            vocab_size=len(vocabulary.tokens),
            stop_token_ids=[vocabulary.end],
        )

    def json(self, schema: Any, max_whitespace: int) -> Callable[[], Matcher]:
        """Compile a JSON schema, with at most `max_whitespace` whitespace characters in a row."""
        source = json.dumps(schema, ensure_ascii=False)
        return self._compile(
            lambda c: c.compile_json_schema(source, max_whitespace_cnt=max_whitespace)
        )

    def regex(self, pattern: str) -> Callable[[], Matcher]:
        """Compile a pattern that the whole reply must match."""
        return self._compile(lambda c: c.compile_regex(pattern))

    def choice(self, choices: list[str]) -> Callable[[], Matcher]:
        """Compile a list of the replies that are allowed."""
        return self.format(
            {
                "type": "or",
                "elements": [{"type": "const_string", "value": text} for text in choices],
            }
        )

    def ebnf(self, source: str) -> Callable[[], Matcher]:
        """Compile an EBNF grammar that starts at the rule `root`."""
        return self._compile(
            lambda c: c.compile_grammar(_able_to_end(xgrammar.Grammar.from_ebnf(source)))
        )

    def format(self, format_: Any) -> Callable[[], Matcher]:
        """Compile the `format` of a structural tag."""
        source = json.dumps({"type": "structural_tag", "format": format_}, ensure_ascii=False)
        return self._compile(lambda c: c.compile_structural_tag(source))

    def _compile(
        self, how: Callable[[xgrammar.GrammarCompiler], xgrammar.CompiledGrammar]
    ) -> Callable[[], Matcher]:
        # Dynamic compilation leaves each state's token table until a reply first reaches it.
        compiler = xgrammar.GrammarCompiler(
            self._tokens, max_threads=1, cache_enabled=False, enable_dynamic_compilation=True
        )
        try:
            compiled = how(compiler)
        except (RuntimeError, ValueError, TypeError) as error:
            raise GrammarError(_SOURCE_LOCATION.sub("", str(error))) from error
        return lambda: _Matcher(compiled)


def _able_to_end(grammar: xgrammar.Grammar) -> xgrammar.Grammar:
    """Refuse a grammar such as `root ::= "a" root`, which compiles and which no text satisfies.

    xgrammar prints each rule as a flat choice of sequences. A rule can end once all the rules that
    one of its sequences needs can.
    """
    needs: list[tuple[str, set[str]]] = []
    for line in _LITERAL.sub("", str(grammar)).splitlines():
        name, _, body = line.partition(" ::= ")
        body = re.sub(r"\(=.*|[\w.-]+\{0, -?\d+\}", "", body)  # Look-aheads, and optional repeats.
        needs += [(name, set(re.findall(r"[\w.-]+", option))) for option in body.split("|")]
    waiting: dict[str, list[tuple[str, set[str]]]] = {name: [] for name, _ in needs}
    for option in needs:
        option[1].intersection_update([rule for rule in option[1] if rule in waiting])
        for rule in option[1]:
            waiting[rule].append(option)
    ending = [name for name, rules in needs if not rules]
    for rule in ending:
        for name, rules in waiting.pop(rule, ()):
            rules.discard(rule)
            if not rules:
                ending.append(name)
    if "root" in waiting:
        raise UnsatisfiableError("the rule `root` can never end")
    return grammar
