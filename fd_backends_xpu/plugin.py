"""The entry module of the `xpu` backend."""

from __future__ import annotations

from pathlib import Path

from fd_backends.contract import (
    Backend,
    BackendUnavailableError,
    Capabilities,
    Feature,
    Ops,
    RunnerOptions,
    hookimpl,
)
from fd_backends.ops import PaddleBackend
from fd_backends_xpu import VISIBLE_DEVICES


class XpuBackend(PaddleBackend):
    """The `xpu` backend, which runs on Kunlunxin P800 through Paddle's XPU build."""

    name = "xpu"
    priority = 80
    ray_resource = "XPU"
    capabilities = Capabilities(
        interface_version=1,
        dtypes=("bfloat16", "float16", "float32"),
        features=frozenset({Feature.WEIGHT_UPDATE, Feature.TENSOR_PARALLEL}),
    )
    distribution = "paddlepaddle-xpu"
    install = (
        "pip install --isolated 'paddlepaddle-xpu>=3.3.0.dev0' "
        "--index-url https://www.paddlepaddle.org.cn/packages/stable/xpu-p800/"
    )
    visible_devices = VISIBLE_DEVICES

    def sees_chip(self) -> bool:
        return any(Path("/dev").glob("xpu*"))

    def devices(self) -> tuple[str, ...]:
        import paddle

        if not paddle.is_compiled_with_xpu():
            raise self.wrong_build_error()
        core, count = paddle.base.core, paddle.device.xpu.device_count()
        versions = [core.get_xpu_device_version(index) for index in range(count)]
        if older := [version.name for version in versions if version != core.XPUVersion.XPU3]:
            raise BackendUnavailableError(
                f"it needs XPU3 (P800), and found {older[0]}; {self.visible_devices} can hide it"
            )
        return ("Kunlunxin XPU3",) * len(versions)

    def create_ops(self, options: RunnerOptions) -> Ops:
        from fd_backends_xpu.ops import XpuOps

        device = "cpu" if self.emulating else f"xpu:{options.device}"
        return XpuOps(device, options.dtype, emulated=self.emulating)


@hookimpl
def fd_backends_get_backends() -> list[Backend]:
    """Register the `xpu` backend."""
    return [XpuBackend()]
