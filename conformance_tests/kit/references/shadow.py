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
from conformance_tests.kit.tolerances import AS_PRECISE_AS, OP_ERROR_FACTOR, ROUNDED_OP, TOLERANCES
from fd_backends.contract import CacheShape, MissingOpsError, Ops, WeightSource
from fd_backends.contract.ops import load_source
from fd_backends.kernels import Limits, kernels_of
from fd_backends.kernels.implementations import is_default, views_caches
from fd_backends.kernels.op_table import OPS, tensors_in
from fd_backends.kernels.precision import LowerPrecision, loosest
from fd_backends.kernels.routing import require_options
from fd_backends.ops import NumpyOps

_NO_LIMITS: Final = Limits()
# With their defaults, each op inside is compared by itself, and no graph hides one.
_DEFAULTS: Final = ("upload_step", "make_graphs", "peak_memory")
_MIN_AVERAGED: Final = 256  # The mean of fewer errors is too much a matter of chance.
_MIN_ROW_WIDTH: Final = 32  # A shorter row may be small by chance, so all rows share one scale.
_MAX_VALUES_WATCHED: Final = 1 << 20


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
        """The name of the last weight that an op took, which tells the layer."""
        self._has_weight = False
        """Whether the current call takes that weight itself."""
        self._stated: list[LowerPrecision] = []
        """The lower precisions of the kernels that ran in the current call."""
        self._last_results: dict[str, list[tuple[Any, NDArray[Any]]]] = {}

    def fuses(self, name: str) -> bool:
        """Whether the backend has its own version of an op that has a default."""
        return not is_default(self.ops, name)

    def __getattr__(self, name: str) -> Any:
        if name in _DEFAULTS or (name == "rope_attention" and not self.fuses(name)):
            return functools.partial(getattr(Ops, name), self)
        action = OPS[name].shadow if name in OPS else "pass"
        if action == "handle":
            return lambda *args: _Both(
                getattr(self.ops, name)(*args),
                getattr(self._defined, name)(*args),
                getattr(args[0], "name", ""),
            )
        return self._compared(name) if action == "compare" else getattr(self.ops, name)

    def view_cache(self, cache: _Both, shape: CacheShape, num_blocks: int) -> _Both:
        """A view must behave as a cache of its own, so that is what the definition gets."""
        if not views_caches(self.ops):
            raise MissingOpsError(f"{type(self.ops).__name__} has no view_cache for its caches")
        view = self.ops.view_cache(cache.actual, shape, num_blocks)
        return _Both(view, self._defined.allocate_cache(shape, num_blocks), "")

    def require_options(self, *options: str) -> None:
        """Prepare the ops for opt-in options, as loading a model does, or skip the check."""
        before = {one.name for one in kernels_of(self.ops).usage() if one.given_up}
        require_options(self.ops, options)
        self.judge.scenario = f"a model that sets {', '.join(options)}"
        for one in kernels_of(self.ops).usage():
            passed = one.name in before or not one.given_up
            about, claim = f"the kernel {one.name}", "it to pass its self-test with what it honours"
            self.judge.require(passed, about, claim, one.given_up)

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
        return load_source(self, _source(role, values, bias))

    def activations(self, values: NDArray[Any]) -> Any:
        """`embed` is the contract's one way from the host to the type that a backend works in."""
        [ids] = self.ops.upload([np.arange(len(values), dtype=np.int32)])
        return self.ops.embed(
            ids, self.ops.load_weight(_source("embedding", values.astype(np.float32, copy=False)))
        )

    def for_backend(self, value: Any) -> Any:
        """An argument as the backend takes it, for a call that is not to be compared."""
        return self._split(value, [])[0]

    def _split(self, value: Any, tensors: list[tuple[Any, NDArray[Any]]]) -> tuple[Any, Any]:
        """An argument for the backend and for the definition. Its tensors are added to the list."""
        if isinstance(value, _Both):
            self._weight = value.name or self._weight
            return value.actual, value.defined
        if value is None or isinstance(value, int | float | str):
            return value, value
        if type(value) in (list, tuple):
            pairs = [self._split(part, tensors) for part in value]
            return type(value)(one for one, _ in pairs), type(value)(one for _, one in pairs)
        if type(value).__module__.startswith("fd_backends.contract."):  # Options may hold weights.
            names = [field.name for field in dataclasses.fields(value)]
            sides = self._split([getattr(value, name) for name in names], tensors)
            actual, defined = (type(value)(**dict(zip(names, side, strict=True))) for side in sides)
            return actual, defined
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
            f"{op} in layer {layer} ({'with' if self._has_weight else 'after'} the weight {weight})"
        )

    def _compared(self, op: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            inputs: list[tuple[Any, NDArray[Any]]] = []
            self._has_weight = any(isinstance(arg, _Both) and arg.name for arg in args)
            actual_args, defined_args = self._split(args, inputs)
            before = self._imprecise_kernels()
            result = getattr(self.ops, op)(*actual_args)
            ran = (one for one in self._imprecise_kernels() if one not in before)
            self._stated = [precision for _, precision, _ in ran]
            tensors = tensors_in(result)
            values = [self.host(tensor) for tensor in tensors]
            try:
                self._check_unchanged(op, inputs)
                self._check_values(op, values, defined_args)
            except Violation as violation:
                violation.op = op
                raise
            if values[0].size <= _MAX_VALUES_WATCHED:
                self._last_results[op] = [*zip(tensors, values, strict=True)]
            return result

        return call

    def _imprecise_kernels(self) -> list[tuple[str, LowerPrecision, int]]:
        """Each kernel that states a lower precision, with how often it has run."""
        kernels = kernels_of(self.ops).usage_so_far()
        return [(one.name, one.precision, one.calls) for one in kernels if one.precision]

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
        dtype, factor = loosest(self.dtype, self._stated)
        rounds = dtype != "float32" and OPS[op].precision == "dtype"
        if op == "rope_attention" and args[-1].kv_cache_dtype:
            return
        if not rounds or values[0].size < _MIN_AVERAGED:
            return
        least = error_of_one_rounding(dtype)
        for number, (actual, expected) in enumerate(zip(values, defined, strict=True)):
            if (error := relative_error(actual, expected)) > 1.5 * least:
                correct = expected
                if not OPS[op].has_state:
                    correct = _results(RoundedOps(dtype), op, args)[number]
                correct = correct.astype(dtype).astype(np.float32)
                yardstick = max(least, relative_error(correct, expected))
                self.judge.near_correct(about, error, yardstick, factor * OP_ERROR_FACTOR, dtype)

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
            if (precision := OPS[op].precision) == "exact":
                judge.equal(about, actual, expected)
                continue
            dtype, factor = loosest(self.dtype if precision == "dtype" else precision, self._stated)
            limit = factor * TOLERANCES[dtype].op
            if op == "apply_quantized_experts" and args[4].format.int8_activations:
                limit = max(limit, ROUNDED_OP)
            if op == "rope_attention" and (narrow := args[-1].kv_cache_dtype):
                limit = max(limit, TOLERANCES[AS_PRECISE_AS[narrow]].op)
            axis = 1 if expected.shape[1] >= _MIN_ROW_WIDTH else None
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
        return tensors_in(getattr(ops, op)(*args))


def _source(role: Any, values: NDArray[Any], bias: NDArray[Any] | None = None) -> WeightSource:
    pieces = np.array_split(values, min(max(3, values.nbytes >> 23), len(values)))
    if values.ndim == 3:
        pieces = [piece for expert in values for piece in np.array_split(expert, 2)]
    return WeightSource(
        name="",
        role=role,
        shape=values.shape,
        format=values.dtype.name,
        chunks=pieces.__iter__,
        bias=bias,
    )
