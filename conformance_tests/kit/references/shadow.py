"""Running each of a backend's model ops beside its NumPy definition, on the same inputs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from conformance_tests.kit.diagnosis.op_hints import (
    REUSED_BUFFER,
    WRITTEN_INPUT,
    place_of_errors,
    usual_mistakes,
)
from conformance_tests.kit.judge import Judge, Violation
from conformance_tests.kit.references.rounded_ops import (
    RoundedOps,
    error_of_one_rounding,
    relative_error,
)
from conformance_tests.kit.references.selection import check_selection
from conformance_tests.kit.tolerances import OP_ERROR_FACTOR, ROUNDED_OP, TOLERANCES
from fd_backends.contract import (
    AttentionOptions,
    HeadNorm,
    Ops,
    RopeOptions,
    RouterOptions,
    WeightSource,
)
from fd_backends.kernels import Limits
from fd_backends.kernels.implementations import is_default
from fd_backends.ops import NumpyOps

_NO_LIMITS: Final = Limits()
_MAKE_HANDLES: Final = (
    "load_weight",
    "load_router",
    "load_experts",
    "load_quantized",
    "allocate_cache",
    "plan_attention",
)
_COMPARED: Final = (
    "take_rows", "carry_tokens", "embed", "linear", "logits", "add_rms_norm", "gated_silu",
    "rope_angles", "rope", "attention", "rope_attention", "scale_activations", "select_experts",
    "apply_experts", "add_weighted", "quantized_embed", "quantized_linear", "quantized_logits",
    "apply_quantized_experts",
)  # fmt: skip
# With their defaults, each op inside is compared by itself, and no graph hides one.
_DEFAULTS: Final = ("upload_step", "make_graphs", "peak_memory")
_ROUNDING: Final = (
    "linear", "logits", "add_rms_norm", "gated_silu", "rope", "attention", "rope_attention",
    "apply_experts", "quantized_linear", "quantized_logits", "apply_quantized_experts",
)  # fmt: skip
_TWO_RESULTS: Final = ("add_rms_norm", "select_experts")
_WITH_A_WEIGHT: Final = (
    "linear",
    "add_rms_norm",
    "select_experts",
    "apply_experts",
    "quantized_linear",
    "apply_quantized_experts",
)
_FEWEST_AVERAGED: Final = 256  # The mean of fewer errors is too much a matter of chance.
_FEWEST_IN_A_ROW: Final = 32  # A shorter row may be small by chance, so all rows share one scale.
_MOST_VALUES_WATCHED: Final = 1 << 20


class _Both(NamedTuple):
    """One tensor twice: as the backend has it, and as the definition has it."""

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
        self.dtype = dtype
        self.judge = judge
        self._weight = ""
        self._last_results: dict[str, list[tuple[Any, NDArray[Any]]]] = {}

    def fuses(self, name: str) -> bool:
        """Whether the backend has its own version of an op that has a default."""
        return not is_default(self.ops, name)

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

    def afresh(self) -> Shadow:
        """The same ops with a judge of their own, for experiments after a failure."""
        return Shadow(
            self.ops, self.dtype, Judge(self.judge.on_progress), self.block_size, self.aim
        )

    def host(self, tensor: Any) -> NDArray[Any]:
        """Download one of the backend's tensors."""
        return self.ops.download([tensor])()[0]

    def weight(self, role: Any, values: NDArray[Any], bias: NDArray[Any] | None = None) -> Any:
        """Load a weight from an array, for the backend and for the definition."""
        source = _source(role, values, bias)
        return getattr(self, source.loader)(source)

    def activations(self, values: NDArray[Any]) -> Any:
        """`embed` is the contract's one way from the host to the type that a backend works in."""
        [ids] = self.ops.upload([np.arange(len(values), dtype=np.int32)])
        return self.ops.embed(
            ids, self.ops.load_weight(_source("embedding", values.astype(np.float32, copy=False)))
        )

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
        if value is None or isinstance(
            value, int | float | RopeOptions | AttentionOptions | RouterOptions
        ):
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
            f"{op} in layer {layer} ({'with' if op in _WITH_A_WEIGHT else 'after'} "
            f"the weight {weight})"
        )

    def _compared(self, op: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            inputs: list[tuple[Any, NDArray[Any]]] = []
            actual_args, defined_args = zip(
                *(self._split(arg, inputs) for arg in args), strict=True
            )
            result = getattr(self.ops, op)(*actual_args)
            tensors = result if op in _TWO_RESULTS else [result]
            values = [self.host(tensor) for tensor in tensors]
            try:
                self._check_unchanged(op, inputs)
                self._check_values(op, values, defined_args)
            except Violation as violation:
                violation.op = op
                raise
            if values[0].size <= _MOST_VALUES_WATCHED:
                self._last_results[op] = [*zip(tensors, values, strict=True)]
            return result

        return call

    def _check_unchanged(self, op: str, inputs: list[tuple[Any, NDArray[Any]]]) -> None:
        for what, tensors, hint in (
            ("result {} of its last call", self._last_results.pop(op, []), REUSED_BUFFER),
            ("its input tensor {}", inputs, WRITTEN_INPUT),
        ):
            for number, (tensor, before) in enumerate(tensors):
                try:
                    about = f"{self._place(op)}: {what.format(number)}, afterwards"
                    self.judge.equal(about, self.host(tensor), before)
                except Violation as violation:
                    violation.hint = hint
                    raise

    def _check_values(self, op: str, values: list[NDArray[Any]], args: tuple[Any, ...]) -> None:
        about, defined = f"{self._place(op)}: result", _results(self._defined, op, args)
        try:
            self._compare(self.judge, op, about, values, defined, args)
        except Violation as violation:
            violation.hint = self._hint(op, values, args, violation.wrong)
            raise
        if self.dtype == "float32" or op not in _ROUNDING or values[0].size < _FEWEST_AVERAGED:
            return
        least = error_of_one_rounding(self.dtype)
        for number, (actual, expected) in enumerate(zip(values, defined, strict=True)):
            if (error := relative_error(actual, expected)) > 1.5 * least:
                correct = _results(RoundedOps(self.dtype), op, args)[number]
                yardstick = max(least, relative_error(correct, expected))
                self.judge.near_correct(about, error, yardstick, OP_ERROR_FACTOR, self.dtype)

    def _compare(
        self,
        judge: Judge,
        op: str,
        about: str,
        values: Sequence[NDArray[Any]],
        defined: Sequence[NDArray[Any]],
        args: tuple[Any, ...],
    ) -> None:
        if op == "select_experts":
            return check_selection(judge, about, values[0], values[1], *args)
        for actual, expected in zip(values, defined, strict=True):
            if op in ("take_rows", "carry_tokens"):
                judge.equal(about, actual, expected)
                continue
            limit = TOLERANCES["float32" if op == "rope_angles" else self.dtype].op
            if op == "apply_quantized_experts" and args[-1].format.int8_activations:
                limit = max(limit, ROUNDED_OP)
            axis = 1 if expected.shape[1] >= _FEWEST_IN_A_ROW else None
            sizes, finite = np.abs(expected), np.isfinite(expected)
            scale = sizes.max(axis, initial=1e-30, where=finite, keepdims=True)
            judge.close(about, actual, expected, limit, scale)
        return None

    def _hint(
        self,
        op: str,
        values: list[NDArray[Any]],
        args: tuple[Any, ...],
        wrong: NDArray[np.bool_] | None,
    ) -> str:
        if wrong is None:
            return ""
        for mistake, other_args in usual_mistakes(op, args):
            with contextlib.suppress(Violation):
                defined = _results(self._defined, op, other_args)
                self._compare(Judge(), op, "", values, defined, other_args)
                return mistake
        return place_of_errors(wrong, args[-2].positions if "attention" in op else None)


def _results(ops: Ops, op: str, args: tuple[Any, ...]) -> Sequence[NDArray[Any]]:
    with np.errstate(all="ignore"):
        result = getattr(ops, op)(*args)
    return result if op in _TWO_RESULTS else [result]


def _source(role: Any, values: NDArray[Any], bias: NDArray[Any] | None = None) -> WeightSource:
    pieces = np.array_split(values, min(max(3, values.nbytes >> 23), len(values)))
    if role == "experts":
        pieces = [piece for expert in values for piece in np.array_split(expert, 2)]
    return WeightSource(
        name="",
        role=role,
        shape=values.shape,
        format=values.dtype.name,
        chunks=pieces.__iter__,
        bias=bias,
    )
