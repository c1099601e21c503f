"""From `LLM`'s keywords, or from the command line's flags, to `EngineOptions`."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

from fd_backends.contract import ConfigError
from fd_backends.engine.entrypoints.foreign_options import FOREIGN_OPTIONS
from fd_backends.engine.options import EngineOptions
from fd_backends.support.text_files import read_text

ALIASES: Final = {"num_gpu_blocks_override": "num_blocks"}
"""The options that vLLM has under another name."""


def read_options(keywords: Mapping[str, Any], *, as_flags: bool = False) -> EngineOptions:
    """Check the keywords, and warn of those that have no effect. Raises `ConfigError`.

    `chat_template` may name a file here. With `as_flags`, messages spell names as flags.
    """

    def spelled(name: str) -> str:
        return f"--{name.replace('_', '-')}" if as_flags else name

    known = [field.name for field in dataclasses.fields(EngineOptions)]
    if unknown := keywords.keys() - {*known, *ALIASES, *FOREIGN_OPTIONS}:
        raise ConfigError(
            f"there is no option {', '.join(sorted(unknown))}; there are: {', '.join(known)}"
        )
    # In vLLM, None asks for any option's default.
    own = {name: value for name, value in keywords.items() if name in known and value is not None}
    for alias, name in ALIASES.items():
        if (value := keywords.get(alias)) is not None:
            if own.get(name) not in (None, value):
                raise ConfigError(f"{spelled(name)} is given in two ways")
            own[name] = value
    overrides = own.get("hf_overrides")
    if isinstance(overrides, Mapping) and (length := overrides.get("max_model_len")):
        # Scripts for vLLM give it there, beside a RoPE scaling. It is no key of a config.
        if own.setdefault("max_model_len", length) != length:
            raise ConfigError(f"{spelled('max_model_len')} is given in two ways")
        own["hf_overrides"] = {**overrides, "max_model_len": None}
    if own.get("max_model_len") in (-1, "-1", "auto"):
        del own["max_model_len"]
    if isinstance(own.get("device"), str):
        own = _with_named_device(own)
    template = own.get("chat_template")
    if isinstance(template, os.PathLike) or (isinstance(template, str) and "{" not in template):
        own["chat_template"] = _template_file(Path(template), spelled("chat_template"))
    options = EngineOptions(**own)
    for name, value in keywords.items():
        if name in FOREIGN_OPTIONS:
            FOREIGN_OPTIONS[name].check(spelled(name), value)
    return options


def _with_named_device(options: dict[str, Any]) -> dict[str, Any]:
    """vLLM's `device` names a kind of device as torch does, and so a backend."""
    if not (found := re.fullmatch(r"(auto|cpu|cuda)(?::(\d{1,4}))?", options["device"])):
        return options
    backend = {"auto": "auto", "cpu": "cpu", "cuda": "gpu"}[found[1]]
    if found[1] != "auto" and options.get("backend", "auto") != "auto":
        raise ConfigError("beside backend, device must be a number")
    return (
        options
        | {"device": int(found[2] or 0)}
        | ({} if backend == "auto" else {"backend": backend})
    )


def keywords_of(options: EngineOptions) -> dict[str, Any]:
    """The keywords from which `read_options` makes these options again."""
    return {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}


def _template_file(path: Path, option: str) -> str:
    try:
        text = read_text(path)
    except OSError as error:
        raise ConfigError(f"{option} is neither a template nor a file: {error}") from None
    # An empty comment marks even a constant template as one, and not as a file's name.
    return text if "{" in text else f"{{##}}{text}"
