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
from fd_backends.engine.entrypoints.foreign_options import FOREIGN_OPTIONS
from fd_backends.engine.entrypoints.keywords import ALIASES, keywords_of, read_options
from fd_backends.engine.options import SIZE_OPTIONS

if TYPE_CHECKING:
    from fd_backends.cluster.placement import Placement

DEFAULT_MODEL: Final = "HuggingFaceTB/SmolLM2-135M-Instruct"

_JSON_OPTIONS: Final = ("hf_overrides", "speculative_config")


class Load:
    """Holds the engine's flags that were given to a command, and loads the model when called."""

    def __init__(self, flags: dict[str, Any], invocation: typer.Context) -> None:
        self.was_given = functools.partial(was_given, invocation)
        self._replicas = flags.pop("replicas", None)
        self._ray_address = flags.pop("ray_address", None)
        self.uses_ray = bool(self._replicas or self._ray_address)
        self.model: str = flags.pop("model", DEFAULT_MODEL)
        self.options = read_options(flags, as_flags=True)

    def take(self, *, model: str | None, **options: Any) -> None:
        """Add the values that a command takes in a form of its own."""
        if model and self.model not in (DEFAULT_MODEL, model):
            raise ConfigError("--model is given in two ways")
        self.model = model or self.model
        self.options = dataclasses.replace(self.options, **options)

    def __call__(self) -> LLM:
        if self.uses_ray:
            raise ConfigError("--replicas and --ray-address need --input")
        return LLM(self.model, **keywords_of(self.options))

    def on_ray(self) -> AbstractContextManager[Placement]:
        """Return a context that connects to Ray, and describes the engines to start there."""
        from fd_backends.cluster.placement import on_ray

        return on_ray(self.model, self.options, self._replicas or 1, self._ray_address)


def with_engine_flags(
    command: Callable[..., None], *, ray: bool, foreign: bool = False
) -> Callable[..., None]:
    """Replace the command's first parameter, a `Load`, by `--model` and the engine's flags.

    With `foreign`, it also takes the flags that only vLLM and FastDeploy have a use for.
    """
    own = [*inspect.signature(command, eval_str=True).parameters.values()][1:]
    flags = [_flag("model", str, DEFAULT_MODEL, help="A hub name or a folder."), *_option_flags()]
    if ray:
        flags += [
            _flag(
                "replicas", int | None, None, help="Run this many engines, on Ray.", min=1, max=4096
            ),
            _flag(
                "ray_address", str | None, None, help="A Ray cluster; by default, one is started."
            ),
        ]
    if foreign:
        flags += [_flag(alias, int | None, None, hidden=True) for alias in ALIASES]
        flags += [
            _flag(name, option.kind | None, option.flag_default, hidden=True)
            for name, option in FOREIGN_OPTIONS.items()
        ]
    flags = [flag for flag in flags if flag.name not in (parameter.name for parameter in own)]

    @functools.wraps(command)
    def run(invocation: typer.Context, **arguments: Any) -> None:
        values = {flag.name: arguments.pop(flag.name) for flag in flags}
        given = {name: value for name, value in values.items() if was_given(invocation, name)}
        for name in given.keys() & _JSON_OPTIONS:
            try:
                given[name] = json.loads(given[name])
            except (ValueError, RecursionError) as error:
                flag = name.replace("_", "-")
                raise ConfigError(f"--{flag} is not valid JSON: {error}") from None
        command(Load(given, invocation), **arguments)

    kind = inspect.Parameter.KEYWORD_ONLY
    parameters = [*own, *flags, inspect.Parameter("invocation", kind, annotation=typer.Context)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def was_given(invocation: typer.Context, name: str) -> bool:
    """Whether a parameter's value came from the user, even if it equals the default."""
    source = invocation.get_parameter_source(name)
    return source is None or source.name != "DEFAULT"


def _option_flags() -> list[inspect.Parameter]:
    as_text = dict.fromkeys((*_JSON_OPTIONS, *SIZE_OPTIONS, "lora_adapter"), str | None)
    hints = typing.get_type_hints(EngineOptions) | as_text
    return [
        _flag(field.name, hints[field.name], field.default, help=field.metadata["help"])
        for field in dataclasses.fields(EngineOptions)
    ]


def _flag(name: str, kind: Any, default: Any, **settings: Any) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(**settings)]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
