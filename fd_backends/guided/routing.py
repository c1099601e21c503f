"""Choosing, for each constraint, the engine that enforces it exactly, or comes closest."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Final

from fd_backends.guided.exactness import inexact_in_xgrammar
from fd_backends.guided.grammar import (
    Grammar,
    GrammarError,
    UnsatisfiableError,
    Vocabulary,
    one_line,
)
from fd_backends.guided.guide import next_tokens
from fd_backends.guided.params import Constraint
from fd_backends.guided.relaxing import relax
from fd_backends.guided.schema import Schema
from fd_backends.guided.tags import StructuralTag
from fd_backends.guided.tool_call_tag import ToolCallTag
from fd_backends.guided.validation import Validator
from fd_backends.tool_calls.lark_rules import fits_lark
from fd_backends.tool_calls.tools import CallRules
from fd_backends.tool_calls.xgrammar_format import write_format

if TYPE_CHECKING:
    from fd_backends.guided.guidance_engine import Guidance
    from fd_backends.guided.xgrammar_engine import Xgrammar

_MOST_XGRAMMAR_CHOICES: Final = 1000  # With several thousand, one of its masks takes a second.


class Router:
    """Compiles each constraint with the grammar engine that suits it.

    `backend` is "auto", "xgrammar" or "guidance". Each engine loads when it is first needed.
    """

    def __init__(self, vocabulary: Vocabulary, backend: str) -> None:
        self._vocabulary = vocabulary
        self._backend = backend

    @cached_property
    def _xgrammar(self) -> Xgrammar:
        from fd_backends.guided.xgrammar_engine import Xgrammar

        return Xgrammar(self._vocabulary)

    @cached_property
    def _guidance(self) -> Guidance:
        from fd_backends.guided.guidance_engine import Guidance

        return Guidance(self._vocabulary)

    def _engine(self, *, suits_xgrammar: bool) -> Xgrammar | Guidance:
        prefers_xgrammar = (
            suits_xgrammar if self._backend == "auto" else self._backend == "xgrammar"
        )
        return self._xgrammar if prefers_xgrammar else self._guidance

    def compile(self, constraint: Constraint) -> Grammar:
        """Compile a constraint, or raise `GrammarError` if it is malformed or unsatisfiable."""
        kind, source, max_whitespace = constraint
        if kind == "regex":
            engine = self._engine(suits_xgrammar=False)
            grammar = Grammar(
                engine=engine.name, new_matcher=engine.regex(_without_end_anchor(source))
            )
        elif kind == "choice":
            choices = json.loads(source)
            engine = self._engine(suits_xgrammar=len(choices) <= _MOST_XGRAMMAR_CHOICES)
            grammar = Grammar(
                engine=engine.name,
                new_matcher=engine.choice(choices),
                violation=lambda text: (
                    None if text in choices else "the reply is none of the choices"
                ),
            )
        elif kind == "grammar":
            engine = self._engine(suits_xgrammar=True)
            grammar = Grammar(engine=engine.name, new_matcher=engine.ebnf(source))
        elif kind == "structural_tag" and (
            rules := CallRules.from_structural_tag(json.loads(source))
        ):
            grammar = self._tool_calls(rules, max_whitespace)
        elif kind == "structural_tag":
            grammar = self._tag(StructuralTag(source, max_whitespace), max_whitespace)
        else:
            grammar = self._json(Schema(source), max_whitespace)
        mask, may_end = next_tokens(grammar.new_matcher(), self._vocabulary)
        if not (may_end or mask.any()):
            raise UnsatisfiableError("no token of this model can start a reply")
        return grammar

    def _json(self, schema: Schema, max_whitespace: int) -> Grammar:
        inexact = inexact_in_xgrammar(schema)
        engine, root = self._engine(suits_xgrammar=not inexact), schema.root
        if engine.name == "guidance":
            try:
                root, inexact = self._relax(schema, max_whitespace)
            except GrammarError as error:
                if self._backend != "auto" or isinstance(error, UnsatisfiableError):
                    raise
                engine = self._xgrammar
        return Grammar(
            engine=engine.name,
            new_matcher=engine.json(root, max_whitespace),
            violation=Validator(schema).text_violation,
            warnings=_warnings(engine.name, inexact, [schema]),
        )

    def _relax(self, schema: Schema, max_whitespace: int) -> tuple[Any, list[str]]:
        return relax(schema.source, lambda root: self._guidance.json(root, max_whitespace))

    def _tag(self, tag: StructuralTag, max_whitespace: int) -> Grammar:
        engine, inexact = (
            self._engine(suits_xgrammar=not (tag.inexact and tag.is_simple)),
            tag.inexact,
        )
        if engine.name == "xgrammar":
            new_matcher = self._xgrammar.format(tag.format)
        elif tag.is_simple:
            inexact = []
            for part in tag.parts:
                part.format["json_schema"], dropped = self._relax(part.schema, max_whitespace)
                inexact += dropped
            new_matcher = self._guidance.format(tag.format, max_whitespace)
        else:
            raise GrammarError(
                "guidance takes only JSON tags that each start with one trigger; "
                "set guided_decoding_backend to auto or xgrammar"
            )
        return Grammar(
            engine=engine.name,
            new_matcher=new_matcher,
            violation=tag.violation,
            warnings=_warnings(engine.name, inexact, [part.schema for part in tag.parts]),
        )

    def _tool_calls(self, rules: CallRules, max_whitespace: int) -> Grammar:
        tag, dropped, new_matcher = ToolCallTag(rules), list[str](), None

        def relaxed(schema: Schema) -> Any:
            root, keywords = self._relax(schema, max_whitespace)
            dropped.extend(keywords)
            return root

        if fits_lark(rules) and self._engine(suits_xgrammar=not tag.inexact).name == "guidance":
            try:
                new_matcher = self._guidance.tool_calls(tag.rules_with(relaxed), max_whitespace)
            except GrammarError as error:
                if self._backend != "auto" or isinstance(error, UnsatisfiableError):
                    raise
        engine, inexact = ("guidance", dropped) if new_matcher else ("xgrammar", tag.inexact)
        warnings = _warnings(engine, inexact, tag.schemas)
        if not new_matcher:
            plain = tag.rules_with(lambda schema: schema.root)
            new_matcher = self._xgrammar.format(write_format(plain, max_whitespace))
            if self._backend == "guidance":
                warnings += ("guidance cannot express these tool calls, so xgrammar enforces them",)
        return Grammar(
            engine=engine, new_matcher=new_matcher, violation=tag.violation, warnings=warnings
        )


def _without_end_anchor(pattern: str) -> str:
    r"""A pattern always matches the whole reply. Users write `...$\n` for one that ends a line."""
    return re.sub(r"(?<!\\)((?:\\\\)*)\$(\\n|\n)\Z", r"\1\2", pattern)


def _warnings(engine: str, keywords: Sequence[str], schemas: Sequence[Schema]) -> tuple[str, ...]:
    warnings = []
    if keywords:
        names = ", ".join(f"`{keyword}`" for keyword in sorted(set(keywords)))
        warnings.append(
            f"{engine} may not enforce {names} while decoding; "
            'a reply that breaks the schema ends with finish_reason="error"'
        )
    if remote := sorted({reference for schema in schemas for reference in schema.unresolved}):
        warnings.append(
            "a `$ref` to another document is never fetched, so replies leave out what needs one: "
            f"{one_line(', '.join(remote))}"
        )
    if any(node.get("multipleOf", 0) % 1 for schema in schemas for node in schema.nodes):
        warnings.append(
            "jsonschema checks a fractional `multipleOf` in floating point, "
            "and may end a right reply with an error"
        )
    return tuple(warnings)
