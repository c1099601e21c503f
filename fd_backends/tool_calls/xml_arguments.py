"""Turns arguments that are written as XML elements into JSON, typed by the function's schema.

Strings are not quoted there, so only the schema can tell the string "12" from the number 12.
"""

from __future__ import annotations

import json
import re
from typing import Any, Final, NoReturn
from urllib.parse import unquote

import regex

from fd_backends.tool_calls.formats import XmlStyle

_SPACE: Final = re.compile(r"[ \t\r\n]*")
_PATTERN_SECONDS: Final = 0.01
_TYPE_NAMES: Final = {
    str: {"string"},
    int: {"integer", "number"},
    float: {"number"},
    bool: {"boolean"},
    type(None): {"null"},
    list: {"array"},
    dict: {"object"},
}


def _not_json(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_DECODER: Final = json.JSONDecoder(parse_constant=_not_json)


def skip_space(text: str, at: int) -> int:
    """Return the position of the first character from `at` on that is not whitespace."""
    found = _SPACE.match(text, at)
    assert found is not None
    return found.end()


def read_xml_arguments(text: str, at: int, style: XmlStyle, schema: Any) -> tuple[str, int] | None:
    """Read the elements that start at `at`, and return them as a JSON object, with their end.

    Returns None if the text ends inside an element.
    """
    members = []
    while text.startswith(style.before_key, at := skip_space(text, at)):
        start = at + len(style.before_key)
        key, at = _read_key(text, start, style, schema)
        if at < 0:
            return None
        if style.before_value:
            if not text.startswith(style.before_value, at := skip_space(text, at)):
                return None
            at += len(style.before_value)
        if not (found := _read_value(text, at, style, _Property(schema, key))):
            return None
        members.append(f"{json.dumps(key, ensure_ascii=False)}: {found[0]}")
        at = found[1] + len(style.after_value)
    return "{" + ", ".join(members) + "}", at


def _read_key(text: str, at: int, style: XmlStyle, schema: Any) -> tuple[str, int]:
    """A key that the schema lists may itself hold the text that ends a key."""
    listed = schema.get("properties")
    for key in listed if isinstance(listed, dict) else ():
        if style.after_key in key and text.startswith(key + style.after_key, at):
            return key, at + len(key + style.after_key)
    end = text.find(style.after_key, at)
    return (text[at:end], end + len(style.after_key)) if end >= 0 else ("", -1)


def _read_value(text: str, at: int, style: XmlStyle, wanted: _Property) -> tuple[str, int] | None:
    """Return the value as JSON text, and the position of the tag that closes it."""
    start = skip_space(text, at)
    try:
        value, end = _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        pass
    else:
        closing = skip_space(text, end)
        is_whole = text.startswith(style.after_value, closing)
        if is_whole and not isinstance(value, str) and wanted.admits(value):
            return text[start:end], closing  # As it was written: 1.10 must not become 1.1.
    if (closing := text.find(style.after_value, at)) < 0:
        return None
    written = text[at:closing]
    usual = written.removeprefix(style.padding).removesuffix(style.padding)
    # The grammar lets whitespace stand around a string that has an enum, a pattern or a length.
    for string in (usual, usual.strip(" \t\r\n"), written):
        if wanted.admits(string, is_padded=string != string.strip()):
            return json.dumps(string, ensure_ascii=False), closing
    if written.lstrip().startswith(("[", "{")):
        return None  # The closing tag stands in a string of a JSON value that is unfinished.
    return json.dumps(usual, ensure_ascii=False), closing


class _Property:
    """Tells which readings of a value one key of the arguments can have.

    It is no validator, and looks only at the keywords that tell readings apart. The finished call
    is validated against the whole schema afterwards.
    """

    def __init__(self, root: Any, key: str) -> None:
        self._root = root
        self._key = key

    def admits(self, value: Any, *, is_padded: bool = False) -> bool:
        """Tell whether the key may have this value. A padded string is checked more closely."""
        verdicts: dict[tuple[int, bool], bool] = {}

        def check(node: Any, is_arguments: bool) -> bool:
            if not isinstance(node, dict):
                return node is not False
            if (place := (id(node), is_arguments)) not in verdicts:
                verdicts[place] = True  # A reference may lead back here.
                verdicts[place] = (
                    check(self._schema_in(node), False)
                    if is_arguments
                    else _fits(node, value, is_padded)
                ) and all(
                    any(check(option, is_arguments) for option in options)
                    for options in self._alternatives(node)
                )
            return verdicts[place]

        try:
            return check(self._root, True)
        except RecursionError:
            return isinstance(value, str)

    def _schema_in(self, node: dict[str, Any]) -> Any:
        if self._key in node.get("properties", ()):
            return node["properties"][self._key]
        for pattern, child in node.get("patternProperties", {}).items():
            if _matches(pattern, self._key):
                return child
        return node.get("additionalProperties", True)

    def _alternatives(self, node: dict[str, Any]) -> list[list[Any]]:
        """Return lists of schemas. A value must fit one schema of each list."""
        lists = [node[key] for key in ("anyOf", "oneOf") if key in node]
        lists += [[child] for child in node.get("allOf", ())]
        return [*lists, [self._target(node["$ref"])]] if "$ref" in node else lists

    def _target(self, reference: str) -> Any:
        """Follow a JSON pointer into the schema. Any other reference says nothing about types."""
        node = self._root if reference == "#" or reference.startswith("#/") else True
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            if isinstance(node, list):
                node = {str(index): child for index, child in enumerate(node)}
            node = node.get(key, True) if isinstance(node, dict) else True
        return node


def _fits(node: dict[str, Any], value: Any, is_padded: bool) -> bool:
    names = _TYPE_NAMES[int if isinstance(value, float) and value.is_integer() else type(value)]
    kinds = node.get("type", "any")
    if kinds != "any" and names.isdisjoint([kinds] if isinstance(kinds, str) else kinds):
        return False
    listed = [node["const"]] if "const" in node else node.get("enum", [value])
    if not any(one == value and isinstance(one, bool) == isinstance(value, bool) for one in listed):
        return False
    if isinstance(value, str):
        if not node.get("minLength", 0) <= len(value) <= node.get("maxLength", len(value)):
            return False
        return not is_padded or ("format" not in node and _matches(node.get("pattern", ""), value))
    if "number" in names:
        return bool(node.get("minimum", value) <= value <= node.get("maximum", value))
    return True


def _matches(pattern: str, text: str) -> bool:
    try:
        return regex.search(pattern, text, timeout=_PATTERN_SECONDS) is not None
    except TimeoutError:
        return False
