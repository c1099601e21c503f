"""An entry module: the three Paddle backends in 16 bits, on stand-ins for all their kernels."""

import collections
import dataclasses

from fd_backends.contract import Backend, Feature, Probe, RunnerOptions, hookimpl
from fd_backends_gpu.plugin import GpuPaddleBackend
from fd_backends_metax.plugin import MetaxBackend
from fd_backends_xpu.plugin import XpuBackend


def make_ops(backend, options, *, emulated=False):
    """The backend's ops as on its chip, but on Paddle's CPU."""
    from fd_backends_gpu.paddle_ops import CudaPaddleOps
    from fd_backends_metax.ops import MetaxOps
    from fd_backends_xpu.ops import XpuOps

    if backend == "metax":
        return MetaxOps("cpu", options, simulated=emulated)
    if backend == "xpu":
        return XpuOps("cpu", options.dtype, emulated=emulated)
    return CudaPaddleOps("cpu", options, emulated=emulated)


def emulated(backend):
    """The backend's ops with its own emulation, in float32."""
    return make_ops(backend, RunnerOptions(dtype="float32"), emulated=True)


class Pretended(Backend):
    takes_other_block_sizes = True

    def __init__(self, real):
        self.name, self.block_sizes, self._real = f"pretended-{real.name}", real.block_sizes, real
        features = real.capabilities.features - {Feature.TENSOR_PARALLEL}
        self.capabilities = dataclasses.replace(
            real.capabilities, dtypes=("bfloat16", "float16"), features=features
        )
        self._chip = None

    def probe(self):
        return Probe(devices=("Stand-ins",))

    def create_runner(self, options):
        import pytest

        from fd_backends.runner import OpsRunner
        from tests.ops.paddle.stand_ins import Chip, widen_missing_kernels

        if self._chip is None:  # For the rest of the process.
            self._chip = Chip(patch := pytest.MonkeyPatch(), ignores_scale="metax" in self.name)
            widen_missing_kernels(patch)
            self._chip.launched = collections.deque(maxlen=0)  # A growing list would be a leak.
        self._chip.graphs.clear()
        return OpsRunner(make_ops(self._real.name, options), options)


@hookimpl
def fd_backends_get_backends():
    return [Pretended(real()) for real in (GpuPaddleBackend, MetaxBackend, XpuBackend)]
