"""Watching the calls that a self-test makes, so that a failure can name the one at fault."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Final

from fd_backends.contract import BatchLayout, CacheShape, Ops, QuantizedSource, Tensor, WeightSource
from fd_backends.kernels.op_table import OPS, tensors_in

_DEQUANTIZING: Final = (
    "load_quantized",
    "quantized_embed",
    "quantized_linear",
    "quantized_logits",
    "apply_quantized_experts",
)


class WatchedOps:
    """Stands in for an `Ops`, and describes each call of one op in words.

    With `dequantizing`, quantized weights take the defaults of `Ops`, and so none of its code.
    """

    def __init__(self, ops: Ops, op: str, *, dequantizing: bool = False) -> None:
        self._ops = ops
        self._op = op
        self._dequantizing = dequantizing
        # By id, each object and its origin in words. Keeping the object keeps its id unique.
        self._handles: dict[int, tuple[Any, str]] = {}
        self._results: dict[int, tuple[Tensor, str]] = {}
        self.last_call = ""
        """The latest call of the op, which may not have returned."""

    def call_behind(self, result: Tensor) -> str:
        """Describe the call that gave a result. One that other ops derived gets the op's name."""
        return self._results.get(id(result), (None, self._op))[1]

    def __getattr__(self, name: str) -> Any:
        if self._dequantizing and name in _DEQUANTIZING:
            return getattr(Ops, name).__get__(self)
        found = getattr(self._ops, name)
        if name == self._op or (name in OPS and OPS[name].shadow == "handle"):
            return self._watched(name, found)
        return found

    def _watched(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            if name != self._op:
                handle = method(*args)
                self._handles[id(handle)] = handle, self._in_words(args[0])
                return handle
            self.last_call = f"{name}({', '.join(map(self._in_words, args))})"
            result = method(*args)
            for one in tensors_in([*result] if isinstance(result, tuple) else result):
                self._results[id(one)] = one, self.last_call
            return result

        return call

    def _in_words(self, value: Any) -> str:
        if value is None or isinstance(value, int | float | str):
            return f"{value:.3g}" if isinstance(value, float) else str(value)
        if id(value) in self._handles:
            return self._handles[id(value)][1]
        if isinstance(value, WeightSource | QuantizedSource):
            return _weight_in_words(value)
        if isinstance(value, BatchLayout):
            rows = (value.query_starts[1:] - value.query_starts[:-1]).tolist()
            return f"{rows} new rows of sequences of {value.seq_lens.tolist()}"
        if isinstance(value, CacheShape):
            return f"blocks of {value.block_size}"
        if type(value) in (list, tuple):
            return f"[{', '.join(map(self._in_words, value))}]"
        if (shape := getattr(value, "shape", None)) is not None:
            return str([*shape])
        if type(value).__module__.startswith("fd_backends.contract."):
            return self._options_in_words(value)
        return "a tensor"

    def _options_in_words(self, options: Any) -> str:
        values = ((one, getattr(options, one.name)) for one in dataclasses.fields(options))
        return " ".join(
            f"{one.name}={self._in_words(value)}"
            for one, value in values
            if not (isinstance(value, int | float | str | None) and value == one.default)
        )


def _weight_in_words(source: WeightSource | QuantizedSource) -> str:
    words = f"{source.role} weight {[*source.shape]}"
    if isinstance(source, QuantizedSource):
        format = source.format
        words += f" in {format.codes} groups of {format.group_size}"
        words += " with zero points" * format.has_zeros
    return words + " with a bias" * (source.bias is not None)
