"""`KernelTable`: which of an `Ops` object's declared kernels are in use, and how often each ran."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

from fd_backends.contract import BackendUnavailableError, Ops
from fd_backends.kernels import self_tests
from fd_backends.kernels.case_inputs import CaseInputs
from fd_backends.kernels.limits import Limits, StepFacts, WeightFacts
from fd_backends.kernels.op_table import OPS
from fd_backends.kernels.precision import LowerPrecision

logger = logging.getLogger(__name__)
_PASSED: Final[ContextVar[set[Hashable] | None]] = ContextVar("passed self-tests", default=None)


@contextlib.contextmanager
def trusting_self_tests(passed: set[Hashable]) -> Iterator[None]:
    """Within the block, skip the self-tests that `passed` holds, and add those that pass.

    It is for a caller that starts hundreds of runners on one device, as the conformance suite does.
    """
    token = _PASSED.set(passed)
    try:
        yield
    finally:
        _PASSED.reset(token)


class Declaration:
    """Holds what `kernel` was told about one method. The table finds these in the classes."""

    owner: type

    def __init__(
        self,
        method: Callable[..., Any],
        name: str,
        op: str,
        limits: Limits,
        optional: bool,
        stated_fallback: Callable[..., Any] | None,
        precision: LowerPrecision | None,
    ) -> None:
        self.method = method
        self.name = name
        self.op = op
        self.limits = limits
        self.optional = optional
        self.stated_fallback = stated_fallback
        self.precision = precision


@dataclass(kw_only=True, slots=True)
class KernelUsage:
    """One declared kernel's state on one `Ops` object."""

    name: str
    op: str
    limits: Limits
    optional: bool
    owner: str
    """The class that declares it."""
    precision: LowerPrecision | None = None
    settled: bool = False
    """False while its self-test waits for a model that needs it."""
    in_use: bool = False
    """False if it was given up, or does not suit the ops' dtype or the model's options."""
    given_up: str = ""
    """Why it was given up, if it was."""
    failed_self_test: bool = False
    """True if that was the cause. One that a constructor gave up must never run."""
    calls: int = 0
    """How often it ran, apart from its self-test. In a graph, only the capture counts."""
    fallbacks: int = 0
    """How many calls lay outside its limits, and went to the inherited op."""


@dataclass(slots=True)
class _State:
    """The data of a `KernelTable`, which is stored on the ops.

    It must not point back at them, or they would outlive their runner.
    """

    kernels: dict[str, KernelUsage]
    started: bool = False
    any_dtype: bool = False
    options: frozenset[str] = frozenset()


def _declared(ops: Ops) -> dict[str, KernelUsage]:
    """Base classes come first, so that a kernel's fallback has been tested before it."""
    kernels = {}
    for kind in reversed(type(ops).__mro__):
        for found in vars(kind).values():
            if not isinstance(found, Declaration):
                continue
            if found.name in kernels:
                raise ValueError(f"{kind.__name__} declares a second kernel named {found.name!r}")
            kernels[found.name] = KernelUsage(
                name=found.name,
                op=found.op,
                limits=found.limits,
                optional=found.optional,
                precision=found.precision,
                owner=f"{kind.__module__}.{kind.__qualname__}",
            )
    return kernels


def _is_on_demand(kernel: KernelUsage) -> bool:
    return OPS[kernel.op].optional or OPS[kernel.op].on_demand


def kernels_of(ops: Ops) -> KernelTable:
    """Return the table of the kernels that the classes of `ops` declare. It may be empty."""
    return KernelTable(ops)


class KernelTable:
    """Tracks which declared kernels of one `Ops` object are in use, and how often each ran.

    A constructor may call `leave_out`, `give_up` and `allow_any_dtype`. The kernels of the ops
    that every model calls are self-tested when `OpsRunner` gets the ops. Each other one is tested
    when a model that needs it loads, or else before its first call.
    """

    def __init__(self, ops: Ops) -> None:
        if (state := vars(ops).get("_kernel_state")) is None:
            state = vars(ops)["_kernel_state"] = _State(_declared(ops))
        self._ops = ops
        self._state: _State = state

    @property
    def options(self) -> frozenset[str]:
        """The opt-in options that the kernels in use have been tested with."""
        return self._state.options

    def leave_out(self, *names: str) -> None:
        """Treat the kernels with these names, or all those of these ops, as not declared."""
        self._state.kernels = {
            name: one for name, one in self._state.kernels.items() if not {name, one.op} & {*names}
        }

    def give_up(self, name: str, cause: str) -> None:
        """Keep a kernel from running at all, where even its self-test would do harm."""
        if name in self._state.kernels:
            self._state.kernels[name].given_up = cause

    def stop_using(self, *names: str) -> None:
        """Send all further calls of these kernels to their fallbacks, though they are not wrong."""
        for name in names:
            self._state.kernels[name].settled, self._state.kernels[name].in_use = True, False

    def use_anyway(self, name: str) -> None:
        """Send calls to a kernel that failed its self-test, so that the suite can find out why."""
        self.uses(name)
        if (one := self._state.kernels.get(name)) and one.failed_self_test:
            one.in_use = True

    def allow_any_dtype(self) -> None:
        """Lift every limit on dtypes, for an emulator whose stand-ins compute in any type."""
        self._state.any_dtype = True

    def uses(self, name: str, facts: StepFacts | None = None) -> bool:
        """Tell whether the kernel is in use and, if a step's facts are given, takes that step.

        It is self-tested first, if that is still due.
        """
        if not self.may_use(name):
            return False
        if not (found := self._state.kernels[name]).settled:
            self._test([found])
        return found.in_use and (not facts or found.limits.take_step(facts))

    def may_use(self, name: str) -> bool:
        """Tell whether the kernel is in use, or still waits for its self-test."""
        if not self._state.started:
            self.self_test()
        found = self._state.kernels.get(name)
        return found is not None and (found.in_use or not found.settled)

    def count(self, name: str, *, ran: bool) -> None:
        """Note one call, which the kernel ran or left to its fallback."""
        self._state.kernels[name].calls += ran
        self._state.kernels[name].fallbacks += not ran

    def usage(self, *ops: str) -> list[KernelUsage]:
        """Return a copy of each kernel's state after its self-test. With `ops`, only of theirs."""
        self.self_test_ops(ops or OPS)
        return [one for one in self.usage_so_far() if not ops or one.op in ops]

    def usage_so_far(self) -> list[KernelUsage]:
        """Return a copy of each kernel's state, and run no self-test."""
        return [dataclasses.replace(one) for one in self._state.kernels.values()]

    def self_test(self, ranks: int = 1, rank: int = 0) -> None:
        """Compare the kernels that every model needs with their fallbacks, once.

        Those that disagree are given up. With several ranks, all must call this after `join_ranks`.
        The collectives are then tried as well, and the capture of one, and every rank gives such a
        kernel up if any of them has to.
        """
        kernels = sorted(self._state.kernels.values(), key=lambda one: one.op == "make_graphs")
        if not self._state.started:
            self._state.started = True
            for one in kernels:
                if not self._suits_dtype(one):
                    one.settled, one.given_up = True, ""
                one.settled |= OPS[one.op].collective  # One rank alone cannot try it.
            self._test(one for one in kernels if not _is_on_demand(one))
        if ranks > 1:
            with self._uncounted():
                for one in kernels:
                    self._test_on_all_ranks(one, ranks, rank)

    def self_test_ops(self, ops: Collection[str]) -> None:
        """Run the self-tests that are still due for the kernels of these ops."""
        self.self_test()
        self._test(one for one in self._state.kernels.values() if one.op in ops)

    def self_test_weights(self, weights: Iterable[tuple[str, WeightFacts]]) -> None:
        """Run those that are due for the kernels that take these weights, given with their ops."""
        self.self_test()
        for op, facts in dict.fromkeys(weights):
            kernels = self._state.kernels.values()
            self._test(one for one in kernels if one.op == op and one.limits.take_weight(facts))

    def self_test_options(self, op_names: Collection[str], options: Collection[str]) -> None:
        """Repeat the self-tests of these ops' kernels, once, with the options that they honour."""
        if self._state.options.issuperset(options):
            return
        self.self_test_ops(op_names)
        self._state.options |= {*options}
        with self._uncounted():
            for one in [*self._state.kernels.values()]:
                if one.in_use and one.op in op_names:
                    self._settle(one, self._compare(one, options=options))

    def _test(self, kernels: Iterable[KernelUsage]) -> None:
        """Settle those that are not settled yet. None of them serves before its own test."""
        due = [one for one in kernels if not one.settled]
        for one in due:
            one.settled = True
        for one in due:
            with self._uncounted():
                self._settle(one, one.given_up or self._failure_of(one))

    def _suits_dtype(self, one: KernelUsage) -> bool:
        dtype = self_tests.dtype_of(self._ops)
        return self._state.any_dtype or dtype in (one.limits.dtypes or [dtype])

    def _test_on_all_ranks(self, one: KernelUsage, ranks: int, rank: int) -> None:
        if OPS[one.op].collective and self._suits_dtype(one):
            self._settle(one, one.given_up)
        elif one.op != "make_graphs":
            return
        if self._all_ranks_use(one):  # No rank may skip the test, or the others would wait for it.
            self._settle(one, self._compare(one, ranks=ranks, rank=rank))
            self._all_ranks_use(one)

    @contextlib.contextmanager
    def _uncounted(self) -> Iterator[None]:
        counts = [(one, one.calls, one.fallbacks) for one in self._state.kernels.values()]
        try:
            yield
        finally:
            for one, calls, fallbacks in counts:
                one.calls, one.fallbacks = calls, fallbacks

    def _failure_of(self, one: KernelUsage) -> str:
        in_use = frozenset(name for name, other in self._state.kernels.items() if other.in_use)
        passed = _PASSED.get()
        key = type(self._ops), self_tests.dtype_of(self._ops), one.name, in_use
        if passed is not None and key in passed:
            return ""
        failure = self._compare(one)
        if passed is not None and not failure and one.name in self._state.kernels:
            passed.add(key)
        return failure

    def _compare(
        self, one: KernelUsage, *, ranks: int = 1, rank: int = 0, options: Collection[str] = ()
    ) -> str:
        """The two runs differ only in this kernel. Those that have passed serve in both."""
        ops, kernels = self._ops, self._state.kernels
        make = dataclasses.replace(CaseInputs.within(ops, one.limits, options), rank=rank)
        run = partial(self_tests.run_cases, make, one.op)
        if one.op == "make_graphs":
            aims = [other.limits for other in kernels.values() if "attention" in other.op]
            run = partial(self_tests.run_graphs, ops, aims, ranks)
        one.in_use, one.calls = False, 0
        try:
            expected = self._expected(one, run)
        except self_tests.CaseError as error:
            cause = f"fails its self-test with {error}; it must read the same weights and cache"
            if _is_on_demand(one):  # The model may never make the call that failed.
                return f"the op that it falls back on {cause}"
            message = f"the {one.op} that {one.name} falls back on {cause}"
            raise BackendUnavailableError(message) from error.__cause__
        one.in_use = True
        try:
            actual = run()
        except self_tests.CaseError as error:
            failure = f"it raised {error}"
        else:
            if not one.calls and one.optional:  # A subclass has overridden the op that leads to it.
                del kernels[one.name]
                return ""
            if not one.calls:
                return "no case of its self-test reached it; state its limits in `Limits`"
            limit = self_tests.tolerance(ops, one.op, one.precision)
            failure = self_tests.difference(actual, expected, limit)
        one.failed_self_test = bool(failure)
        return failure

    def _expected(
        self, one: KernelUsage, run: Callable[..., list[self_tests.Result]]
    ) -> list[self_tests.Result]:
        try:
            return run()
        except self_tests.CaseError:
            if "codes" not in OPS[one.op].limits:
                raise
            # The kernel may take all of a model's weights, so that its fallback is never needed.
            return run(dequantizing=True)

    def _all_ranks_use(self, one: KernelUsage) -> bool:
        """Ranks that disagreed would wait for each other, or sum tensors of different shapes."""
        in_use = one.in_use
        one.in_use = False  # The vote itself must not depend on the kernel.
        any_failed = self_tests.failed_on_any_rank(self._ops, not in_use)
        if in_use:
            self._settle(one, "another rank had to give it up" if any_failed else "")
        return one.in_use

    def _settle(self, one: KernelUsage, failure: str) -> None:
        one.in_use, one.given_up = not failure and one.name in self._state.kernels, failure
        if failure:
            logger.warning("the portable %s replaces %s: %s", one.op, one.name, failure)
            self.note_replaced(one.op, f"{one.name}: {failure}")

    def note_replaced(self, op: str, cause: str) -> None:
        """Add to `Ops.replaced` why something of an op was given up, for reports to show."""
        ops = self._ops
        ops.replaced = {**ops.replaced, op: "; ".join(filter(None, [ops.replaced.get(op), cause]))}
