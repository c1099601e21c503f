"""Structural tags: free text with constrained parts. Both forms become xgrammar's `format`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Final

from fd_backends.guided.grammar import GrammarError, one_line
from fd_backends.guided.schema.exactness import inexact_in_xgrammar
from fd_backends.guided.schema.graph import Schema
from fd_backends.guided.schema.validation import DECODER, Validator

_KNOWN_OPTIONS: Final = ("json_schema", "max_whitespace_cnt", "style")


def _sets_only(node: Any, *keys: str) -> bool:
    return not any(value for key, value in node.items() if key not in ("type", *keys))


@dataclass(frozen=True, slots=True)
class JsonPart:
    """A `json_schema` format, and the text around it if it is a tag's whole content."""

    format: dict[str, Any]
    schema: Schema
    begin: str | None
    ends: tuple[str, ...]


class StructuralTag:
    """Parses and checks a structural tag, and validates the JSON parts of its replies."""

    def __init__(self, source: str, max_whitespace: int) -> None:
        self.format = _format_of(json.loads(source))
        self.parts = list(_json_parts(self.format, None))
        for part in self.parts:
            if part.format.get("max_whitespace_cnt") is None:
                part.format["max_whitespace_cnt"] = max_whitespace
            if not _sets_only(part.format, *_KNOWN_OPTIONS):
                raise GrammarError(
                    f"a json_schema format may set only {', '.join(_KNOWN_OPTIONS)}: "
                    "its other options let invalid replies through"
                )
        self.inexact = sorted(
            {keyword for part in self.parts for keyword in inexact_in_xgrammar(part.schema)}
        )
        whole, triggered = self._whole_json(), self._is_triggered()
        self.is_simple = bool(whole or triggered) and all(
            part.format["max_whitespace_cnt"] == max_whitespace for part in self.parts
        )
        """JSON tags, after triggers or in place of one JSON value. Both engines can do those."""
        self._whole_validator = Validator(whole.schema) if whole else None
        # A part can be found in the reply by the text that opens it. Exact ones needn't be.
        checked = self.parts[bool(whole) :] if self.is_simple or self.inexact else []
        for part in checked:
            if not part.begin and (keywords := inexact_in_xgrammar(part.schema)):
                raise GrammarError(
                    f"a schema with {', '.join(keywords)} can only be enforced as the whole JSON "
                    "content of a tag that has a `begin`"
                )
        if (
            checked
            and not self.is_simple
            and len({(part.begin, part.schema.source) for part in checked})
            > len({part.begin for part in checked})
        ):
            raise GrammarError(
                f"with {', '.join(self.inexact)} in a schema, tags with different schemas need "
                "different `begin`s"
            )
        for trigger in self.format["triggers"] if triggered else ():
            if not any(str(part.begin).startswith(trigger) for part in self.parts):
                raise GrammarError(f"no tag begins with the trigger {trigger!r}")
        self._validators = [(part, Validator(part.schema)) for part in checked if part.begin]
        self._begins = re.compile(
            "|".join(re.escape(part.begin or "") for part, _ in self._validators)
        )

    def _is_triggered(self) -> bool:
        triggers = self.format.get("triggers")
        return (
            self.format.get("type") == "triggered_tags"
            and _sets_only(self.format, "tags", "triggers", "stop_after_first")
            and isinstance(triggers, list)
            and all(isinstance(trigger, str) and trigger for trigger in triggers)
            and _are_json_tags(self.format.get("tags"), self.parts, triggers)
        )

    def _whole_json(self) -> JsonPart | None:
        """The JSON value of a format that is either that, or tags which start with "<"."""
        match self.format:
            case {
                "type": "or",
                "elements": [
                    {"type": "json_schema", "json_schema": _} as whole,
                    {
                        "type": "tags_with_separator",
                        "separator": str(),
                        "at_least_one": True,
                    } as or_,
                ],
            } if (
                whole.get("style", "json") == "json"
                and whole is self.parts[0].format
                and _sets_only(self.format, "elements")
                and _sets_only(or_, "tags", "separator", "at_least_one", "stop_after_first")
                and _are_json_tags(or_.get("tags"), self.parts[1:], ["<"])
            ):
                return self.parts[0]
        return None

    def violation(self, text: str) -> str | None:
        """Return why a JSON part of a finished reply breaks its schema, or None if none does."""
        if self._whole_validator and not text.startswith("<"):
            return self._whole_validator.text_violation(text)
        at = 0
        while self._validators and (found := self._begins.search(text, at)):
            problem = None
            for part, validator in self._validators:
                if text.startswith(part.begin or "", found.start()):
                    at, problem = _read_part(text, found.start(), part, validator)
                    if not problem:
                        break
            if problem:
                return f"after {found[0]!r}, {problem}"
        return None


def _are_json_tags(tags: Any, parts: list[JsonPart], triggers: list[str]) -> bool:
    """Whether each tag holds just its part, and starts with exactly one of the triggers."""
    return (
        isinstance(tags, list)
        and len(tags) == len(parts) > 0
        and all(
            part.begin
            and isinstance(tag, dict)
            and tag.get("content") is part.format
            and isinstance(tag.get("end"), str)
            and sum(map(part.begin.startswith, triggers)) == 1
            for tag, part in zip(tags, parts, strict=True)
        )
    )


def _read_part(text: str, at: int, part: JsonPart, validator: Validator) -> tuple[int, str | None]:
    try:
        value, at = DECODER.raw_decode(text, at + len(part.begin or ""))
    except (ValueError, RecursionError) as error:
        return at, f"the reply cannot be read as JSON: {one_line(error)}"
    if (end := next((end for end in part.ends if text.startswith(end, at)), None)) is None:
        return at, "the tag does not end after its JSON"
    return at + len(end), validator.violation(value)


def _format_of(tag: Any) -> dict[str, Any]:
    keys = (
        tag.keys() - {"type"}
        if isinstance(tag, dict) and tag.get("type", "structural_tag") == "structural_tag"
        else None
    )
    if keys == {"format"} and isinstance(format_ := tag["format"], dict):
        return format_
    if keys != {"structures", "triggers"} or not isinstance(tag["structures"], list):
        raise GrammarError("it must hold either `format`, or the lists `structures` and `triggers`")
    tags = []
    for structure in tag["structures"]:
        if not isinstance(structure, dict) or structure.keys() != {"begin", "schema", "end"}:
            raise GrammarError("each of `structures` must hold `begin`, `schema` and `end`")
        content = {"type": "json_schema", "json_schema": structure["schema"]}
        tags.append(
            {
                "type": "tag",
                "begin": structure["begin"],
                "content": content,
                "end": structure["end"],
            }
        )
    return {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags}


def _json_parts(node: Any, tag: dict[str, Any] | None) -> Iterator[JsonPart]:
    if isinstance(node, list):
        for child in node:
            yield from _json_parts(child, None)
    elif isinstance(node, dict) and "json_schema" in node:
        given = node["json_schema"]
        schema = Schema(given if isinstance(given, str) else json.dumps(given))
        node["json_schema"] = schema.root
        if (
            tag
            and isinstance(tag["begin"], str)
            and node.get("type") == "json_schema"
            and node.get("style", "json") == "json"
        ):
            ends = tag["end"] if isinstance(tag["end"], list) else [tag["end"]]
            yield JsonPart(
                node, schema, tag["begin"], tuple(end for end in ends if isinstance(end, str))
            )
        else:
            yield JsonPart(node, schema, None, ())
    elif isinstance(node, dict):
        for key, child in node.items():
            yield from _json_parts(
                child, node if key == "content" and node.keys() >= {"begin", "end"} else None
            )
