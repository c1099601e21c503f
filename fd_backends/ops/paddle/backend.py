"""`PaddleBackend`: what the backends of Paddle's device builds share. It imports no framework."""

from __future__ import annotations

import copy
import dataclasses
from abc import abstractmethod
from importlib import metadata
from typing import Any

from fd_backends.contract import (
    Backend,
    BackendUnavailableError,
    ModelRunner,
    Ops,
    Probe,
    RunnerOptions,
)
from fd_backends.ops.paddle.process_lock import PADDLE_LOCK


class PaddleBackend(Backend):
    """The base class for a backend whose device is driven by a vendor's build of Paddle.

    It supplies the probe, the emulation on the CPU and the runner. A subclass names its wheel,
    finds its devices and makes its ops.
    """

    distribution: str
    """The vendor's wheel."""
    install: str
    """The command that installs it."""
    visible_devices: str
    """The environment variable that hides devices."""
    emulating = False
    max_num_batched_tokens = 4096
    takes_other_block_sizes = True

    @abstractmethod
    def sees_chip(self) -> bool:
        """Tell whether the chip's driver is there. It must be quick."""

    @abstractmethod
    def devices(self) -> tuple[str, ...]:
        """Ask Paddle for the names of the devices.

        Raises `BackendUnavailableError` if the wrong build of Paddle is installed.
        """

    @abstractmethod
    def create_ops(self, options: RunnerOptions) -> Ops:
        """Make the ops for the device that `options` names, or for the emulated one."""

    def wrong_build_error(self) -> BackendUnavailableError:
        """Return the error that says that another build of Paddle has replaced this backend's.

        Every build installs the one package `paddle`, and the last to be installed wins.
        """
        return BackendUnavailableError(
            f"another build of Paddle has overwritten {self.distribution}; uninstall both, then "
            f"run: {self.install}"
        )

    def emulated_devices(self) -> tuple[str, ...]:
        """Load Paddle, and return the names of the devices that stand in for the chip."""
        import paddle  # noqa: F401

        return ("Paddle's CPU",)

    def emulated(self) -> Backend:
        twin = copy.copy(self)
        twin.emulating = twin.ranks_share_device = True
        # Paddle has no 16-bit matrix product on the CPU.
        twin.capabilities = dataclasses.replace(self.capabilities, dtypes=("float32",))
        return twin

    def probe(self) -> Probe:
        remedy = "pip install 'paddlepaddle>=3.3.0.dev0'" if self.emulating else self.install
        if not self.emulating and not any(metadata.distributions(name=self.distribution)):
            reason = f"{self.distribution} is not installed"  # Known without importing Paddle.
            return Probe(reason=reason, remedy=remedy, no_chip=not self.sees_chip())
        try:
            devices = self.emulated_devices() if self.emulating else self.devices()
        except (ImportError, OSError) as error:
            return Probe(reason=f"Paddle does not load: {error}", remedy=remedy)
        except BackendUnavailableError as error:
            return Probe(reason=str(error))
        if not devices:
            remedy = f"check the chip's driver, and {self.visible_devices}"
            return Probe(reason=f"{self.distribution} finds no device", remedy=remedy)
        return Probe(devices=devices)

    def create_runner(self, options: RunnerOptions) -> ModelRunner[Any]:
        import paddle

        from fd_backends.runner import OpsRunner

        if not self.emulating:  # Or a missing kernel would run on the CPU, with no word of it.
            paddle.set_flags({"FLAGS_enable_api_kernel_fallback": False})
        with PADDLE_LOCK:
            return OpsRunner(self.create_ops(options), options)
