"""`EngineOptions`' fields as flags."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
import typing
from collections.abc import Callable
from typing import Annotated, Any, Final

import typer

from fd_backends.contract import ConfigError
from fd_backends.engine import LLM, EngineOptions

DEFAULT_MODEL: Final = "HuggingFaceTB/SmolLM2-135M-Instruct"

Load = Callable[..., LLM]
"""Its keywords are options that the command has a second spelling for. None is not given."""


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's first parameter, a `Load`, by `--model` and the engine's flags."""
    own = [*inspect.signature(command, eval_str=True).parameters.values()][1:]
    hints = typing.get_type_hints(EngineOptions) | {"hf_overrides": str | None}
    flags = [_flag("model", str, DEFAULT_MODEL, "A hub name or a folder.")] + [
        _flag(field.name, hints[field.name], field.default, field.metadata["help"])
        for field in dataclasses.fields(EngineOptions)
        if field.name not in (parameter.name for parameter in own)
    ]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        options = {flag.name: arguments.pop(flag.name) for flag in flags}
        if options["hf_overrides"] is not None:
            try:
                options["hf_overrides"] = json.loads(options["hf_overrides"])
            except ValueError as error:
                raise ConfigError(f"--hf-overrides is not valid JSON: {error}") from None

        def load(**respelt: Any) -> LLM:
            given = {name: value for name, value in respelt.items() if value is not None}
            for flag in flags:
                if flag.name in given and options[flag.name] not in (
                    flag.default,
                    given[flag.name],
                ):
                    raise ConfigError(f"--{flag.name.replace('_', '-')} is given in two ways")
            return LLM(**options | given)

        command(load, **arguments)

    parameters = [*own, *flags]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _flag(name: str, kind: Any, default: Any, help_: str) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(help=help_)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
