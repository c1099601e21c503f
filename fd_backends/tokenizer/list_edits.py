"""Lets a chat template keep a list of its own, in a sandbox that forbids changing any list.

Kimi-K2's template queues the ids of calls with `append` and `pop`. Those two statements are
rewritten as assignments to the list's namespace, so the sandbox stays as strict as it is.
"""

from __future__ import annotations

import functools
import re
from typing import Final

_EDIT: Final = re.compile(
    r"(?P<open>\{%-?)\s*set\s+(?P<target>\w+)\s*=\s*(?P<list>\w+\.\w+)\."
    r"(?:append\((?P<item>[^(){}%]+)\)|pop\(0\))\s*(?P<close>-?%\})"
)


@functools.lru_cache(maxsize=16)
def without_list_edits(template: str) -> str:
    """Return a template that renders the same, and changes no list in place."""

    def assignments(edit: re.Match[str]) -> str:
        name, item = edit["list"], edit["item"]
        result, rest = ("none", f"{name} + [{item}]") if item else (f"{name}[0]", f"{name}[1:]")
        first = f"{edit['open']} set {edit['target']} = {result} %}}"
        return f"{first}{{% set {name} = {rest} {edit['close']}"

    return _EDIT.sub(assignments, template)
