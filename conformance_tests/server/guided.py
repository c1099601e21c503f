"""The six kinds of guided decoding, each in every spelling that servers are known to take."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, Final

import jsonschema
import pydantic_core
import regex

from conformance_tests.server.client import Client, FindingError

KINDS: Final = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
_PROMPT: Final = "Describe the sea in one plain sentence."
_SCHEMA: Final = {
    "type": "object",
    "properties": {"zq": {"enum": ["是", "否"]}, "n": {"enum": [17, 42]}},
    "required": ["zq", "n"],
    "additionalProperties": False,
}
_PATTERN: Final = "Z[a-c]{2}-[0-9]{3}"
_CHOICES: Final = ["北京", 'zq "x"']
_GRAMMAR: Final = 'root ::= "@(" item "," item ")"\nitem ::= "x" | "yy"'

Validator = Callable[[str, bool], bool]
"""Whether a text is valid or, if it was cut short, a valid start."""


def _matching(pattern: str) -> Validator:
    return lambda text, cut: bool(regex.fullmatch(pattern, text, regex.DOTALL, partial=cut))


def _json_of(schema: Mapping[str, Any]) -> Validator:
    def is_valid(text: str, cut: bool) -> bool:
        try:
            if cut:
                return (
                    not text.strip()
                    or type(pydantic_core.from_json(text, allow_partial=True)) is dict
                )
            return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
        except ValueError:
            return False

    return is_valid


def _extensions(kind: str, value: Any) -> dict[str, dict[str, Any]]:
    return {
        "structured_outputs": {"structured_outputs": {kind: value}},
        f"guided_{kind}": {f"guided_{kind}": value},
    }


def _tag_case(free_text: str) -> tuple[dict[str, dict[str, Any]], Validator]:
    """The trigger is the word with which the model starts anyway."""
    if not (word := regex.match(r"\s*(\w+)", free_text)):
        raise FindingError("skipped", f"the free reply {free_text!r:.60} starts with no word")
    begin = f"{word[1]}<f>"
    tag = {
        "structures": [{"begin": begin, "schema": _SCHEMA, "end": "</f>"}],
        "triggers": [word[1]],
    }
    inside = _json_of(_SCHEMA)

    def is_valid(text: str, cut: bool) -> bool:
        value, closed, _ = text.lstrip().removeprefix(begin).partition("</f>")
        whole = inside(value, False) if closed else cut and inside(value.partition("<")[0], True)
        return text.lstrip().startswith(begin) and whole

    spellings: dict[str, dict[str, Any]] = {
        "response_format": {"response_format": {"type": "structural_tag", **tag}},
        "structural_tag": {"structural_tag": json.dumps(tag)},
    }
    return spellings, is_valid


def _case(kind: str, free_text: str) -> tuple[dict[str, dict[str, Any]], Validator]:
    if kind == "structural_tag":
        return _tag_case(free_text)
    schema = {
        "type": "json_schema",
        "json_schema": {"name": "s", "schema": _SCHEMA, "strict": True},
    }
    cases: dict[str, tuple[dict[str, dict[str, Any]], Validator]] = {
        "json": (
            {"response_format": {"response_format": schema}, **_extensions(kind, _SCHEMA)},
            _json_of(_SCHEMA),
        ),
        "json_object": (
            {"response_format": {"response_format": {"type": "json_object"}}},
            _json_of({"type": "object"}),
        ),
        "regex": (_extensions(kind, _PATTERN), _matching(_PATTERN)),
        "choice": (_extensions(kind, _CHOICES), _matching("|".join(map(regex.escape, _CHOICES)))),
        "grammar": (
            {**_extensions(kind, _GRAMMAR), "grammar": {"grammar": _GRAMMAR}},
            _matching(r"@\((x|yy),(x|yy)\)"),
        ),
    }
    return cases[kind]


def _try(client: Client, fields: dict[str, Any], is_valid: Validator, free_text: str) -> None:
    reply = client.ask(_PROMPT, chat=True, max_tokens=64, **fields)
    text, cut = reply["text"], reply["finish_reason"] == "length"
    if not is_valid(text, cut):
        # Rounding may part two greedy replies later on, but hardly in their first characters.
        outcome: Any = "ignored" if text[:12] == free_text[:12] else "wrong"
        expected = f"a valid {'start' if cut else 'reply'}"
        raise FindingError(outcome, "the reply", expected, f"{text!r:.200}")


def check_guided(client: Client, kind: str) -> str:
    """A constraint is enforced in one of its spellings, and no spelling breaks it."""
    free_text = client.ask(_PROMPT, chat=True, max_tokens=16)["text"]
    spellings, is_valid = _case(kind, free_text)
    findings: dict[str, FindingError | None] = {}
    for name, fields in spellings.items():
        try:
            _try(client, fields, is_valid, free_text)
            findings[name] = None
        except FindingError as finding:
            findings[name] = finding
    outcomes = {name: found.outcome if found else "enforced" for name, found in findings.items()}
    summary = ", ".join(f"{name}: {outcome}" for name, outcome in outcomes.items())
    order = ["wrong", "enforced", "ignored", "unsupported"]
    if worst := findings[min(outcomes, key=lambda name: order.index(outcomes[name]))]:
        raise FindingError(worst.outcome, summary, worst.expected, worst.actual)
    return summary
