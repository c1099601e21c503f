"""`Placement`: the Ray that runs some engines, and what each of them asks it for."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final
from unittest import mock

from fd_backends.contract import Backend, ConfigError, EngineError, Feature
from fd_backends.engine import Engine, EngineOptions
from fd_backends.engine.speculation.config import read_speculative_config
from fd_backends.plugins import discover
from fd_backends.plugins.selection import choose_backend
from fd_backends.support.host import usable_cpus

logger = logging.getLogger(__name__)

_BUILT_IN: Final = ("CPU", "GPU")
_NUMBERED: Final = "RAY_custom_unit_instance_resources"


@dataclass(frozen=True, kw_only=True, slots=True)
class Placement:
    """Describes the engines to run on Ray: their number, their model and what each needs."""

    count: int
    model: str
    options: EngineOptions
    resource: str
    cpus: int

    def request(self) -> dict[str, Any]:
        """Return the options with which Ray reserves CPUs and devices for one worker."""
        devices = self.options.tensor_parallel_size
        if self.resource in _BUILT_IN:
            return {"num_cpus": self.cpus, "num_gpus": devices * (self.resource == "GPU")}
        return {"num_cpus": self.cpus, "resources": {self.resource: devices}}

    def start_engine(self) -> Engine:
        """Start the engine inside a worker, on the devices that Ray gave it.

        For a kind of chip that Ray knows, it hides the other workers' devices. For any other kind,
        it only tells the worker its devices' numbers.
        """
        import ray

        if self.resource in {
            "CPU",
            *ray._private.accelerators.get_all_accelerator_resource_names(),
        }:
            return Engine(self.model, self.options)
        if self.resource not in os.environ.get(_NUMBERED, "").split(","):  # All would get device 0.
            raise ConfigError(f"start each node of the cluster with {_NUMBERED}={self.resource}")
        given = ray._private.worker.global_worker.core_worker.resource_ids()[self.resource]
        ids, ranks = sorted(index for index, _ in given), self.options.tensor_parallel_size
        if ids != list(range(ids[0], ids[0] + ranks)):
            raise ConfigError(f"Ray gave the {self.resource} devices {ids}, not {ranks} in a row")
        return Engine(self.model, dataclasses.replace(self.options, device=ids[0]))


def _start_local_ray(backend: Backend, devices: int, placement: Placement) -> None:
    """On the loopback alone. It sends nothing anywhere, and has no dashboard."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On any system, this binds it there.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # With either of these, Serve listens on every interface.
    os.environ["RAY_SERVE_ENABLE_HA_PROXY"] = os.environ["RAY_SERVE_ENABLE_DIRECT_INGRESS"] = "0"
    own = {} if backend.ray_resource in _BUILT_IN else {backend.ray_resource: devices}
    if own:
        os.environ[_NUMBERED] = backend.ray_resource
    import ray

    if ray._private.ray_constants.ENABLE_RAY_CLUSTER:
        raise ConfigError("Ray was imported too early to be kept on the loopback")
    # Even with the dashboard and the statistics off, that process asks cloud metadata addresses.
    with mock.patch.object(ray._private.node.Node, "start_api_server"):
        ray.init(
            address="local",
            num_cpus=placement.count * placement.cpus + 1,
            num_gpus=devices * (backend.ray_resource == "GPU"),
            resources=own,
            object_store_memory=1 << 29,
            include_dashboard=False,
            logging_level=logging.ERROR,
        )


def _choose(options: EngineOptions, count: int, address: str | None) -> tuple[Backend, int]:
    plugins = discover()
    if address:
        if options.backend not in plugins.backends:
            raise ConfigError("with --ray-address, name the cluster's backend with --backend")
        return plugins.backends[options.backend], 0
    backend, found = choose_backend(plugins, options.backend, emulate=options.emulate)
    needed = count * options.tensor_parallel_size
    if backend.ray_resource != "CPU" and needed > len(found.devices):
        raise ConfigError(f"--replicas needs {needed} devices, and there are {len(found.devices)}")
    return backend, len(found.devices)


def _absolute(name: Any) -> Any:
    """A worker starts in another directory, so it needs the whole path of a local model."""
    return str(Path(name).resolve()) if isinstance(name, str) and Path(name).exists() else name


def with_absolute_paths(options: EngineOptions) -> EngineOptions:
    """Return the options with the whole path of a local tokenizer, adapter or draft model."""
    speculation = options.speculative_config
    if speculation and (draft := read_speculative_config(speculation).model):
        speculation = {**speculation, "model": _absolute(draft)}
    return dataclasses.replace(
        options,
        tokenizer=_absolute(options.tokenizer),
        lora_adapter=_absolute(options.lora_adapter),
        speculative_config=speculation,
    )


def _warn_of_shortage(placement: Placement, there: Mapping[str, float]) -> None:
    """It is no error, since a cluster may grow."""
    each = {placement.resource: placement.options.tensor_parallel_size, "CPU": placement.cpus}
    for name, amount in each.items():
        if (needed := placement.count * amount) > (found := there.get(name, 0)):
            logger.warning("waiting for nodes: %d %s are needed, of %g", needed, name, found)


@contextlib.contextmanager
def on_ray(
    model: str, options: EngineOptions, count: int, address: str | None
) -> Iterator[Placement]:
    """Join the cluster at `address`, or start one on this machine."""
    if importlib.util.find_spec("ray") is None:
        raise ConfigError("--replicas and --ray-address need Ray. In a clone: pip install '.[ray]'")
    if address == "local":  # Ray would start one with its defaults, on every interface.
        raise ConfigError("for a Ray on this machine, leave --ray-address out and give --replicas")
    if options.device:
        raise ConfigError("--device cannot be used with Ray, which deals the devices out")
    backend, devices = _choose(options, count, address)
    shared = 1 if address or backend.ray_resource != "CPU" else usable_cpus() // count
    cpus = options.num_threads or max(1, shared)
    threads = cpus if Feature.NUM_THREADS in backend.capabilities.features else options.num_threads
    placement = Placement(
        count=count,
        model=_absolute(model),
        options=dataclasses.replace(
            with_absolute_paths(options), backend=backend.name, num_threads=threads
        ),
        resource=backend.ray_resource,
        cpus=cpus,
    )
    # Or every job of Ray Data would print an error about Ray Data's own arguments.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    if address:  # Ray would try a wrong one 20 times, for about 40 s each.
        os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")
    else:
        _start_local_ray(backend, devices, placement)
    import ray

    with contextlib.redirect_stdout(sys.stderr):  # Ray prints there when a worker dies.
        try:
            if address:
                ray.init(address=address, logging_level=logging.ERROR)
                _warn_of_shortage(placement, ray.cluster_resources())
            yield placement
        except ray.exceptions.RayError as error:
            raise EngineError(f"a Ray worker failed: {last_line(str(error))}") from error
        finally:
            ray.shutdown()


def last_line(traceback: str) -> str:
    """Return the last line of a traceback, since Ray reports a worker's error as a whole one."""
    return traceback.strip().rpartition("\n")[2]
