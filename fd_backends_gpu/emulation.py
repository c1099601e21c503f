"""The `gpu` backend without a GPU: Triton's interpreter, and graphs as lists of recorded calls."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Final
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from triton import JITFunction
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterOptions, interpreter_builder

from fd_backends.contract import Download
from fd_backends_gpu.device import TritonDevice

_INTERPRETER: Final = threading.Lock()  # It works by patching Triton's modules.
# Outside its debug mode, it would compute overflow checks and then drop them.
interpreter_builder.options = InterpreterOptions(sanitize_overflow=False)


@contextlib.contextmanager
def _scalars_as_indices() -> Iterator[None]:
    """Triton 3.6 calls `int` on an array of one element, which NumPy refuses from 2.4 on."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    with mock.patch.object(interpreter, "_patch_lang_tensor", patch):
        yield


def _interpret(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """`TRITON_INTERPRET` would do this too, but for the whole process and only if set first."""
    functions: dict[Any, Any] = {}

    def call(function: Any, *args: Any, **options: Any) -> Any:
        if function.fn in functions:
            return functions[function.fn](*args, **options)
        interpreted = InterpretedFunction(function.fn)
        functions[function.fn] = interpreted.rewrite()
        return interpreted(*args, **options)  # This also patches the modules that it names.

    with (
        _INTERPRETER,
        _scalars_as_indices(),
        mock.patch.object(JITFunction, "__call__", call),
        np.errstate(all="ignore"),
    ):
        InterpretedFunction(kernel.fn)[grid](*args, **options)


class _Recording(TorchDispatchMode):
    """Records torch calls, so that the interpreter can stand in for a CUDA graph.

    Like such a graph, a replay repeats each call on the same memory and with the same numbers.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Callable[[], object]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(op, *args, **kwargs or {})
        result = call()
        if not op.is_view and "empty" not in op.__name__:
            self.calls.append(lambda: result.copy_(call()))
        return result


class Interpreter(TritonDevice):
    """Stands in for a GPU, by running the kernels on the CPU in Triton's interpreter."""

    place = torch.device("cpu")
    processors = 2
    shared_bytes = 1 << 18

    def __init__(self) -> None:
        super().__init__()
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

    def compile(self, kernel: Any, *args: Any, **options: Any) -> None:
        """Do nothing, since the interpreter has nothing to compile."""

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
            with torch.autocast("cpu", enabled=False):  # A graph's kernels are fixed at capture.
                for call in recording.calls:
                    call()
            return result

        return replay
