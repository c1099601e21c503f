"""Chooses the format of a model's tool calls, from its chat template or by a parser's name."""

from __future__ import annotations

import re
from typing import Final

from fd_backends.contract import ConfigError
from fd_backends.tool_calls import formats
from fd_backends.tool_calls.formats import CallFormat

# What is neither a list nor an object goes through `string`, and not through `tojson`.
_PYTHON_WORDS: Final = r"tojson[^{}]*\belse\s+\w+\s*\|\s*string"
_SIGNS: Final = (
    (formats.HARMONY, (r"<\|channel\|>", r"<\|message\|>")),
    (formats.GEMMA_4, (r"<\|tool_call>", r"<tool_call\|>")),
    (formats.KIMI, (r"<\|tool_call_argument_begin\|>",)),
    (formats.DEEPSEEK_V3, ("<｜tool▁sep｜>", "```json")),
    (formats.DEEPSEEK_V31, ("<｜tool▁sep｜>",)),
    (formats.GLM_45, ("<tool_call>", "<arg_key>")),
    (formats.QWEN_CODER, ("<tool_call>", "<function=", "<parameter=", _PYTHON_WORDS)),
    (formats.QWEN_XML, ("<tool_call>", "<function=", "<parameter=")),
    (formats.ERNIE, ("<tool_call>", "<response>")),
    (formats.HERMES, ("<tool_call>",)),
    (formats.MISTRAL_ARGS, (r"\[TOOL_CALLS\]", r"\[ARGS\]")),
    (formats.MISTRAL_ARRAY, (r"\[TOOL_CALLS\]",)),
    (formats.FUNCTOOLS, (r"functools\[",)),
    (formats.PHI4_MINI, (r"<\|/tool(_call)?\|>",)),
    (formats.GRANITE, (r"<\|tool_call\|>",)),
    (formats.LLAMA, (r'"name\\?":', r'"parameters\\?":', "ipython|python_tag|start_header_id")),
    (formats.GLM_4, (r"<\|assistant\|>", r"observation|\bmetadata\b")),
)
"""For each format, the patterns that its templates all hold. The first that fits is chosen."""

_PARSERS: Final[dict[str, tuple[CallFormat, ...]]] = {
    "auto": (),
    **dict.fromkeys(("hermes", "qwen25", "granite4"), (formats.HERMES,)),
    **dict.fromkeys(("qwen3_xml", "qwen3_coder"), (formats.QWEN_XML, formats.QWEN_CODER)),
    **dict.fromkeys(("llama3_json", "llama4_json"), (formats.LLAMA,)),
    "mistral": (formats.MISTRAL_ARRAY, formats.MISTRAL_ARGS),
    "mistral_array": (formats.MISTRAL_ARRAY,),
    "mistral_args": (formats.MISTRAL_ARGS,),
    "glm4": (formats.GLM_4,),
    **dict.fromkeys(("glm45", "glm47"), (formats.GLM_45,)),
    **dict.fromkeys(("ernie45", "ernie-x1", "ernie_x1", "ernie-45-vl-thinking"), (formats.ERNIE,)),
    "granite": (formats.GRANITE,),
    "phi4_mini_json": (formats.PHI4_MINI, formats.FUNCTOOLS),
    **dict.fromkeys(("deepseek_v3", "deepseek_r1"), (formats.DEEPSEEK_V3,)),
    "deepseek_v31": (formats.DEEPSEEK_V31,),
    "kimi_k2": (formats.KIMI,),
    "gemma4": (formats.GEMMA_4,),
    **dict.fromkeys(("openai", "harmony"), (formats.HARMONY,)),
}
"""The formats that each parser's name stands for. The template decides between several."""


def check_parser_name(name: str) -> None:
    """Raise `ConfigError` unless `--tool-call-parser` knows this name."""
    if name not in _PARSERS:
        raise ConfigError(
            f"--tool-call-parser: {name!r:.80} is not known; give one of {', '.join(_PARSERS)}"
        )


def choose_format(template: str, parser: str = "auto") -> CallFormat | None:
    """Return the format that `parser` names, or else the one that the template teaches, if any."""
    check_parser_name(parser)
    taught = next(
        (format_ for format_, signs in _SIGNS if all(re.search(sign, template) for sign in signs)),
        None,
    )
    named = _PARSERS[parser]
    return named[0] if named and taught not in named else taught
