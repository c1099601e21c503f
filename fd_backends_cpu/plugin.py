"""The entry module of the `cpu` backend."""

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
from fd_backends.ops import usable_cpus


class CpuBackend(Backend):
    """The `cpu` backend, which runs native SIMD kernels on the host's processor."""

    name = "cpu"
    priority = 50
    capabilities = Capabilities(
        interface_version=1,
        dtypes=("float32",),
        features=frozenset(
            {
                Feature.BATCH_INVARIANT,
                Feature.OVERLAP,
                Feature.NUM_THREADS,
                Feature.WEIGHT_UPDATE,
                Feature.INT8_ACTIVATIONS,
            }
        ),
    )

    def probe(self) -> Probe:
        try:
            from fd_backends_cpu.variants import choose_variant
        except ImportError as error:
            return Probe(
                reason=(
                    f"its kernels are not built ({error}); they need a C++20 compiler and "
                    "Python's headers"
                ),
                remedy=(
                    "install g++ or clang, then in the source folder: "
                    "pip install --force-reinstall --no-deps --no-cache-dir ."
                ),
            )
        return Probe(
            devices=(f"{platform.machine()} CPU, {choose_variant()}, {usable_cpus()} usable cores",)
        )

    def create_runner(self, options: RunnerOptions) -> ModelRunner[Any]:
        from fd_backends.runner import OpsRunner
        from fd_backends_cpu.ops import CpuOps
        from fd_backends_cpu.variants import choose_variant

        return OpsRunner(CpuOps(choose_variant(), options.num_threads or usable_cpus()), options)


@hookimpl
def fd_backends_get_backends() -> list[Backend]:
    """Register the `cpu` backend."""
    return [CpuBackend()]
