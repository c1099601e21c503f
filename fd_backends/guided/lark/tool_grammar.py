"""`ToolGrammar`: the grammar of a reply that may call tools, and the check of its calls."""

from __future__ import annotations

import json
from typing import Any

from fd_backends.guided.lark.calls import write_lark
from fd_backends.guided.lark.gemma_values import gemma_notation
from fd_backends.guided.lark.json_values import JsonRules
from fd_backends.guided.lark.xml_values import XmlRules
from fd_backends.guided.schema.graph import Schema
from fd_backends.guided.schema.validation import Validator
from fd_backends.tool_calls.parser import CallPatterns, ToolCallParser
from fd_backends.tool_calls.tools import CallRules


class ToolGrammar:
    """Checks the schemas of a request's tools, and validates the calls of its replies.

    A reply is read by the same parser that hands its calls to the client.
    """

    def __init__(self, rules: CallRules) -> None:
        self._rules = rules
        self._patterns = CallPatterns(rules)
        self._arguments = {name: _checked(schema) for name, schema in rules.schemas.items()}
        self._content = None if rules.content_schema is None else _checked(rules.content_schema)
        self.schemas = [*self._arguments.values(), *filter(None, [self._content])]
        self._validators = {name: Validator(one) for name, one in self._arguments.items()}
        self._content_validator = Validator(self._content) if self._content else None

    def write(self, values: JsonRules) -> str:
        """Return the Lark grammar of a reply, with the rules for its values written by `values`."""
        style, strict = self._rules.format.xml, self._rules.strict
        root = XmlRules(values, style).arguments if style else values.value
        notation = gemma_notation(values) if self._rules.format.gemma_notation else None
        arguments = {
            name: values.write(schema, root, in_order=name in strict, notation=notation)
            for name, schema in self._arguments.items()
        }
        content = (
            values.write(self._content, values.value, in_order=True) if self._content else None
        )
        return "\n".join([*write_lark(self._rules, arguments, content), *values.lines])

    def violation(self, text: str) -> str | None:
        """Return why a finished reply breaks one of the schemas, or None if it breaks none."""
        parser = ToolCallParser(self._patterns)
        content, calls = parser.read(text, last=True)
        if self._content_validator and not calls:
            return self._content_validator.text_violation(content)
        if parser.is_unfinished:
            return "the reply holds a tool call that cannot be read"
        for call in calls:
            if problem := self._validators[call.name].text_violation(call.arguments):
                return f"in the call to {call.name!r:.80}, {problem}"
        return None


def _checked(schema: Any) -> Schema:
    return Schema(schema if isinstance(schema, str) else json.dumps(schema))
