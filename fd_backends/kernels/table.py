"""`KernelTable`: which of an `Ops` object's declared kernels are in use, and how often each ran."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Collection, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

import numpy as np

from fd_backends.contract import BackendUnavailableError, Ops
from fd_backends.kernels import self_tests
from fd_backends.kernels.limits import Limits, StepFacts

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
    ) -> None:
        self.method = method
        self.name = name
        self.op = op
        self.limits = limits
        self.optional = optional
        self.stated_fallback = stated_fallback


@dataclass(kw_only=True, slots=True)
class KernelUsage:
    """One declared kernel's state on one `Ops` object."""

    name: str
    op: str
    limits: Limits
    optional: bool
    owner: str
    """The class that declares it."""
    in_use: bool = False
    """False if it was given up, or does not suit the ops' dtype or the model's options."""
    given_up: str = ""
    """Why it was given up at start-up, if it was."""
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
    tested: bool = False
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
                owner=f"{kind.__module__}.{kind.__qualname__}",
            )
    return kernels


def kernels_of(ops: Ops) -> KernelTable:
    """Return the table of the kernels that the classes of `ops` declare. It may be empty."""
    return KernelTable(ops)


class KernelTable:
    """Tracks which declared kernels of one `Ops` object are in use, and how often each ran.

    A constructor may call `leave_out`, `give_up` and `allow_any_dtype`. The self-tests run when
    `OpsRunner` gets the ops, or else when a kernel is first needed.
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
            self._state.kernels[name].in_use = False

    def allow_any_dtype(self) -> None:
        """Lift every limit on dtypes, for an emulator whose stand-ins compute in any type."""
        self._state.any_dtype = True

    def uses(self, name: str, facts: StepFacts | None = None) -> bool:
        """Tell whether the kernel is in use and, if a step's facts are given, takes that step."""
        if not self._state.tested:
            self.self_test()
        found = self._state.kernels.get(name)
        return found is not None and found.in_use and (not facts or found.limits.take_step(facts))

    def count(self, name: str, *, ran: bool) -> None:
        """Note one call, which the kernel ran or left to its fallback."""
        self._state.kernels[name].calls += ran
        self._state.kernels[name].fallbacks += not ran

    def usage(self) -> list[KernelUsage]:
        """Return a copy of each kernel's state, after the self-tests."""
        self.self_test()
        return [dataclasses.replace(one) for one in self._state.kernels.values()]

    def self_test(self, ranks: int = 1) -> None:
        """Compare each kernel with its fallback, once, and give up those that disagree.

        With several ranks, all must call this after `join_ranks`. Capturing a collective is then
        tried as well, and every rank gives graphs up if any of them has to.
        """
        if self._state.tested and ranks == 1:
            return
        ops = self._ops
        kernels = sorted(self._state.kernels.values(), key=lambda one: one.op == "make_graphs")
        if not self._state.tested:
            self._state.tested, dtype = True, self_tests.dtype_of(ops)
            for one in kernels:
                if self._state.any_dtype or dtype in (one.limits.dtypes or [dtype]):
                    self._settle(ops, one, one.given_up or self._failure_of(ops, one, ranks=1))
                else:
                    one.given_up = ""
        for one in kernels:
            if ranks > 1 and one.op == "make_graphs" and self._all_ranks_use(ops, one):
                self._settle(ops, one, self._failure_of(ops, one, ranks))
                self._all_ranks_use(ops, one)
        for one in kernels:
            one.calls = one.fallbacks = 0

    def self_test_options(self, op_names: Collection[str], options: Collection[str]) -> None:
        """Repeat the self-tests of these ops' kernels, once, with the options that they honour."""
        if self._state.options.issuperset(options):
            return
        self._state.options |= {*options}
        for one in [*self._state.kernels.values()]:
            if one.in_use and one.op in op_names:
                self._settle(self._ops, one, self._compare(self._ops, one, 1, options))
                one.calls = one.fallbacks = 0

    def _failure_of(self, ops: Ops, one: KernelUsage, ranks: int) -> str:
        in_use = frozenset(name for name, other in self._state.kernels.items() if other.in_use)
        passed, key = _PASSED.get(), (type(ops), self_tests.dtype_of(ops), one.name, in_use, ranks)
        if passed is not None and key in passed:
            return ""
        failure = self._compare(ops, one, ranks)
        if passed is not None and not failure and one.name in self._state.kernels:
            passed.add(key)
        return failure

    def _compare(
        self, ops: Ops, one: KernelUsage, ranks: int, options: Collection[str] = ()
    ) -> str:
        """The two runs differ only in this kernel. Those that have passed serve in both."""
        aims = [other.limits for other in self._state.kernels.values() if "attention" in other.op]
        run = partial(self_tests.run, ops, one.op, one.limits, aims, ranks, options)
        one.in_use, one.calls = False, 0
        try:
            expected = run()
        except Exception as error:
            raise BackendUnavailableError(
                f"the {one.op} that {one.name} falls back on fails its self-test with "
                f"{type(error).__name__}: {error}; it must read the same weights and cache"
            ) from error
        one.in_use = True
        try:
            actual = run()
        except BackendUnavailableError:
            raise
        except Exception as error:  # Frameworks report a missing kernel with many exception types.
            return f"it raised {type(error).__name__}: {' '.join(str(error).split()):.200}"
        if not one.calls and one.optional:  # A subclass has overridden the op that leads to it.
            del self._state.kernels[one.name]
            return ""
        if not one.calls:
            return "no case of its self-test reached it; state its limits in `Limits`"
        return self_tests.difference(actual, expected, self_tests.tolerance(ops, one.op))

    def _all_ranks_use(self, ops: Ops, one: KernelUsage) -> bool:
        """A graph pads its step, so ranks that disagreed would sum tensors of different shapes."""
        [failures] = ops.upload([np.array([[not one.in_use]], np.float32)])
        if ops.download([ops.all_reduce(failures)])()[0].any() and one.in_use:
            self._settle(ops, one, "another rank had to give it up")
        return one.in_use

    def _settle(self, ops: Ops, one: KernelUsage, failure: str) -> None:
        one.in_use, one.given_up = not failure, failure
        if failure:
            logger.warning("the portable %s replaces %s: %s", one.op, one.name, failure)
            causes = filter(None, [ops.replaced.get(one.op), f"{one.name}: {failure}"])
            ops.replaced = {**ops.replaced, one.op: "; ".join(causes)}
