"""`EngineOptions`' fields as flags."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
import typing
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Annotated, Any, Final

import typer

from fd_backends.contract import ConfigError
from fd_backends.engine import LLM, EngineOptions

if TYPE_CHECKING:
    from fd_backends.cluster.workers import Workers

DEFAULT_MODEL: Final = "HuggingFaceTB/SmolLM2-135M-Instruct"

_DEFAULTS: Final = {"model": DEFAULT_MODEL} | dataclasses.asdict(EngineOptions())
_JSON_OPTIONS: Final = ("hf_overrides", "speculative_config")


class Load:
    """Holds the engine's flags of one command, and loads the model with them when it is called.

    Keyword arguments of the call are engine options that the command also takes under an alias.
    """

    def __init__(self, flags: dict[str, Any]) -> None:
        self._replicas = flags.pop("replicas", None)
        self._ray_address = flags.pop("ray_address", None)
        self.uses_ray = bool(self._replicas or self._ray_address)
        self.model: str = flags["model"]
        self.seed: int | None = flags["seed"]
        self._flags = flags

    def _chosen(self, aliased: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in aliased.items() if value is not None}
        for name, value in given.items():
            if self._flags.get(name, value) not in (_DEFAULTS[name], value):
                raise ConfigError(f"--{name.replace('_', '-')} is given in two ways")
        return self._flags | given

    def __call__(self, **aliased: Any) -> LLM:
        if self.uses_ray:
            raise ConfigError("--replicas and --ray-address need --input")
        return LLM(**self._chosen(aliased))

    def options(self) -> EngineOptions:
        """Return the flags as `EngineOptions`, without loading anything."""
        return EngineOptions(**{name: v for name, v in self._flags.items() if name != "model"})

    def on_ray(self, **aliased: Any) -> AbstractContextManager[Workers]:
        """Return a context that connects to Ray, and describes the engines to start there."""
        from fd_backends.cluster.workers import on_ray

        chosen = self._chosen(aliased)
        model = chosen.pop("model")
        return on_ray(model, EngineOptions(**chosen), self._replicas or 1, self._ray_address)


def with_engine_flags(command: Callable[..., None], *, ray: bool) -> Callable[..., None]:
    """Replace the command's first parameter, a `Load`, by `--model` and the engine's flags."""
    own = [*inspect.signature(command, eval_str=True).parameters.values()][1:]
    hints = typing.get_type_hints(EngineOptions) | dict.fromkeys(_JSON_OPTIONS, str | None)
    flags = [_flag("model", str, DEFAULT_MODEL, "A hub name or a folder.")] + [
        _flag(field.name, hints[field.name], field.default, field.metadata["help"])
        for field in dataclasses.fields(EngineOptions)
        if field.name not in (parameter.name for parameter in own)
    ]
    if ray:
        flags += [
            _flag("replicas", int | None, None, "Run this many engines, on Ray.", min=1, max=4096),
            _flag("ray_address", str | None, None, "A Ray cluster; by default, one is started."),
        ]

    @functools.wraps(command)
    def run(invocation: typer.Context, **arguments: Any) -> None:
        options = {flag.name: arguments.pop(flag.name) for flag in flags}
        source = invocation.get_parameter_source("block_size")
        if source and source.name == "DEFAULT":  # Parsing has made a plain 16 of it.
            options["block_size"] = _DEFAULTS["block_size"]
        for name in _JSON_OPTIONS:
            try:
                options[name] = None if options[name] is None else json.loads(options[name])
            except (ValueError, RecursionError) as error:
                flag = name.replace("_", "-")
                raise ConfigError(f"--{flag} is not valid JSON: {error}") from None
        command(Load(options), **arguments)

    kind = inspect.Parameter.KEYWORD_ONLY
    parameters = [*own, *flags, inspect.Parameter("invocation", kind, annotation=typer.Context)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _flag(name: str, kind: Any, default: Any, help_: str, **limits: Any) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(help=help_, **limits)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
