"""`TritonDevice`: what the Triton ops need of their machine. `Cuda` is the real one."""

from __future__ import annotations

import contextlib
import gc
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fd_backends.contract import Download, Ints
from fd_backends_gpu.packing import pack, unpack
from fd_backends_gpu.ptxas import use_sound_ptxas


class TritonDevice(ABC):
    """Moves data and launches Triton kernels, on a real GPU or in the interpreter."""

    place: torch.device
    processors: int
    shared_bytes: int

    def __init__(self) -> None:
        # What `allocate_host` gave out, by address, for as long as its holder keeps it.
        self._host_arrays: weakref.WeakValueDictionary[int, Ints] = weakref.WeakValueDictionary()

    def allocate_host(self, rows: int, columns: int) -> Ints:
        """Return pinned int32 memory, which `upload_directly` sends with no copy on the host."""
        pinned = self.place.type == "cuda"
        tensor = torch.empty((rows, columns), dtype=torch.int32, device="cpu", pin_memory=pinned)
        array: Ints = tensor.numpy()
        self._host_arrays[array.ctypes.data] = array
        return array

    def upload_directly(self, array: Ints) -> Tensor | None:
        """Start copying the leading rows of an array from `allocate_host`; None for any other.

        The device reads them later, so they must not be written until a later download has ended.
        """
        whole = self._host_arrays.get(array.ctypes.data)
        if whole is None or array.dtype != np.int32 or not array.flags.c_contiguous:
            return None
        # Through the tensor that owns the memory, so that torch keeps it until the copy has ended.
        owner: Any = whole.base
        rows: Tensor = owner.view(-1)[: array.size].view(array.shape)
        return rows.to(self.place, non_blocking=True)

    def upload(self, arrays: Sequence[NDArray[Any]], into: Tensor | None = None) -> list[Tensor]:
        """Upload arrays in one non-blocking copy, to new memory or to the start of `into`."""
        packed = pack(arrays, pinned=self.place.type == "cuda")
        if into is None:
            return unpack(packed.to(self.place, non_blocking=True), arrays)
        return unpack(into[: len(packed)].copy_(packed, non_blocking=True), arrays)

    @abstractmethod
    def download(self, tensors: Sequence[Tensor]) -> Download:
        """Start copying int32 and float32 tensors to the host, as `Ops.download` does."""

    @abstractmethod
    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """Launch a Triton kernel on a grid of programs."""

    def compile(self, kernel: Any, *args: Any, **options: Any) -> None:
        """Compile and load the variant that these arguments choose. No tensor is touched."""
        self.launch(kernel, (0,), *args, **options)  # Triton's launcher skips an empty grid.

    @abstractmethod
    def wide_product(self, x: Tensor, weight: Tensor) -> Tensor:
        """Return `x @ weight.T` in float32, never rounded to the inputs' type."""

    @abstractmethod
    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record the ops of `run`. Each replay returns the same tensor, with new values."""

    def peak_memory(self, run: Callable[[], object]) -> int | None:
        """Measure the memory that `run` adds, as `Ops.peak_memory` does. The default does not."""
        return None

    def release_memory(self) -> None:
        """Give cached memory back to the driver. It is called once no graph is left."""


_STREAM_OWNERS: Final[weakref.WeakValueDictionary[int, TritonDevice]] = (
    weakref.WeakValueDictionary()
)


def _own_stream(device: TritonDevice) -> torch.cuda.Stream:
    """torch deals its 32 streams out in turn, and a graph's end may free its stream's workspace."""
    for _ in range(32):
        stream = torch.cuda.Stream(device.place)
        if _STREAM_OWNERS.setdefault(stream.cuda_stream, device) is device:
            break
    return stream


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Collecting a dropped engine's graphs would end a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Cuda(TritonDevice):
    """A real NVIDIA GPU, driven through torch."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.place = torch.device("cuda", index)
        properties: Any = torch.cuda.get_device_properties(index)
        self.processors = properties.multi_processor_count
        self.shared_bytes = properties.shared_memory_per_block_optin
        self._ptxas_options = use_sound_ptxas((properties.major, properties.minor))
        self._capturing = _own_stream(self)
        self._pool = torch.cuda.graph_pool_handle()

    def download(self, tensors: Sequence[Tensor]) -> Download:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        arrived = torch.cuda.current_stream(self.place).record_event()

        def wait() -> list[NDArray[Any]]:
            arrived.synchronize()
            return [copy.numpy().copy() for copy in copies]  # Results must not hold pinned memory.

        return wait

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        with torch.cuda.device(self.place.index):  # Triton uses the calling thread's device.
            kernel[grid](*args, enable_fp_fusion=True, **self._ptxas_options, **options)

    def wide_product(self, x: Tensor, weight: Tensor) -> Tensor:
        if x.dtype == torch.float32:
            return x @ weight.T
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.place)
        self._capturing.wait_stream(usual)
        # `torch.cuda.graph` would also empty the allocator's cache, at every capture.
        with torch.cuda.device(self.place.index), torch.cuda.stream(self._capturing):
            run()  # Kernels compile, and cuBLAS takes its workspace, outside the recording.
            self._capturing.synchronize()
            with _no_garbage_collection():
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    result = run()
                finally:
                    graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def peak_memory(self, run: Callable[[], object]) -> int:
        """Measure what the allocator reserves for `run`, including the gaps between tensors."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.place)
        before = torch.cuda.memory_reserved(self.place)
        try:
            run()
        except torch.OutOfMemoryError as error:
            raise MemoryError from error
        peak = torch.cuda.max_memory_reserved(self.place) - before
        torch.cuda.empty_cache()
        return peak

    def release_memory(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()  # A pool ends with its last graph.
        torch.cuda.synchronize(self.place)
        torch.cuda.empty_cache()
