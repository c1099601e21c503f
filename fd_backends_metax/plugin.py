"""The entry module of the `metax` backend."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Final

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
from fd_backends_metax import VISIBLE_DEVICES

DEVICE_TYPE: Final = "metax_gpu"


class MetaxBackend(PaddleBackend):
    """The `metax` backend, which runs on MetaX C500 and C550 through their Paddle plugin."""

    name = "metax"
    priority = 80
    ray_resource = "METAX"
    capabilities = Capabilities(
        interface_version=1,
        dtypes=("bfloat16", "float16", "float32"),
        features=frozenset({Feature.GRAPHS, Feature.WEIGHT_UPDATE, Feature.TENSOR_PARALLEL}),
    )
    block_sizes = (64,)
    distribution = "paddle-metax-gpu"
    install = (
        "pip install paddlepaddle==3.3.0 && "
        "pip install --isolated --no-deps paddle-metax-gpu==3.3.0 "
        "--index-url https://www.paddlepaddle.org.cn/packages/stable/maca/"
    )
    visible_devices = VISIBLE_DEVICES

    def sees_chip(self) -> bool:
        return Path("/dev/mxcd").exists()

    def devices(self) -> tuple[str, ...]:
        import paddle

        if not paddle.is_compiled_with_custom_device(DEVICE_TYPE):
            raise BackendUnavailableError(
                f"Paddle has not loaded the custom device {DEVICE_TYPE}; the plugin must match "
                "Paddle's version and find MACA's libraries, and CUSTOM_DEVICE_ROOT must be unset"
            )
        return tuple(
            paddle.device.get_device_properties(device).name
            for device in paddle.device.get_available_custom_device()
            if device.startswith(DEVICE_TYPE)
        )

    def emulated(self) -> Backend:
        twin = super().emulated()  # The simulated device has no collectives.
        features = self.capabilities.features - {Feature.TENSOR_PARALLEL}
        twin.capabilities = dataclasses.replace(twin.capabilities, features=features)
        return twin

    def emulated_devices(self) -> tuple[str, ...]:
        from fd_backends_metax.simulation import load_simulated_device

        load_simulated_device()
        return self.devices()

    def create_ops(self, options: RunnerOptions) -> Ops:
        from fd_backends_metax.ops import MetaxOps

        device = f"{DEVICE_TYPE}:{options.device}"
        return MetaxOps(device, options, simulated=self.emulating)


@hookimpl
def fd_backends_get_backends() -> list[Backend]:
    """Register the `metax` backend."""
    return [MetaxBackend()]
