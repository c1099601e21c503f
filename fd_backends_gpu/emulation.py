"""The `gpu` backend without a GPU: Triton's interpreter, and graphs as lists of recorded calls."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Final
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from triton import JITFunction
from triton.runtime.interpreter import InterpretedFunction, InterpreterOptions, interpreter_builder

from fd_backends.contract import Download
from fd_backends_gpu.device import Device

_INTERPRETER: Final = threading.Lock()  # It works by patching Triton's modules.
# Outside its debug mode, it would compute overflow checks and then drop them.
interpreter_builder.options = InterpreterOptions(sanitize_overflow=False)


def _interpret(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """`TRITON_INTERPRET` would do this too, but for the whole process and only if set first."""
    functions: dict[Any, Any] = {}

    def call(function: Any, *args: Any, **options: Any) -> Any:
        if function.fn in functions:
            return functions[function.fn](*args, **options)
        interpreted = InterpretedFunction(function.fn)
        functions[function.fn] = interpreted.rewrite()
        return interpreted(*args, **options)  # This also patches the modules that it names.

    with _INTERPRETER, mock.patch.object(JITFunction, "__call__", call), np.errstate(all="ignore"):
        InterpretedFunction(kernel.fn)[grid](*args, **options)


class _Recording(TorchDispatchMode):
    """Like a CUDA graph, it repeats each call on the same memory and with the same numbers."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Callable[[], object]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(op, *args, **kwargs or {})
        result = call()
        if not op.is_view and "empty" not in op.__name__:
            self.calls.append(lambda: result.copy_(call()))
        return result


class Interpreter(Device):
    place = torch.device("cpu")
    processors = 2
    shared_bytes = 1 << 18

    def __init__(self) -> None:
        self._recording: _Recording | None = None

    def download(self, tensors: Sequence[Tensor]) -> Download:
        copies = [tensor.numpy().copy() for tensor in tensors]
        return lambda: copies

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        call = partial(_interpret, kernel, grid, *args, **options)
        if self._recording:
            self._recording.calls.append(call)
        else:
            call()

    def wide_product(self, x: Tensor, weight: Tensor) -> Tensor:
        return x.float() @ weight.float().T

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        recording = self._recording = _Recording()
        try:
            with recording:
                result = run()
        finally:
            self._recording = None

        def replay() -> Tensor:
            for call in recording.calls:
                call()
            return result

        return replay
