"""Loading plugins one by one, so that a broken one is reported and harms no other."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, NamedTuple

import pluggy

from fd_backends.contract import Backend, Capabilities
from fd_backends.contract.backend import SUPPORTED_INTERFACE_VERSIONS
from fd_backends.plugins import specs

_GROUP = "fd_backends"


@dataclass(frozen=True, slots=True)
class PluginFailure:
    """A plugin, or one thing that it offers, that cannot be used."""

    plugin: str
    cause: str

    def __str__(self) -> str:
        return f"plugin {self.plugin}: {self.cause}"


@dataclass(frozen=True, kw_only=True, slots=True)
class Plugins:
    """What the installed plugins offer."""

    backends: Mapping[str, Backend]
    """By name, the highest priority first."""
    sampling_hooks: Mapping[str, Callable[..., object]] = field(default_factory=dict)
    failures: tuple[PluginFailure, ...] = ()
    entry_points: Mapping[str, str] = field(default_factory=dict)
    """By backend name, the entry point's value."""
    models: Mapping[str, object] = field(default_factory=dict)
    """The model families, by architecture. The project's own run even if they are left out."""


def discover() -> Plugins:
    """Load every entry point of the group `fd_backends`. No framework or device is touched."""
    backends: dict[str, Backend] = {}
    hooks: dict[str, Callable[..., object]] = {}
    models: dict[str, object] = {}
    owners: dict[str, str] = {}
    failures, entry_points = [], {}

    def claim(what: str, plugin: str) -> bool:
        if what in owners:
            failures.append(
                PluginFailure(plugin, f"the {what} is already provided by {owners[what]}")
            )
            return False
        owners[what] = plugin
        return True

    for entry in sorted(metadata.entry_points(group=_GROUP), key=_precedence):
        plugin = f"{entry.name} ({entry.value})"
        try:
            offers = _load(entry)
        except (Exception, SystemExit) as error:
            failures.append(PluginFailure(plugin, f"{type(error).__name__}: {error}"))
            continue
        for backend in offers.backends:
            if problem := _problem_with(backend):
                failures.append(PluginFailure(plugin, problem))
            elif claim(f"backend {backend.name!r}", plugin):
                backends[backend.name], entry_points[backend.name] = backend, entry.value
        hooks |= {
            name: make
            for name, make in offers.sampling_hooks.items()
            if claim(f"sampling hook {name!r}", plugin)
        }
        # Our own families claim no name, so a plugin's goes on working once we have one too.
        models |= {
            name: family
            for name, family in offers.models.items()
            if _is_ours(entry) or claim(f"model {name!r}", plugin)
        }
    ranked = sorted(backends.values(), key=lambda backend: -backend.priority)
    return Plugins(
        backends={backend.name: backend for backend in ranked},
        sampling_hooks=hooks,
        failures=tuple(failures),
        entry_points=entry_points,
        models=models,
    )


def _is_ours(entry: metadata.EntryPoint) -> bool:
    return entry.dist is not None and entry.dist.name == "fd-backends"


def _precedence(entry: metadata.EntryPoint) -> tuple[bool, str, str]:
    """Our own plugins first, so that installing a package never changes what `cpu` means."""
    return not _is_ours(entry), entry.name, entry.value


class _Offers(NamedTuple):
    """What one plugin's hooks have returned."""

    backends: list[Any]
    sampling_hooks: dict[str, Callable[..., object]]
    models: dict[str, object]


def _load(entry: metadata.EntryPoint) -> _Offers:
    manager = pluggy.PluginManager(_GROUP)
    manager.add_hookspecs(specs)
    module = entry.load()
    manager.register(module)
    manager.check_pending()  # A misspelt hook would otherwise never be called.
    if not manager.get_hookcallers(module):
        raise TypeError("it marks no function with @hookimpl")
    hook = manager.hook
    return _Offers(
        [backend for found in hook.fd_backends_get_backends() for backend in found],
        {
            name: make
            for found in hook.fd_backends_get_sampling_hooks()
            for name, make in found.items()
        },
        {name: family for found in hook.fd_backends_get_models() for name, family in found.items()},
    )


def _problem_with(backend: object) -> str | None:
    if not isinstance(backend, Backend):
        return f"{backend!r} is not an instance of Backend"
    name, capabilities = getattr(backend, "name", None), getattr(backend, "capabilities", None)
    if not isinstance(name, str) or name in ("", "auto") or not isinstance(backend.priority, int):
        return f"{type(backend).__name__} needs a name other than 'auto' and an integer priority"
    if not isinstance(capabilities, Capabilities) or not capabilities.dtypes:
        return f"the backend {name!r} needs Capabilities with at least one dtype"
    sizes = backend.block_sizes
    if not isinstance(sizes, tuple | list) or not all(type(n) is int and n > 0 for n in sizes):
        return (
            f"the backend {name!r} needs a tuple of positive integers as block_sizes, not {sizes!r}"
        )
    if capabilities.interface_version not in SUPPORTED_INTERFACE_VERSIONS:
        supported = ", ".join(map(str, SUPPORTED_INTERFACE_VERSIONS))
        return (
            f"the backend {name!r} has interface version {capabilities.interface_version}, "
            f"and this release supports {supported}"
        )
    return None
