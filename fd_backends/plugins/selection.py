"""Choosing among the discovered backends."""

from __future__ import annotations

import logging

from fd_backends.contract import (
    Backend,
    BackendUnavailableError,
    ConfigError,
    Feature,
    Probe,
    UnsupportedError,
)
from fd_backends.contract.backend import USUAL_BLOCK_SIZE
from fd_backends.plugins.discovery import Plugins

logger = logging.getLogger(__name__)


def probe(backend: Backend) -> Probe:
    """The backend's probe. One that raises has found no device."""
    try:
        return backend.probe()
    except Exception as error:
        return Probe(reason=f"its probe raised {type(error).__name__}: {error}")


def choose_backend(plugins: Plugins, name: str, *, emulate: bool = False) -> tuple[Backend, Probe]:
    """The named backend or, for "auto", the best available one; and the devices that it found."""
    if name == "auto":
        if emulate:
            raise ConfigError("emulate needs a named backend; `auto` never chooses an emulation")
        return _best_available(plugins)
    if name not in plugins.backends:
        causes = "".join(f"; {failure}" for failure in plugins.failures)
        raise BackendUnavailableError(
            f"there is no backend {name!r}; installed are: "
            f"{', '.join(plugins.backends) or 'none'}{causes}"
        )
    backend = plugins.backends[name].emulated() if emulate else plugins.backends[name]
    if not (found := probe(backend)).devices:
        raise BackendUnavailableError(_why_not(backend, found))
    return backend, found


def _best_available(plugins: Plugins) -> tuple[Backend, Probe]:
    """Only a chip that is there, and cannot be used, is worth a warning."""
    passed_over: list[str] = []
    unusable: list[str] = []
    for backend in plugins.backends.values():
        if (found := probe(backend)).devices:
            if unusable:
                logger.warning("%s", "; ".join([f"chose the backend {backend.name!r}", *unusable]))
            return backend, found
        passed_over.append(_why_not(backend, found))
        unusable += [] if found.no_chip else passed_over[-1:]
    causes = [*passed_over, *map(str, plugins.failures)] or ["no plugin is installed"]
    raise BackendUnavailableError(f"no backend can run: {'; '.join(causes)}")


def _why_not(backend: Backend, found: Probe) -> str:
    remedy = f". To mend it: {found.remedy}" if found.remedy else ""
    return f"the backend {backend.name!r} is unavailable: {found.reason}{remedy}"


def require_feature(backend: Backend, feature: Feature, asked_for: str) -> None:
    """Refuse what was asked for, unless the backend declares the feature that it needs."""
    if feature not in backend.capabilities.features:
        raise UnsupportedError(
            f"{asked_for}: the backend {backend.name!r} does not declare the feature "
            f"{feature.value!r}"
        )


def choose_block_size(backend: Backend, asked: int | None) -> int:
    """The size that was asked for, if the backend takes it, or else the backend's default."""
    declared = backend.block_sizes
    if asked is None:
        return declared[0] if declared else USUAL_BLOCK_SIZE
    if declared and asked not in declared:
        sizes = (
            f"the backend {backend.name!r} is made for blocks of {', '.join(map(str, declared))}"
        )
        if not backend.takes_other_block_sizes:
            raise UnsupportedError(f"block_size={asked}: {sizes}; leave the option out")
        logger.warning("block_size=%d works, but more slowly: %s", asked, sizes)
    return asked


def check_devices(backend: Backend, found: Probe, first: int, ranks: int) -> None:
    """Refuse a choice of devices that the backend did not find, or cannot shard over."""
    has = f"the backend {backend.name!r} found {len(found.devices)}, counted from 0"
    if not 0 <= first < len(found.devices):
        raise ConfigError(f"device={first}: {has}")
    if ranks > 1:
        require_feature(backend, Feature.TENSOR_PARALLEL, "tensor_parallel_size")
    if not backend.ranks_share_device and first + ranks > len(found.devices):
        raise ConfigError(f"tensor_parallel_size={ranks} needs devices from {first} on; {has}")
