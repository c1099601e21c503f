"""The hooks that a module in the entry-point group `fd_backends` may implement."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import pluggy

from fd_backends.contract import Backend

_hookspec = pluggy.HookspecMarker("fd_backends")


@_hookspec
def fd_backends_get_backends() -> Iterable[Backend]:
    """Return the plugin's backends, whether or not their devices are present."""
    raise NotImplementedError


@_hookspec
def fd_backends_get_sampling_hooks() -> Mapping[str, Callable[..., object]]:
    """Return, by name, callables that make a processor or an observer from keyword arguments."""
    raise NotImplementedError


@_hookspec
def fd_backends_get_models() -> Mapping[str, object]:
    """Return `fd_backends.models.ModelFamily` objects, by their names in `architectures`."""
    raise NotImplementedError
