"""The backends `numpy` and `torch-cpu`."""

from __future__ import annotations

import platform
from typing import Any

from fd_backends.contract import (
    Backend,
    Capabilities,
    Feature,
    ModelRunner,
    Probe,
    RunnerOptions,
    hookimpl,
)


class NumpyBackend(Backend):
    """The `numpy` backend, which runs the ops' definitions on any CPU, slowly."""

    name = "numpy"
    priority = 10
    capabilities = Capabilities(
        interface_version=1,
        dtypes=("float32",),
        features=frozenset({Feature.WEIGHT_UPDATE, Feature.INT8_ACTIVATIONS}),
    )

    def probe(self) -> Probe:
        return Probe(devices=(f"{platform.machine()} CPU",))

    def create_runner(self, options: RunnerOptions) -> ModelRunner[Any]:
        from fd_backends.ops.numpy.portable import NumpyOps
        from fd_backends.runner import OpsRunner

        return OpsRunner(NumpyOps(), options)


class TorchCpuBackend(Backend):
    """The `torch-cpu` backend, which runs the portable torch ops on the CPU."""

    name = "torch-cpu"
    priority = 20
    capabilities = Capabilities(
        interface_version=1,
        dtypes=("float32", "bfloat16", "float16"),
        features=frozenset({Feature.WEIGHT_UPDATE, Feature.TENSOR_PARALLEL}),
    )
    ranks_share_device = True

    def probe(self) -> Probe:
        return Probe(devices=(f"{platform.machine()} CPU",))

    def create_runner(self, options: RunnerOptions) -> ModelRunner[Any]:
        from fd_backends.ops.torch.portable import TorchOps
        from fd_backends.runner import OpsRunner

        return OpsRunner(TorchOps("cpu", options.dtype), options)


@hookimpl
def fd_backends_get_backends() -> list[Backend]:
    """Register the `numpy` and `torch-cpu` backends."""
    return [NumpyBackend(), TorchCpuBackend()]
