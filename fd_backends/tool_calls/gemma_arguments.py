"""Reads and writes arguments in Gemma 4's notation: `{city:<|"|>Oslo<|"|>,days:[1,2]}`.

It has JSON's structure. Keys have no quotes, and strings stand between two marks, without escapes.
"""

from __future__ import annotations

import json
import re
from typing import Any, Final

from fd_backends.tool_calls.xml_arguments import skip_space

QUOTE: Final = '<|"|>'
NULLS: Final = ("null", "None")
"""The template writes null as Python does."""

_QUOTE: Final = re.escape(QUOTE)
_WORD: Final = r"(?:true|false|null|None|-?\d[\d.eE+-]*)(?=\s*[,}\]])"
_STRING: Final = re.compile(rf"{_QUOTE}(.*?){_QUOTE}", re.DOTALL)
_PUNCTUATION_OR_WORD: Final = re.compile(rf"[\[\]{{}},]|{_WORD}")
_QUOTED_KEY: Final = re.compile(rf"{_QUOTE}((?:(?!{_QUOTE}).)*){_QUOTE}:", re.DOTALL)
# A key may hold colons, so it ends at the first one that a value follows.
_BARE_KEY: Final = re.compile(rf"([^,{{}}\[\]<]+?):(?=\s*(?:{_QUOTE}|[\[{{]|{_WORD}))")


def may_be_bare(key: str) -> bool:
    """Whether a key can be read back if it is written without quotes."""
    return bool(key) and key == key.strip() and not set(key) & set(",{}[]<")


def read_gemma_arguments(text: str, at: int) -> tuple[str, int] | None:
    """Read the object that starts at `at`, and return it as JSON text, with its end.

    Returns None if the text ends inside it. A grammar has made sure that it is well formed.
    """
    parts: list[str] = []
    open_brackets: list[str] = []
    while open_brackets or not parts:
        at = skip_space(text, at)
        is_member = open_brackets[-1:] == ["{"] and parts[-1] in ("{", ", ")
        if is_member and not text.startswith("}", at):
            if not (found := _QUOTED_KEY.match(text, at) or _BARE_KEY.match(text, at)):
                return None
            parts.append(f"{_as_json(found[1])}: ")
        elif found := _STRING.match(text, at):
            parts.append(_as_json(found[1]))
        elif found := _PUNCTUATION_OR_WORD.match(text, at):
            parts.append({",": ", ", "None": "null"}.get(found[0], found[0]))
            if found[0] in ("{", "["):
                open_brackets.append(found[0])
            elif found[0] in ("}", "]"):
                del open_brackets[-1:]
        else:
            return None
        at = found.end()
    return "".join(parts), at


def write_gemma_value(value: Any) -> str:
    """Write a JSON value as the model would."""
    if isinstance(value, dict):
        members = (
            f"{key if may_be_bare(key) else write_gemma_value(key)}:{write_gemma_value(item)}"
            for key, item in value.items()
        )
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(write_gemma_value, value)) + "]"
    return f"{QUOTE}{value}{QUOTE}" if isinstance(value, str) else json.dumps(value)


def _as_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
