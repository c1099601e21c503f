"""The bodies of the routes that an RL trainer calls. Each field may also stand in the query."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BeforeValidator, WithJsonSchema

from fd_backends.server.protocol.base import Described, NonEmptyString, RequestModel, only


class PauseRequest(RequestModel):
    """Holds new requests until the server is resumed."""

    mode: Literal["abort", "wait"] = "abort"
    """Whether running requests are aborted, as in FastDeploy, or waited for."""


class ResumeRequest(RequestModel):
    """Ends a pause. It has no fields."""


class SleepRequest(RequestModel):
    """Frees the device's memory until the server is woken."""

    tags: NonEmptyString | None = None
    """What to free: `weight` (or `weights`), `kv_cache`, or by default both, joined by a comma."""
    level: (
        Annotated[
            Literal["0", "1", "2"],
            BeforeValidator(str),  # A query holds text, and a JSON body may hold a number.
            WithJsonSchema({"enum": [0, 1, 2, "0", "1", "2"]}),
        ]
        | None
    ) = None
    """0 keeps the weights on the device, 1 moves them to the host, and 2 discards them."""


class WakeUpRequest(RequestModel):
    """Restores what a sleep has freed."""

    tags: NonEmptyString | None = None
    """What to restore, in the same words as for a sleep. The default is everything."""


class UpdateWeightsRequest(RequestModel):
    """Replaces the model's weights from a checkpoint or an adapter under `--weights-dir`."""

    version: (
        Annotated[NonEmptyString | int, Described("an integer, or a string that is not empty")]
        | None
    ) = None
    """The name of the new weights, which replies report as `weight_version`."""
    path: NonEmptyString | None = None
    """A folder or GGUF file under `--weights-dir`. By default `version`, or else that folder."""
    verify_checksum: Annotated[
        Literal[False],
        only(False),
        BeforeValidator(lambda value: False if value == "false" else value),  # From a query.
    ] = False
    """FastDeploy's field for weights that come over a network. Only false is accepted."""
