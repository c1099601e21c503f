"""Choosing, for each constraint, the engine that enforces it exactly, or comes closest.

xgrammar sets no limit on the memory of a mask, which grows with the number of ways to read a text.
So "auto" gives it only grammars that leave one way. llguidance limits each mask's work.
"""

from __future__ import annotations

import json
import pickle
import re
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Final

from fd_backends.guided.engines.first_space import FirstSpaceMatcher
from fd_backends.guided.engines.prepared import GrammarSource, PreparedGrammar
from fd_backends.guided.engines.structural_tags import StructuralTag
from fd_backends.guided.grammar import (
    Grammar,
    GrammarError,
    UnsatisfiableError,
    Vocabulary,
    one_line,
)
from fd_backends.guided.masks.guide import next_tokens
from fd_backends.guided.params import Constraint
from fd_backends.guided.schema.ambiguity import is_ambiguous
from fd_backends.guided.schema.dialects import ASSERTIONS
from fd_backends.guided.schema.exactness import inexact_in_guidance, inexact_in_xgrammar
from fd_backends.guided.schema.graph import Schema
from fd_backends.guided.schema.keywords import describe_ignored
from fd_backends.guided.schema.relaxing import relax
from fd_backends.guided.schema.validation import Validator
from fd_backends.tool_calls.tools import CallRules

if TYPE_CHECKING:
    from fd_backends.guided.engines.guidance_engine import Guidance
    from fd_backends.guided.engines.xgrammar_engine import Xgrammar

_MAX_NAMED: Final = 20
_MAX_XGRAMMAR_VALUES: Final = 1000  # llguidance is quicker with longer lists of values.


class EngineChooser:
    """Writes each constraint for the grammar engine that suits it, and compiles the result.

    `backend` is "auto", "xgrammar" or "guidance". Each engine loads when it is first needed.
    """

    def __init__(self, vocabulary: Vocabulary, backend: str) -> None:
        self._vocabulary = vocabulary
        self._backend = backend

    @cached_property
    def _xgrammar(self) -> Xgrammar:
        from fd_backends.guided.engines.xgrammar_engine import Xgrammar

        return Xgrammar(self._vocabulary)

    @cached_property
    def _guidance(self) -> Guidance:
        from fd_backends.guided.engines.guidance_engine import Guidance

        return Guidance(self._vocabulary)

    def engine(self, name: str) -> Xgrammar | Guidance:
        """Return the grammar engine of this name."""
        return self._xgrammar if name == "xgrammar" else self._guidance

    def _engine(self, *, suits_xgrammar: bool) -> Xgrammar | Guidance:
        suited = "xgrammar" if suits_xgrammar else "guidance"
        return self.engine(suited if self._backend == "auto" else self._backend)

    def plan(self, constraint: Constraint) -> PreparedGrammar:
        """Choose a constraint's engine, and write its source. This may take any time and memory.

        Raises `GrammarError` if the constraint is malformed or unsatisfiable.
        """
        kind, text, max_whitespace = constraint.kind, constraint.source, constraint.max_whitespace
        if constraint.call_rules:
            return self._tool_calls(constraint.call_rules, max_whitespace)
        if kind == "regex":
            engine = self._engine(suits_xgrammar=False)
            return PreparedGrammar(
                engine=engine.name, source=engine.regex(_without_end_anchor(text))
            )
        if kind == "choice":
            choices = json.loads(text)
            engine = self._engine(suits_xgrammar=len(choices) <= _MAX_XGRAMMAR_VALUES)
            return PreparedGrammar(engine=engine.name, source=engine.choice(choices))
        if kind == "grammar":
            engine = self._engine(suits_xgrammar=False)
            return PreparedGrammar(
                engine=engine.name, source=self._for(engine, self._xgrammar.ebnf(text))
            )
        if kind == "structural_tag":
            return self._tag(StructuralTag(text, max_whitespace), max_whitespace)
        return self._json(Schema(text), max_whitespace)

    def compile(self, prepared: PreparedGrammar) -> Grammar:
        """Compile for this vocabulary, or raise `GrammarError` if no reply can start."""
        vocabulary, spaced = self._vocabulary, self._vocabulary.drops_first_space
        new_matcher = self.engine(prepared.engine).compile(prepared.source, after_space=spaced)
        # A mask over the whole vocabulary may be slow, so it is made only if there is a doubt.
        if not any(bytes([byte]) in vocabulary.tokens for byte in prepared.first_bytes):
            matcher = new_matcher()
            if spaced:
                matcher.accept(vocabulary.space)
            mask, may_end = next_tokens(matcher, vocabulary)
            if not (may_end or mask.any()):
                raise UnsatisfiableError("no token of this model can start a reply")
        return Grammar(
            engine=prepared.engine,
            new_matcher=partial(FirstSpaceMatcher, new_matcher, vocabulary)
            if spaced
            else new_matcher,
            warnings=prepared.warnings,
        )

    def _for(self, engine: Xgrammar | Guidance, source: GrammarSource) -> GrammarSource:
        """Return a source that was written for xgrammar, in the form that `engine` takes."""
        return source if engine.name == "xgrammar" else self._xgrammar.as_lark(source)

    def _json(self, schema: Schema, max_whitespace: int) -> PreparedGrammar:
        engine = self._engine(suits_xgrammar=_suits_xgrammar(schema))
        source, inexact = None, inexact_in_xgrammar(schema)
        if engine.name == "guidance":
            try:
                root, inexact = self._relax(schema, max_whitespace)
                source = engine.json(root, max_whitespace)
            except UnsatisfiableError:
                raise
            except GrammarError:
                pass  # llguidance then gets a translation of xgrammar's rules for the schema.
        return PreparedGrammar(
            engine=engine.name,
            source=source or self._for(engine, self._xgrammar.json(schema.root, max_whitespace)),
            validator=pickle.dumps(Validator(schema).text_violation),
            warnings=_warnings(engine.name, inexact, [schema]),
        )

    def _relax(self, schema: Schema, max_whitespace: int) -> tuple[Any, list[str]]:
        guidance = self._guidance
        root, dropped = relax(
            schema.source, lambda root: guidance.compile(guidance.json(root, max_whitespace))
        )
        return root, [*dropped, *inexact_in_guidance(schema)]

    def _tag(self, tag: StructuralTag, max_whitespace: int) -> PreparedGrammar:
        inexact, begins = tag.inexact, sorted(part.begin or "" for part in tag.parts)
        engine = self._engine(
            suits_xgrammar=tag.is_simple
            and all(_suits_xgrammar(part.schema) for part in tag.parts)
            and not any(one and later.startswith(one) for one, later in pairwise(begins))
        )
        if engine.name == "guidance" and tag.is_simple:
            inexact = []
            for part in tag.parts:
                part.format["json_schema"], dropped = self._relax(part.schema, max_whitespace)
                inexact += dropped
            source = self._guidance.format(tag.format, max_whitespace)
        else:
            source = self._for(engine, self._xgrammar.format(tag.format))
        return PreparedGrammar(
            engine=engine.name,
            source=source,
            validator=pickle.dumps(tag.violation),
            warnings=_warnings(engine.name, inexact, [part.schema for part in tag.parts]),
        )

    def _tool_calls(self, rules: CallRules, max_whitespace: int) -> PreparedGrammar:
        """Only llguidance can let keys come in any order, and still demand the required ones."""
        from fd_backends.guided.lark.json_values import JsonRules
        from fd_backends.guided.lark.tool_grammar import ToolGrammar

        guidance, tools = self._guidance, ToolGrammar(rules)

        def scalar(node: Any) -> tuple[str, list[str]]:
            root, dropped = self._relax(Schema(json.dumps(node)), max_whitespace)
            return guidance.scalar(root), dropped

        values = JsonRules(
            max_whitespace, scalar, lambda lark: guidance.compile(GrammarSource("lark", lark))
        )
        source = GrammarSource("lark", tools.write(values))
        warnings = _warnings(guidance.name, [*values.unenforced], tools.schemas)
        if self._backend == "xgrammar":
            warnings += ("xgrammar cannot express tool calls, so guidance enforces them",)
        return PreparedGrammar(
            engine=guidance.name,
            source=source,
            validator=pickle.dumps(tools.violation),
            warnings=warnings,
        )


def _suits_xgrammar(schema: Schema) -> bool:
    return not (
        inexact_in_xgrammar(schema) or _is_long_for_xgrammar(schema) or is_ambiguous(schema)
    )


def _is_long_for_xgrammar(schema: Schema) -> bool:
    return not inexact_in_guidance(schema) and any(
        len(node.get(key, ())) > _MAX_XGRAMMAR_VALUES
        for node in schema.nodes
        for key in ("enum", "anyOf")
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
    if ignored := [*dict.fromkeys(entry for schema in schemas for entry in schema.ignored)]:
        shown = [describe_ignored(*entry, ASSERTIONS) for entry in ignored[:_MAX_NAMED]]
        more = f" and {len(ignored) - len(shown)} more" if len(ignored) > len(shown) else ""
        warnings.append(f"these are not known, and so constrain nothing: {', '.join(shown)}{more}")
    if remote := sorted({reference for schema in schemas for reference in schema.unresolved}):
        warnings.append(
            "a `$ref` to another document is never fetched, so replies leave out what needs one: "
            f"{one_line(', '.join(remote))}"
        )
    return tuple(warnings)
