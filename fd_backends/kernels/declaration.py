"""The `kernel` decorator, and the dispatch between a kernel and the op that it overrides."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, cast

from fd_backends.contract import (
    BatchLayout,
    CacheShape,
    Ops,
    UnsupportedError,
    Weight,
)
from fd_backends.kernels.limits import WEIGHT_LIMITS, HeadOptions, Limits, StepFacts, WeightFacts
from fd_backends.kernels.op_table import OPS
from fd_backends.kernels.precision import LowerPrecision
from fd_backends.kernels.table import Declaration, kernels_of

_Method = TypeVar("_Method", bound=Callable[..., Any])
_ATTENTION_OPS = ("attention", "rope_attention")
_WEIGHT_PARAMETERS = ("weight", "router", "gate_up", "down")
_NO_LIMITS = Limits()


def kernel(
    name: str,
    limits: Limits = _NO_LIMITS,
    *,
    op: str | None = None,
    optional: bool = False,
    falls_back_on: Callable[..., Any] | None = None,
    precision: LowerPrecision | None = None,
) -> Callable[[_Method], _Method]:
    """Declare that a method of an `Ops` subclass runs the kernel `name`, within `limits`.

    Outside the limits, or if the method returns `NotImplemented`, the inherited method runs. Before
    a model uses them the two are compared, and a kernel that raises or disagrees is given up with a
    warning. `precision` states that the kernel is known to round more than its type requires.

    An attention kernel gets the plan of its own class's `plan_attention`, and the inherited op gets
    the inherited plan. Both use the same cache, so the inherited op must be able to read it.

    Like any method, a kernel gets no call with an opt-in option unless it is marked with `honours`.

    `op` names the op that the method is a part of, if it is not that op itself. A conformance run
    fails if a kernel is given up, unless it is `optional` because some builds lack it.

    `falls_back_on` is a method with the same arguments that replaces the inherited one, for a part
    of an op that no base class has. A part's limits on weights apply to its arguments that are
    named as the op's are: `weight`, `router`, `gate_up` and `down`.
    """
    if not isinstance(name, str):
        raise TypeError('`kernel` needs the name of the kernel: write @kernel("name", Limits(...))')

    def declare(method: _Method) -> _Method:
        return cast(
            _Method, _KernelMethod(method, name, limits, op, optional, falls_back_on, precision)
        )

    return declare


class _Plans:
    """A step's plans for a kernel and for its fallback. Each is made only if it is needed."""

    def __init__(
        self, facts: StepFacts, own: Callable[[], Any], inherited: Callable[[], Any]
    ) -> None:
        self.facts = facts
        self._make_own = own
        self._make_inherited = inherited

    @functools.cached_property
    def own(self) -> Any:
        """The plan for the kernel, from its own class's `plan_attention`."""
        return self._make_own()

    @functools.cached_property
    def inherited(self) -> Any:
        """The plan for the inherited op, on which the kernel falls back."""
        return self._make_inherited()


def _inherited(owner: type, ops: Ops, name: str) -> Any:
    return getattr(super(owner, ops), name)


def _has_attention_kernel(owner: type, ops: Ops, names: tuple[str, ...] = _ATTENTION_OPS) -> bool:
    methods = (vars(owner).get(name) for name in names)
    return any(isinstance(m, _KernelMethod) and kernels_of(ops).uses(m.name) for m in methods)


def _plan_for_both(owner: type) -> None:
    """Wrap the class's `plan_attention`, so that a step carries its facts and either plan."""
    own = vars(owner).get("plan_attention")
    if getattr(own, "plans_for_both", False):
        return

    @functools.wraps(own or Ops.plan_attention)
    def plan_attention(ops: Ops, layout: BatchLayout, shape: CacheShape) -> Any:
        inherited = functools.partial(_inherited(owner, ops, "plan_attention"), layout, shape)
        if not _has_attention_kernel(owner, ops):
            return inherited()
        facts = StepFacts.of(layout, shape)
        return _Plans(
            facts, functools.partial(own, ops, layout, shape) if own else inherited, inherited
        )

    vars(plan_attention)["plans_for_both"] = True
    vars(plan_attention)["own"] = own
    owner.plan_attention = plan_attention  # type: ignore[attr-defined]


class _KernelMethod(Declaration):
    """The descriptor that sends each call to a declared kernel, or else to its fallback."""

    def __init__(
        self,
        method: Callable[..., Any],
        name: str,
        limits: Limits,
        op: str | None,
        optional: bool,
        falls_back_on: Callable[..., Any] | None,
        precision: LowerPrecision | None,
    ) -> None:
        super().__init__(
            method, name, op or method.__name__, limits, optional, falls_back_on, precision
        )
        if self.op not in (declarable := [op for op, entry in OPS.items() if entry.limits]):
            raise ValueError(
                f"the kernel {name} is declared for {self.op!r}; the ops that can have one are "
                f"{', '.join(declarable)}"
            )
        if idle := limits.stated().keys() - {*OPS[self.op].limits}:
            raise ValueError(f"the kernel {name}: {', '.join(sorted(idle))} cannot limit {self.op}")
        self._checks_calls = bool(limits.stated().keys() - {"dtypes"})
        if precision and OPS[self.op].precision != "dtype":
            raise ValueError(
                f"the kernel {name}: {self.op} is {OPS[self.op].precision} in every dtype, so it "
                "cannot state a lower precision"
            )
        self._checks_weights = bool(limits.stated().keys() & WEIGHT_LIMITS)
        described = getattr(Ops, self.op) if method.__name__ == self.op else method
        self._parameters = [*inspect.signature(described).parameters][1:]

        @functools.wraps(method)
        def dispatch(ops: Ops, *args: Any, **keywords: Any) -> Any:
            if keywords:  # The limits are checked on positional arguments.
                args = inspect.signature(method).bind(ops, *args, **keywords).args[1:]
            return self._dispatch(ops, args)

        self._function = dispatch

    def __set_name__(self, owner: type, attribute: str) -> None:
        self.owner, self._attribute = owner, attribute
        inherited = self.stated_fallback or next(
            (getattr(b, attribute) for b in owner.__mro__[1:] if attribute in vars(b)), None
        )
        if inherited is None or getattr(inherited, "__isabstractmethod__", False):
            raise TypeError(
                f"the kernel {self.name} needs an inherited `{attribute}` to fall back on; "
                "subclass NumpyOps, TorchOps, PaddleOps or plain ops of your own"
            )
        if attribute in _ATTENTION_OPS:
            _plan_for_both(owner)

    def __get__(self, ops: Ops | None, owner: type | None = None) -> Any:
        if ops is None:
            return self._function
        if self._attribute in _ATTENTION_OPS:
            in_use = _has_attention_kernel(self.owner, ops)  # Then its plan needs unwrapping.
        else:
            in_use = kernels_of(ops).may_use(self.name)
        return MethodType(self._function, ops) if in_use else self._fallback(ops)

    def _fallback(self, ops: Ops) -> Any:
        if self.stated_fallback:
            return MethodType(self.stated_fallback, ops)
        return _inherited(self.owner, ops, self._attribute)

    def _dispatch(self, ops: Ops, args: tuple[Any, ...]) -> Any:
        table = kernels_of(ops)
        may_use = table.may_use(self.name)
        takes = may_use and (not self._checks_calls or self._takes(args))
        if table.uses(self.name) if takes else may_use:  # Only a call it takes tests it.
            result = NotImplemented
            if takes:
                result = self.method(ops, *(a.own if type(a) is _Plans else a for a in args))
            table.count(self.name, ran=result is not NotImplemented)
            if result is not NotImplemented:
                return result
            if self._attribute in _ATTENTION_OPS and _Plans not in map(type, args):
                raise UnsupportedError(
                    f"a step outside the limits of {self.name} has no plan for the inherited "
                    f"{self.op}; `upload_step` and `Graphs.stage` must leave such steps to "
                    "`plan_attention`"
                )
        # The inherited `rope_attention` calls `attention`, whose own kernel needs both plans.
        if self._attribute != "rope_attention" or not _has_attention_kernel(
            self.owner, ops, ("attention",)
        ):
            args = tuple(a.inherited if type(a) is _Plans else a for a in args)
        return self._fallback(ops)(*args)

    def _takes(self, args: tuple[Any, ...]) -> bool:
        limits, longest = self.limits, None
        if limits.max_rows or limits.min_rows or limits.width_multiple:
            first = args[0][0] if type(args[0]) in (list, tuple) else args[0]
            if not limits.take_tensor(first.shape):
                return False
        if (self._checks_weights or limits.max_top_k) and not self._takes_weights(args):
            return False
        for arg in args:
            if isinstance(facts := getattr(arg, "facts", None), StepFacts):
                if not limits.take_step(facts):
                    return False
                longest = facts.longest
        return all(limits.take_heads(arg, longest) for arg in args if isinstance(arg, HeadOptions))

    def _takes_weights(self, args: tuple[Any, ...]) -> bool:
        named = dict(zip(self._parameters, args, strict=False))
        if limit := self.limits.max_top_k:
            top_k = named["ids"].shape[1] if "ids" in named else named["options"].top_k
            if top_k > limit:
                return False
        weights = [named[name] for name in _WEIGHT_PARAMETERS if name in named]
        return not self._checks_weights or self.limits.take_weights([*map(self._facts, weights)])

    def _facts(self, handle: Weight) -> WeightFacts:
        if not isinstance(facts := getattr(handle, "facts", None), WeightFacts):
            raise TypeError(
                f"{self.name} has limits on weights, so a {type(handle).__name__} needs the "
                "attribute `facts`; set it to WeightFacts.of(source) when you load it"
            )
        return facts
