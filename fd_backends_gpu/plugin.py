"""The entry module of the NVIDIA backends."""

from __future__ import annotations

import dataclasses
import importlib.util
from typing import Any, Final

from fd_backends.contract import (
    Backend,
    BackendUnavailableError,
    Capabilities,
    Feature,
    ModelRunner,
    Ops,
    Probe,
    RunnerOptions,
    hookimpl,
)
from fd_backends.ops import PaddleBackend
from fd_backends_gpu import probes

_SHARED: Final = frozenset({Feature.GRAPHS, Feature.WEIGHT_UPDATE, Feature.TENSOR_PARALLEL})
_FEATURES: Final = _SHARED | {Feature.OVERLAP, Feature.DETERMINISTIC}


class GpuBackend(Backend):
    """The `gpu` backend, which runs Triton kernels on NVIDIA GPUs through torch."""

    name = "gpu"
    priority = 100
    ray_resource = "GPU"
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
    """The `gpu` backend without a GPU: its kernels run in Triton's interpreter."""

    name = GpuBackend.name
    # The interpreter multiplies bfloat16 wrongly.
    capabilities = dataclasses.replace(
        GpuBackend.capabilities,
        dtypes=("float32", "float16"),
        features=_FEATURES - {Feature.TENSOR_PARALLEL},
    )
    max_num_seqs = 8

    def probe(self) -> Probe:
        if importlib.util.find_spec("triton") is None:
            return Probe(reason="Triton is not installed", remedy=probes.INSTALL)
        return Probe(devices=("Triton's interpreter",))

    def create_runner(self, options: RunnerOptions) -> ModelRunner[Any]:
        from fd_backends_gpu.emulation import Interpreter

        return _runner(Interpreter(), options)


class GpuPaddleBackend(PaddleBackend):
    """The `gpu-paddle` backend, which runs on NVIDIA GPUs through Paddle's CUDA build."""

    name = "gpu-paddle"
    priority = 90
    ray_resource = "GPU"
    capabilities = dataclasses.replace(GpuBackend.capabilities, features=_SHARED)
    distribution = "paddlepaddle-gpu"
    visible_devices = "CUDA_VISIBLE_DEVICES"
    block_sizes = (64, 32, 128)

    @property
    def install(self) -> str:  # type: ignore[override]
        """The command that installs the build for this machine's cards."""
        return probes.install_paddle(probes.newest_capability())

    def sees_chip(self) -> bool:
        return probes.has_driver()

    def devices(self) -> tuple[str, ...]:
        import paddle

        if paddle.is_compiled_with_rocm() or not paddle.is_compiled_with_cuda():
            raise self.wrong_build_error()
        cuda = paddle.device.cuda
        found = map(cuda.get_device_properties, range(cuda.device_count()))
        devices = [(device.name, (device.major, device.minor)) for device in found]
        if refused := [name for name, version in devices if not probes.is_usable(name, version)]:
            raise BackendUnavailableError(
                f"{probes.NEEDED}, and found {refused}; {self.visible_devices} can hide them"
            )
        built_for = tuple(map(int, str(paddle.version.cuda()).split(".")[:2]))
        if too_new := [name for name, version in devices if built_for < probes.cuda_for(version)]:
            raise BackendUnavailableError(
                f"this build of Paddle is for CUDA {paddle.version.cuda()}, and has no kernels for "
                f"{too_new[0]}; run: pip uninstall {self.distribution} && "
                f"{probes.install_paddle(max(version for _, version in devices))}"
            )
        return tuple(name for name, _ in devices)

    def create_ops(self, options: RunnerOptions) -> Ops:
        from fd_backends_gpu.paddle_ops import CudaPaddleOps

        device = "cpu" if self.emulating else f"gpu:{options.device}"
        return CudaPaddleOps(device, options, emulated=self.emulating)


def _runner(device: Any, options: RunnerOptions) -> ModelRunner[Any]:
    from fd_backends.runner import OpsRunner
    from fd_backends_gpu.ops import TritonOps

    ops = TritonOps(device, options.dtype, deterministic=options.deterministic)
    return OpsRunner(ops, options)


@hookimpl
def fd_backends_get_backends() -> list[Backend]:
    """Register the `gpu` and `gpu-paddle` backends."""
    return [GpuBackend(), GpuPaddleBackend()]
