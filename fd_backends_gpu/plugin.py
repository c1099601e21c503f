"""The entry module of the NVIDIA backends."""

from __future__ import annotations

import dataclasses
import importlib.util
from typing import Any, Final

from fd_backends.contract import (
    Backend,
    Capabilities,
    Feature,
    ModelRunner,
    Probe,
    RunnerOptions,
    hookimpl,
)
from fd_backends_gpu import probes

_FEATURES: Final = frozenset({Feature.OVERLAP, Feature.GRAPHS, Feature.DETERMINISTIC})


class GpuBackend(Backend):
    name = "gpu"
    priority = 100
    capabilities = Capabilities(
        interface_version=1, dtypes=("bfloat16", "float16", "float32"), features=_FEATURES
    )
    max_num_seqs = 256
    max_num_batched_tokens = 8192

    def probe(self) -> Probe:
        return probes.probe_torch()

    def create_runner(self, options: RunnerOptions) -> ModelRunner[Any]:
        from fd_backends_gpu.device import Cuda

        return _runner(Cuda(probes.usable_devices()[options.device]), options)

    def emulated(self) -> Backend:
        return EmulatedGpuBackend()


class EmulatedGpuBackend(Backend):
    name = GpuBackend.name
    # The interpreter multiplies bfloat16 wrongly.
    capabilities = dataclasses.replace(GpuBackend.capabilities, dtypes=("float32", "float16"))
    max_num_seqs = 8

    def probe(self) -> Probe:
        if importlib.util.find_spec("triton") is None:
            return Probe(reason="Triton is not installed", remedy=probes.INSTALL)
        return Probe(devices=("Triton's interpreter",))

    def create_runner(self, options: RunnerOptions) -> ModelRunner[Any]:
        from fd_backends_gpu.emulation import Interpreter

        return _runner(Interpreter(), options)


def _runner(device: Any, options: RunnerOptions) -> ModelRunner[Any]:
    from fd_backends.runner import OpsRunner
    from fd_backends_gpu.ops import TritonOps

    ops = TritonOps(device, options.dtype, deterministic=options.deterministic)
    return OpsRunner(ops, enforce_eager=options.enforce_eager)


@hookimpl
def fd_backends_get_backends() -> list[Backend]:
    return [GpuBackend()]
