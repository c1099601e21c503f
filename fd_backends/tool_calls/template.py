"""Reads from a chat template's source in which shape it wants tools, calls and their results."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final, Literal

_RESULT_ROLES: Final = ("tool", "observation", "ipython", "tool_response")
_ARGUMENTS: Final = r"""arguments(?:['"]\])?\s*"""
_TOOLS_OF_MESSAGE: Final = r"""\w(?:\.tools\b|\[['"]tools['"]\]|\.get\(['"]tools['"])"""


def template_source(template: str | Mapping[str, str] | None, *, has_tools: bool) -> str:
    """Return the text of the template that transformers will use. A tokenizer may have several."""
    if isinstance(template, Mapping):
        return template.get("tool_use" if has_tools and "tool_use" in template else "default", "")
    return template or ""


def keys_read_by(template: str) -> frozenset[str]:
    """Return the names that a template may look up in a message, as attributes or in quotes."""
    return frozenset(re.findall(r"""(?<=[\w\]]\.)\w+|(?<=['"])[\w-]+(?=['"])""", template))


@dataclass(frozen=True, kw_only=True, slots=True)
class TemplateTraits:
    """Says what one chat template expects of a conversation with tools."""

    shows_tools: bool
    """Whether it has a place for the list of tools."""
    tools_in_message: bool
    """Whether that place is the key `tools` of a system message, as in GLM-4's first template."""
    tools_as_text: bool
    """Whether that key must hold JSON text."""
    shows_calls: bool
    """Whether it writes a message's `tool_calls` itself."""
    arguments: Literal["object", "text", "either"]
    """What a call's arguments must be."""
    tests_for_null_content: bool
    demands_short_ids: bool
    """Whether it refuses a call's id unless that has nine characters, as Mistral's do."""
    result_role: str | None
    """The role that it names for a tool's result. Some templates print any role as it is."""

    @classmethod
    def of(cls, template: str) -> TemplateTraits:
        """Read the traits from a template's source."""

        def has(pattern: str) -> bool:
            return re.search(pattern, template) is not None

        takes_object = has(rf"{_ARGUMENTS}(\|\s*(tojson|items)|\.items|is mapping)")
        arguments: Literal["object", "text", "either"] = "object"
        if has(rf"{_ARGUMENTS}is (not )?string"):
            arguments = "either"
        elif has(rf"{_ARGUMENTS}(\+|~|-?}}}})") and not takes_object:
            arguments = "text"
        return cls(
            shows_tools=has(r"\btools\b"),
            tools_in_message=has(_TOOLS_OF_MESSAGE) and not has(r"if (not )?tools\b"),
            tools_as_text=has(rf"{_TOOLS_OF_MESSAGE}\s*\+"),
            shows_calls="tool_calls" in template,
            arguments=arguments,
            tests_for_null_content=has(r"""content(['"]\])? is (not )?none"""),
            demands_short_ids=has(r"length\)?\s*(!=|==|<)\s*9\b"),
            result_role=next((role for role in _RESULT_ROLES if has(f"""['"]{role}['"]""")), None),
        )
