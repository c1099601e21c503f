"""Grammars compiled by llguidance. Every constraint reaches it in its Lark dialect."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, Final

import llguidance
import llguidance.numpy

from fd_backends.contract import Ints
from fd_backends.guided.engines.prepared import GrammarSource
from fd_backends.guided.grammar import (
    Batcher,
    GrammarError,
    Matcher,
    UnsatisfiableError,
    Vocabulary,
)
from fd_backends.guided.lark.calls import literal
from fd_backends.guided.schema.patterns import to_rust

# Where a grammar forces some text, llguidance would allow only one way to tokenize it.
_HEADER: Final = '%llguidance {"no_forcing": true}\n'
_SPACE: Final = r"[\x20\x0A\x0D\x09]"
BOUNDS_WHITESPACE: Final = tuple(map(int, version("llguidance").split(".")[:2])) >= (1, 9)
"""vLLM pins an older llguidance, which repeats a `whitespace_pattern` without end. There, JSON has
whitespace only around its commas and colons, so that `max_whitespace` still holds."""


class _Tokens:
    """Presents a vocabulary in the form that `llguidance.TokenizerWrapper` expects.

    A first byte of 0xFF marks a special token.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        tokens = vocabulary.tokens
        self.eos_token_id = vocabulary.end
        self.special_token_ids = [id_ for id_, token in enumerate(tokens) if not token]
        self.tokens = [token or b"\xff<[%d]>" % id_ for id_, token in enumerate(tokens)]
        self._tokenize = vocabulary.tokenize

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenize(text)


class _Batcher:
    """The `Batcher` for llguidance's matchers."""

    def __init__(self, threads: int) -> None:
        self._executor = llguidance.LLExecutor(threads)

    def accept(self, matchers: Sequence[_Matcher], tokens: list[int]) -> list[bool]:
        """Advance each matcher past its token, and return whether each was allowed."""
        natives = [matcher.native for matcher in matchers]
        return self._executor.consume_token_par([*zip(natives, tokens, strict=True)])

    def fill(self, matchers: Sequence[_Matcher], words: Ints, rows: list[int]) -> None:
        """Write each matcher's mask into its row of `words`."""
        natives = [matcher.native for matcher in matchers]
        pairs = [*zip(natives, rows, strict=True)]
        llguidance.numpy.fill_next_token_bitmask_par(self._executor, pairs, words)
        for native in filter(llguidance.LLMatcher.is_error, natives):
            raise _error(native)


class _Matcher:
    """The `Matcher` for a grammar that llguidance has compiled."""

    new_batcher: Callable[[int], Batcher] = _Batcher

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self.native = matcher

    def accept(self, token: int) -> bool:
        """Advance past a token, and return whether the grammar allowed it."""
        return self.native.consume_token(token)

    def roll_back(self, count: int) -> None:
        """Undo the last `count` tokens."""
        self.native.rollback(count)
        if self.native.is_error():
            raise _error(self.native)

    def fill(self, words: Ints) -> None:
        """Write the mask of the tokens that may come next."""
        llguidance.numpy.fill_next_token_bitmask(self.native, words[None])
        if self.native.is_error():  # Its mask then looks like a normal end.
            raise _error(self.native)


class Guidance:
    """Writes each kind of constraint as a source for llguidance, and compiles those sources."""

    name = "guidance"

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(_Tokens(vocabulary)), n_vocab=len(vocabulary.tokens)
        )
        self._limits = llguidance.LLParserLimits(
            verbose_errors=False,
            max_items_in_row=100_000,
            step_max_items=2_000_000,
            initial_lexer_fuel=20_000_000,
            max_lexer_states=1_000_000,
        )

    def json(self, schema: Any, max_whitespace: int) -> GrammarSource:
        """Write the source for a JSON schema, with runs of whitespace up to `max_whitespace`."""
        return _source(f"start: {_json(schema, max_whitespace)}")

    def regex(self, pattern: str) -> GrammarSource:
        """Write the source for a pattern that the whole reply must match."""
        return _source(f"start: /{llguidance.regex_to_lark(to_rust(pattern), '')}/")

    def choice(self, choices: list[str]) -> GrammarSource:
        """Write the source for a list of the replies that are allowed."""
        return _source(f"start: CHOICE\nCHOICE: {' | '.join(map(literal, choices))}")

    def format(self, format_: Any, max_whitespace: int) -> GrammarSource:
        """Write the source for the `format` of a structural tag that `is_simple`."""
        write = _json_or_tags if format_["type"] == "or" else _triggered_tags
        return _source("\n".join(write(format_, max_whitespace)))

    def scalar(self, schema: Any) -> str:
        """Write the Lark expression for the schema of a string or a number."""
        options = {"whitespace_flexible": False}
        return "%json " + json.dumps({**schema, "x-guidance": options}, ensure_ascii=False)

    def compile(self, source: GrammarSource, *, after_space: bool = False) -> Callable[[], Matcher]:
        """Compile a source into a factory of matchers. `after_space` puts one space before it."""
        grammar = _HEADER + source.text
        if after_space:
            outer = {"lark_grammar": _HEADER + 'start: " " @answer'}
            grammar = json.dumps({"grammars": [outer, {"name": "answer", "lark_grammar": grammar}]})
        first = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=self._limits)
        if first.is_error():
            raise _error(first)
        return lambda: _Matcher(first.deep_copy())


def _source(lark: str) -> GrammarSource:
    return GrammarSource("lark", lark)


def _triggered_tags(format_: Any, max_whitespace: int) -> list[str]:
    """Free text, in which each trigger must start one of the tags."""
    rules, calls = ["TEXT: /(?s:.*)/"], []
    for number, trigger in enumerate(format_["triggers"]):
        rules.append(f"trigger_{number}[lazy]: TEXT {literal(trigger)}")
        calls.append(f"trigger_{number} ({_one_of(format_['tags'], max_whitespace, trigger)})")
    rest = " | TEXT" if format_.get("stop_after_first") else "* TEXT"
    return [f"start: ({' | '.join(calls)}){rest}", *rules]


def _json_or_tags(format_: Any, max_whitespace: int) -> list[str]:
    whole, tags = format_["elements"]
    rest = "" if tags.get("stop_after_first") else f" ({literal(tags['separator'])} call)*"
    return [
        f"start: {_json(whole['json_schema'], max_whitespace)} | call{rest}",
        f"call: {_one_of(tags['tags'], max_whitespace)}",
    ]


def _one_of(tags: Sequence[Any], max_whitespace: int, trigger: str = "") -> str:
    """The tags that begin with the trigger, from its end on."""
    return " | ".join(
        f"{literal(tag['begin'].removeprefix(trigger))} "
        f"{_json(tag['content']['json_schema'], max_whitespace)} {literal(tag['end'])}"
        for tag in tags
        if tag["begin"].startswith(trigger)
    )


def _error(matcher: llguidance.LLMatcher) -> GrammarError:
    """Its message, without the place in our Lark and the quotation of it."""
    message = re.split(r"\n\s*\d+ \||\n<non-verbose", matcher.get_error())[0]
    if message == "NoExtensionBias":
        return UnsatisfiableError()
    return GrammarError(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message))


def _json(schema: Any, max_whitespace: int) -> str:
    options: dict[str, Any] = {"whitespace_pattern": f"{_SPACE}{{1,{max_whitespace}}}"}
    if not BOUNDS_WHITESPACE:
        run = f"{_SPACE}{{0,{max_whitespace}}}"
        separators = {"item_separator": f"{run},{run}", "key_separator": f"{run}:{run}"}
        options = {"whitespace_flexible": False, **separators}
    return "%json " + json.dumps({**schema, "x-guidance": options}, ensure_ascii=False)
