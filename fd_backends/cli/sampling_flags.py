"""The sampling flags that `generate` and `chat` share."""

from __future__ import annotations

from typing import Annotated, Any

from typer import Option

from fd_backends.sampling.params import MODEL_DEFAULTS, SamplingParams

SystemFlag = Annotated[str | None, Option(help="A system message.")]
TemperatureFlag = Annotated[float | None, Option(help="0 is greedy; by default, the model's.")]
TopPFlag = Annotated[float | None, Option(help="By default, the model's.")]
TopKFlag = Annotated[int | None, Option(help="By default, the model's.")]


def sampling_params(**given: Any) -> SamplingParams:
    """Return params with these fields. The others take the model's defaults, where it has any."""
    unset: dict[str, Any] = dict.fromkeys(MODEL_DEFAULTS)
    return SamplingParams(**unset | given)
