"""Grammars compiled by xgrammar."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

# Beside an older torch, importing xgrammar would compile an extension that it never uses.
os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")

import xgrammar

from fd_backends.contract import Ints
from fd_backends.guided.engines.prepared import GrammarSource
from fd_backends.guided.grammar import (
    Batcher,
    GrammarError,
    Matcher,
    UnsatisfiableError,
    Vocabulary,
)
from fd_backends.guided.lark.from_ebnf import to_lark
from fd_backends.guided.schema.literals import LongEnums, trie
from fd_backends.guided.schema.tightening import tightened_for_xgrammar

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

    def roll_back(self, count: int) -> None:
        """Undo the last `count` tokens."""
        self.native.rollback(count)

    def fill(self, words: Ints) -> None:
        """Write the mask of the tokens that may come next."""
        self.native.fill_next_token_bitmask(words[None])


class Xgrammar:
    """Writes each kind of constraint as a source for xgrammar, and compiles those sources."""

    name = "xgrammar"

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokens = xgrammar.TokenizerInfo(
            list(vocabulary.tokens),
            vocab_size=len(vocabulary.tokens),
            stop_token_ids=[vocabulary.end],
        )

    def json(self, schema: Any, max_whitespace: int) -> GrammarSource:
        """Write the source for a JSON schema, with runs of whitespace up to `max_whitespace`."""
        return _with_tries(
            lambda change: GrammarSource("json_schema", _dumps(change(schema)), max_whitespace)
        )

    def regex(self, pattern: str) -> GrammarSource:
        """Write the source for a pattern that the whole reply must match."""
        return GrammarSource("regex", pattern)

    def choice(self, choices: list[str]) -> GrammarSource:
        """Write the source for a list of the replies that are allowed."""
        return GrammarSource("ebnf", trie("root", choices))

    def ebnf(self, text: str) -> GrammarSource:
        """Write the source for an EBNF grammar that starts at the rule `root`."""
        with _as_grammar_errors():
            _require_an_end(xgrammar.Grammar.from_ebnf(text))
        return GrammarSource("ebnf", text)

    def format(self, format_: Any) -> GrammarSource:
        """Write the source for the `format` of a structural tag."""
        return _with_tries(
            lambda change: GrammarSource("structural_tag", _dumps(_map_schemas(format_, change)))
        )

    def as_lark(self, source: GrammarSource) -> GrammarSource:
        """Translate one of these sources for llguidance."""
        with _as_grammar_errors():
            return GrammarSource("lark", to_lark(_parse(source)))

    def compile(self, source: GrammarSource, *, after_space: bool = False) -> Callable[[], Matcher]:
        """Compile a source into a factory of matchers. `after_space` puts one space before it."""
        # Dynamic compilation leaves each state's token table until a reply first reaches it.
        compiler = xgrammar.GrammarCompiler(
            self._tokens, max_threads=1, cache_enabled=False, enable_dynamic_compilation=True
        )
        with _as_grammar_errors():
            if source.form == "structural_tag":  # The compiler looks up the tokens that it names.
                compiled = compiler.compile_structural_tag(_tag(source.text, after_space))
            elif after_space:
                space = xgrammar.Grammar.from_ebnf('root ::= " "')
                compiled = compiler.compile_grammar(xgrammar.Grammar.concat(space, _parse(source)))
            else:
                compiled = compiler.compile_grammar(_parse(source))
        return lambda: _Matcher(compiled)


@contextlib.contextmanager
def _as_grammar_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError) as error:
        raise GrammarError(_SOURCE_LOCATION.sub("", str(error))) from error


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _tag(format_: str, after_space: bool = False) -> str:
    if after_space:
        space = _dumps({"type": "const_string", "value": " "})
        format_ = f'{{"type": "sequence", "elements": [{space}, {format_}]}}'
    return f'{{"type": "structural_tag", "format": {format_}}}'


def _parse(source: GrammarSource) -> xgrammar.Grammar:
    if source.form == "json_schema":
        return xgrammar.Grammar.from_json_schema(
            source.text, max_whitespace_cnt=source.max_whitespace
        )
    if source.form == "regex":
        return xgrammar.Grammar.from_regex(source.text)
    if source.form == "structural_tag":
        return xgrammar.Grammar.from_structural_tag(_tag(source.text))
    return xgrammar.Grammar.from_ebnf(source.text)


def _map_schemas(node: Any, change: Callable[[Any], Any]) -> Any:
    """Copy a structural tag's format, with `change` applied to each JSON schema in it."""
    if isinstance(node, list):
        return [_map_schemas(child, change) for child in node]
    if not isinstance(node, dict):
        return node
    return {
        key: change(child) if key == "json_schema" else _map_schemas(child, change)
        for key, child in node.items()
    }


def _with_tries(write: Callable[[Callable[[Any], Any]], GrammarSource]) -> GrammarSource:
    """Return the source that `write` makes of tightened schemas, with a trie for each long enum."""
    enums = LongEnums()
    source = write(lambda schema: enums.take_out(tightened_for_xgrammar(schema)))
    if not enums.values:
        return source
    with _as_grammar_errors():
        ebnf = enums.put_back(str(_parse(source)))
    return GrammarSource("ebnf", ebnf) if ebnf else write(tightened_for_xgrammar)


def _require_an_end(grammar: xgrammar.Grammar) -> None:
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
