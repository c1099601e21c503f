"""`PaddleDevice`: copies to and from one Paddle device, and the accounting of its memory."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle
from numpy.typing import NDArray

from fd_backends.contract import Download, Tensor
from fd_backends.ops.paddle.host_tensors import paddle_host_tensor
from fd_backends.ops.paddle.process_lock import PADDLE_LOCK


class PaddleDevice:
    """One Paddle device. Paddle runs ops on the process's current one, which each copy sets."""

    def __init__(self, name: str) -> None:
        with PADDLE_LOCK:
            self.place: Any = paddle.set_device(name)
            self.name: str = paddle.get_device()
        self.is_host = isinstance(self.place, paddle.CPUPlace)
        self._in_transit: list[Tensor] = []  # The sources of copies that may not have run yet.
        self._usual_reserved = sys.maxsize

    @contextlib.contextmanager
    def exclusive_use(self) -> Iterator[None]:
        """Make this device current, and keep other threads away from Paddle for the block."""
        with PADDLE_LOCK:
            # Even if Paddle names it as current: the driver keeps one device for each thread.
            paddle.set_device(self.name)
            yield

    def make_current(self) -> None:
        """Have Paddle's next ops run on this device."""
        if paddle.get_device() != self.name:
            paddle.set_device(self.name)

    def upload(self, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
        """Copy arrays into new tensors, without waiting for the device."""
        self.make_current()
        if self.is_host:
            return [paddle_host_tensor(array) for array in arrays]
        tensors = [paddle.empty(array.shape, array.dtype.name) for array in arrays]
        self.overwrite(tensors, arrays)
        return tensors

    def overwrite(self, tensors: Sequence[Tensor], arrays: Sequence[NDArray[Any]]) -> None:
        """Copy arrays into tensors of their shapes. `to_tensor` would wait for the device."""
        self.make_current()
        for tensor, array in zip(tensors, arrays, strict=True):
            if array.size:
                source = paddle_host_tensor(array)
                tensor.copy_(source, False)
                self._in_transit.append(source)

    def download(self, tensors: Sequence[Tensor]) -> Download:
        """Return a function that waits for the tensors' values, with floats in float32."""
        plain = [t.astype("float32") if t.is_floating_point() else t for t in tensors]

        def wait() -> list[NDArray[Any]]:
            arrays = [tensor.numpy() for tensor in plain]
            if any(array.size for array in arrays):  # The device has then done all earlier work.
                self._in_transit.clear()
            return arrays

        return wait

    def peak_memory(self, run: Callable[[], object]) -> int:
        """Return how many more bytes Paddle reserves while `run` runs. Not for the host."""
        paddle.device.empty_cache()
        paddle.device.reset_max_memory_reserved(self.place)
        before = paddle.device.memory_reserved(self.place)
        run()
        peak = paddle.device.max_memory_reserved(self.place) - before
        paddle.device.empty_cache()
        return int(peak)

    def drop_outgrown_buffers(self, max_growth: int) -> None:
        """Free Paddle's unused buffers, once its reserved memory has grown by so many bytes.

        Paddle keeps every buffer for reuse, though a growing context fits none of them.
        """
        if self.is_host:
            return
        reserved = paddle.device.memory_reserved(self.place)
        self._usual_reserved = min(self._usual_reserved, reserved)
        if reserved > self._usual_reserved + max_growth:
            paddle.device.empty_cache()
            self._usual_reserved = sys.maxsize  # What the coming step leaves is the new measure.

    def release_memory(self) -> None:
        """Wait for the device, and give Paddle's unused buffers back to the driver."""
        if not self.is_host:
            paddle.device.synchronize(self.place)
            paddle.device.empty_cache()
        self._in_transit.clear()
