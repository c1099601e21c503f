"""Running each of a backend's model ops beside its NumPy definition, on the same inputs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from conformance_tests.kit.judge import Judge
from conformance_tests.kit.tolerances import TOLERANCES
from fd_backends.contract import AttentionOptions, HeadNorm, Ops, RopeOptions, WeightSource
from fd_backends.kernels import Limits
from fd_backends.ops import NumpyOps

_NO_LIMITS: Final = Limits()
_MAKE_HANDLES: Final = ("load_weight", "allocate_cache", "plan_attention")
_COMPARED: Final = (
    "take_rows", "carry_tokens", "embed", "linear", "logits", "add_rms_norm", "gated_silu",
    "rope_angles", "rope", "attention", "rope_attention",
)  # fmt: skip
# With their defaults, each op inside is compared by itself, and no graph hides one.
_DEFAULTS: Final = ("upload_step", "make_graphs", "peak_memory")


class _Both(NamedTuple):
    actual: Any
    defined: Any
    name: str


class Shadow:
    """It stands in for an `Ops`, and raises `Violation` at the first op that differs.

    The definition gets the backend's own inputs, so an error never carries on to a later op.
    """

    def __init__(
        self, ops: Ops, dtype: str, judge: Judge, block_size: int = 16, aim: Limits = _NO_LIMITS
    ) -> None:
        self.ops = ops
        self.block_size = block_size
        self.aim = aim
        """The limits of the backend's attention kernel, inside which checks choose their cases."""
        self._defined = NumpyOps()
        self._dtype = dtype
        self._judge = judge
        self._weight = ""

    def fuses(self, name: str) -> bool:
        return getattr(getattr(self.ops, name), "__func__", None) is not getattr(Ops, name)

    def __getattr__(self, name: str) -> Any:
        if name in _DEFAULTS or (name == "rope_attention" and not self.fuses(name)):
            return functools.partial(getattr(Ops, name), self)
        if name in _MAKE_HANDLES:
            return lambda *args: _Both(
                getattr(self.ops, name)(*args),
                getattr(self._defined, name)(*args),
                getattr(args[0], "name", ""),
            )
        return self._compared(name) if name in _COMPARED else getattr(self.ops, name)

    def host(self, tensor: Any) -> NDArray[Any]:
        return self.ops.download([tensor])()[0]

    def weight(self, role: Any, values: NDArray[Any], bias: NDArray[Any] | None = None) -> Any:
        pieces = np.array_split(values, min(3, len(values)))
        return self.load_weight(
            WeightSource(
                name="",
                role=role,
                shape=values.shape,
                format=values.dtype.name,
                chunks=pieces.__iter__,
                bias=bias,
            )
        )

    def activations(self, values: NDArray[Any]) -> Any:
        """`embed` is the contract's one way from the host to the type that a backend works in."""
        [ids] = self.ops.upload([np.arange(len(values), dtype=np.int32)])
        return self.ops.embed(ids, self.weight("embedding", values.astype(np.float32)).actual)

    def _split(self, value: Any, tensors: list[tuple[Any, NDArray[Any]]]) -> tuple[Any, Any]:
        if isinstance(value, _Both):
            self._weight = value.name or self._weight
            return value.actual, value.defined
        if isinstance(value, RopeOptions) and (norm := value.norm):
            norms = (
                HeadNorm(query=norm.query[side], key=norm.key[side], eps=norm.eps)
                for side in (0, 1)
            )
            actual, defined = (dataclasses.replace(value, norm=one) for one in norms)
            return actual, defined
        if value is None or isinstance(value, int | float | RopeOptions | AttentionOptions):
            return value, value
        tensors.append((value, self.host(value).copy()))
        return tensors[-1]

    def _place(self, op: str) -> str:
        if not self._weight.startswith("layers."):
            return (
                f"{op} with the weight {self._weight}"
                if self._weight and op != "rope_angles"
                else op
            )
        _, layer, weight = self._weight.split(".")
        return (
            f"{op} in layer {layer} ({'with' if op in ('linear', 'add_rms_norm') else 'after'} "
            f"the weight {weight})"
        )

    def _compared(self, op: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            inputs: list[tuple[Any, NDArray[Any]]] = []
            actual_args, defined_args = zip(
                *(self._split(arg, inputs) for arg in args), strict=True
            )
            result = getattr(self.ops, op)(*actual_args)
            with np.errstate(all="ignore"):
                defined = getattr(self._defined, op)(*defined_args)
            place = self._place(op)
            pairs = (
                zip(result, defined, strict=True) if op == "add_rms_norm" else [(result, defined)]
            )
            for tensor, expected in pairs:
                self._compare(op, place, self.host(tensor), expected)
            for number, (tensor, before) in enumerate(inputs):
                self._judge.equal(
                    f"{place}: its input tensor {number}, afterwards", self.host(tensor), before
                )
            return result

        return call

    def _compare(self, op: str, place: str, actual: NDArray[Any], expected: NDArray[Any]) -> None:
        if op in ("take_rows", "carry_tokens"):
            return self._judge.equal(f"{place}: result", actual, expected)
        limit = TOLERANCES["float32" if op == "rope_angles" else self._dtype].op
        scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=1e-30))
        return self._judge.close(f"{place}: result", actual, expected, limit, scale)
