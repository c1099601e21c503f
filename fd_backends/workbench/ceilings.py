"""Measuring a device's best rates with its own ops, and emptying its caches."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, Final

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np

from fd_backends.contract import Ops, QuantizedFormat, Tensor, Weight, WeightSource
from fd_backends.kernels.op_table import tensors_in
from fd_backends.kernels.quantized_cases import random_quantized
from fd_backends.support.host import last_level_cache_bytes
from fd_backends.workbench.results import Ceilings
from fd_backends.workbench.timing import Calls, Stopwatch, Trial

_CHUNK_ROWS: Final = 128
_STREAMED_WIDTH: Final = 4096
_ASSUMED_CACHE_BYTES: Final = 128 << 20  # For an accelerator, or a host that doesn't tell.
_CACHE_FILLS: Final = 4  # A cache keeps some old lines until several times its size has passed.
_MAX_STREAM_SECONDS: Final = 0.25  # An emulated or unfinished `linear` may be very slow.
_ENOUGH_SECONDS: Final = 0.03  # The shapes stop growing once a product takes this long.
_SIDES: Final = (256, 512, 1024, 2048, 4096, 8192)
_REPEATS: Final = 3


class UntimeableError(Exception):
    """Neither the barrier nor a download waits for the device, so no op can be timed."""


class Probes:
    """Runs products and simple ops at the shapes that suit a device best, to find its ceilings."""

    def __init__(self, ops: Ops, dtype: str, stopwatch: Stopwatch) -> None:
        self._ops, self._dtype, self._stopwatch = ops, dtype, stopwatch
        self._value_bytes = np.dtype(dtype).itemsize
        self._stream: Calls = ()
        self.evicts_all = False
        """Whether `evict` reads enough to leave nothing else in the caches."""

    def measure(self, *, integers: bool) -> Ceilings:
        """Measure the ceilings, and keep a large weight for `evict`. Raises `UntimeableError`."""
        flops = self._best_product_rate(self._float_product)
        products = [partial(self._integer_product, codes) for codes in ("int8", "int4")]
        integer_rate = max(map(self._best_product_rate, products)) if integers else None
        cached = self._cache_bandwidth()
        self._ops.release_memory()
        bandwidth = self._memory_bandwidth()
        return Ceilings(bandwidth, flops, max(cached, bandwidth), integer_rate)

    def evict(self) -> None:
        """Push all weights out of the device's caches, as the rest of a large model's step does."""
        self._stopwatch.seconds(self._stream)

    def _room(self) -> int:
        return self._ops.free_memory().num_bytes // 4

    def _best_seconds(self, calls: Calls) -> float:
        self._stopwatch.seconds(calls)  # The first call may compile.
        return min(self._stopwatch.seconds(calls) for _ in range(_REPEATS))

    def _best_product_rate(self, product: Callable[[int], Calls]) -> float:
        """Multiply square matrices. They also show whether the time follows the work at all."""
        times: dict[int, float] = {}
        for side in _SIDES:
            if times and 4 * self._value_bytes * side**2 > self._room():
                break
            calls, was_trusted = product(side), not self._stopwatch.barrier_failed
            self._stopwatch.check_barrier(calls)
            if was_trusted and self._stopwatch.barrier_failed:
                times.clear()
            times[side] = self._best_seconds(calls)
            if side >= 16 * min(times) and times[side] < 2 * times[min(times)]:
                raise UntimeableError(
                    f"a product of side {side} seems to take no longer than one of side "
                    f"{min(times)}, so neither `wait_for_device` nor a download waits for it"
                )
            if times[side] > _ENOUGH_SECONDS:
                break
        return max(2 * side**3 / seconds for side, seconds in times.items())

    def _float_product(self, side: int) -> Calls:
        x, weight = self._activations(side, side), self._weight("linear", side, side)
        return _calls(self._ops.linear, x, weight)

    def _integer_product(self, codes: Any, side: int) -> Calls:
        format = QuantizedFormat(
            codes=codes,
            group_size=self._ops.quantization_group_sizes[codes] or side,
            short_scales=codes == "int4",
            int8_activations=True,
        )
        weight = self._ops.load_quantized(random_quantized("linear", (side, side), format))
        return _calls(self._ops.quantized_linear, self._activations(side, side), weight)

    def _memory_bandwidth(self) -> float:
        """Multiply one row by a weight that is several times as large as the caches."""
        on_host = self._ops.free_memory().shared_with_host
        wanted = _CACHE_FILLS * ((on_host and last_level_cache_bytes()) or _ASSUMED_CACHE_BYTES)
        chunk_bytes = _CHUNK_ROWS * _STREAMED_WIDTH * self._value_bytes
        x, room, size = self._activations(1, _STREAMED_WIDTH), self._room(), chunk_bytes
        for _ in range(2):  # A small weight first, which tells how large a one is affordable.
            chunks = max(1, size // chunk_bytes)
            weight = self._weight("linear", chunks * _CHUNK_ROWS, _STREAMED_WIDTH)
            self._stream, self.evicts_all = _calls(self._ops.linear, x, weight), size >= wanted
            rate = chunks * chunk_bytes / self._best_seconds(self._stream)
            size = min(wanted, room, int(rate * _MAX_STREAM_SECONDS) if on_host else wanted)
        return rate

    def _cache_bandwidth(self) -> float:
        """Repeat the ops that do least but move activations, on sizes that caches can hold."""
        ops, width, best = self._ops, 2048, 0.0
        norm = self._weight("norm", width)
        for rows in (16, 64, 256, 1024):
            x, other = self._activations(rows, width), self._activations(rows, width)
            [every_row] = ops.upload([np.arange(rows, dtype=np.int32)])
            for passes, calls in (
                (2, _calls(ops.take_rows, x, every_row)),
                (1.5, _calls(ops.gated_silu, x)),
                (4, _calls(ops.add_rms_norm, x, other, norm, 1e-6)),
            ):
                trial = Trial(self._stopwatch, calls)
                if (seconds := min(trial.seconds(), trial.seconds())) > 0:
                    best = max(best, passes * rows * width * self._value_bytes / seconds)
            if trial.rough_seconds > _ENOUGH_SECONDS / 10:
                break
        return best

    def _activations(self, rows: int, width: int) -> Tensor:
        [ids] = self._ops.upload([np.arange(rows, dtype=np.int32) % _CHUNK_ROWS])
        return self._ops.embed(ids, self._weight("embedding", _CHUNK_ROWS, width))

    def _weight(self, role: Any, *shape: int) -> Weight:
        """Its values are random, since a chip multiplies zeros with less power, and so faster."""
        size, count = (
            ((_CHUNK_ROWS, shape[1]), shape[0] // _CHUNK_ROWS) if shape[1:] else (shape, 1)
        )
        chunk: Any = (np.random.default_rng(0).random(size, np.float32) - 0.5).astype(self._dtype)
        source = WeightSource(
            name=role,
            role=role,
            shape=shape,
            format=self._dtype,
            chunks=lambda: itertools.repeat(chunk, count),
        )
        return self._ops.load_weight(source)


def _calls(op: Callable[..., Any], *args: Any) -> Calls:
    return [lambda: tensors_in(op(*args))]
