"""Turns arguments that are written as XML elements into JSON, typed by the function's schema.

Strings are not quoted there, so only the schema can tell the string "12" from the number 12.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Final, NoReturn
from urllib.parse import unquote

import regex

from fd_backends.tool_calls.formats import GAP, SLOT_PATTERNS, XmlStyle

_SPACE: Final = re.compile(r"[ \t\r\n]*")
_PYTHON_WORDS: Final = {"True": True, "False": False, "None": None}
_PATTERN_SECONDS: Final = 0.01
_KEYWORDS_THAT_ADD_KEYS: Final = (
    "additionalProperties", "unevaluatedProperties", "patternProperties", "$ref", "allOf", "anyOf",
    "oneOf",
)  # fmt: skip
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
    members, earlier = [], dict[str, str]()
    while text.startswith(style.before_key, at := skip_space(text, at)):
        start = at + len(style.before_key)
        key, at = _read_key(text, start, style, schema)
        if at < 0:
            return None
        if style.before_value:
            if not text.startswith(style.before_value, at := skip_space(text, at)):
                return None
            at += len(style.before_value)
        if not (found := _read_value(text, at, style, _Property(schema, key, earlier))):
            return None
        members.append(f"{json.dumps(key, ensure_ascii=False)}: {found[0]}")
        earlier[key] = found[0]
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
    """Return the value as JSON text, and the position of the tag that closes it.

    Of the readings that the schema allows, the one that the template would spell this way is taken.
    """
    closing = re.compile(f"{re.escape(style.after_value)}(?={SLOT_PATTERNS[GAP]}<)")
    if not (found := closing.search(text, at)):
        return None
    string = text[at : found.start()].removeprefix(style.padding).removesuffix(style.padding)
    as_string = json.dumps(string, ensure_ascii=False), found.start()
    is_string = wanted.admits(string)
    if string in _PYTHON_WORDS and wanted.admits(_PYTHON_WORDS[string]):
        is_word = style.python_words or not is_string
        return (json.dumps(_PYTHON_WORDS[string]), found.start()) if is_word else as_string
    is_foreign = style.python_words and string in ("true", "false", "null")
    if is_string and (is_foreign or string != string.strip()):
        return as_string
    try:
        value, end = _DECODER.raw_decode(text, start := skip_space(text, at))
    except (ValueError, RecursionError):
        # The closing tag may stand in a string of a JSON value that is unfinished.
        return None if not is_string and string.lstrip().startswith(("[", "{")) else as_string
    # Where a string may stand, the grammar has ended the value at the first closing tag.
    tag = skip_space(text, end)
    is_whole = tag == found.start() if is_string else text.startswith(style.after_value, tag)
    if is_whole and not isinstance(value, str) and (not is_string or wanted.admits(value)):
        return text[start:end], tag  # As it was written: 1.10 must not become 1.1.
    return as_string


class _Property:
    """Tells which readings of a value one key of the arguments can have.

    It is no validator, and looks only at the keywords that tell readings apart. The finished call
    is validated against the whole schema afterwards.
    """

    def __init__(self, root: Any, key: str, earlier: Mapping[str, str]) -> None:
        self._root = root
        self._key = key
        self._earlier = earlier
        """The JSON text of each argument that stands before this one."""

    def admits(self, value: Any) -> bool:
        """Tell whether the key may have this value."""
        verdicts: dict[tuple[int, int], bool] = {}
        arguments = {self._key: value}

        def check(node: Any, value: Any) -> bool:
            if not isinstance(node, dict):
                return node is not False
            if value is None and node.get("nullable") is True:
                return True
            if (place := (id(node), id(value))) not in verdicts:
                verdicts[place] = True  # A reference may lead back here.
                verdicts[place] = (
                    (value is arguments or _fits(node, value))
                    and all(check(*child) for child in _children(node, value))
                    and all(
                        any(check(option, value) for option in options)
                        for options in self._alternatives(node, value is arguments)
                    )
                )
            return verdicts[place]

        try:
            return check(self._root, arguments)
        except RecursionError:
            return isinstance(value, str)

    def _alternatives(self, node: dict[str, Any], is_whole_call: bool) -> list[list[Any]]:
        """Return lists of schemas. A value must fit one schema of each list."""
        lists = [node[key] for key in ("anyOf", "oneOf") if key in node]
        if is_whole_call and self._key not in node.get("properties", ()):
            lists = [[*filter(self._may_be_chosen, options)] or options for options in lists]
        lists += [[child] for child in node.get("allOf", ())]
        return [*lists, [self._target(node["$ref"])]] if "$ref" in node else lists

    def _may_be_chosen(self, option: Any) -> bool:
        """Whether the grammar may be in this option of a union of whole calls."""
        if isinstance(option, dict) and option.keys() == {"$ref"}:
            option = self._target(option["$ref"])
        if not (isinstance(option, dict) and (listed := option.get("properties"))):
            return True
        if self._key not in listed and option.keys().isdisjoint(_KEYWORDS_THAT_ADD_KEYS):
            return False
        for key, text in self._earlier.items():
            if isinstance(tag := listed.get(key), dict) and text.startswith('"'):
                value = json.loads(text)
                if value not in ([tag["const"]] if "const" in tag else tag.get("enum", [value])):
                    return False
        return True

    def _target(self, reference: str) -> Any:
        """Follow a JSON pointer into the schema. Any other reference says nothing about types."""
        node = self._root if reference == "#" or reference.startswith("#/") else True
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            if isinstance(node, list):
                node = {str(index): child for index, child in enumerate(node)}
            node = node.get(key, True) if isinstance(node, dict) else True
        return node


def _children(node: dict[str, Any], value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each item or member of a value, after the schema that it must fit."""
    if isinstance(value, list) and "prefixItems" not in node:
        yield from ((node.get("items", True), item) for item in value)
    for key, member in value.items() if isinstance(value, dict) else ():
        patterns = node.get("patternProperties", {})
        schemas = [child for pattern, child in patterns.items() if _matches(pattern, key)]
        schemas += [node["properties"][key]] if key in node.get("properties", ()) else []
        yield from ((one, member) for one in schemas or [node.get("additionalProperties", True)])


def _fits(node: dict[str, Any], value: Any) -> bool:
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
        if "format" in node and value.lower() in ("true", "false", "null", "none"):
            return False
        return _matches(node.get("pattern", ""), value)
    if "number" in names:
        low, high = (node.get(key) for key in ("exclusiveMinimum", "exclusiveMaximum"))
        if (type(low) in (int, float) and value <= low) or (
            type(high) in (int, float) and value >= high
        ):
            return False
        return bool(node.get("minimum", value) <= value <= node.get("maximum", value))
    if isinstance(value, dict) and isinstance(required := node.get("required"), list):
        return all(name in value for name in required)
    return True


def _matches(pattern: str, text: str) -> bool:
    try:
        return regex.search(pattern, text, timeout=_PATTERN_SECONDS) is not None
    except TimeoutError:
        return False
