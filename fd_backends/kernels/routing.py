"""Keeping a call with an opt-in option away from every function that does not honour it.

It is settled once, when a model is loaded, so a call costs nothing more. If the backend's own
methods for an op do not all honour the model's options, the ops object takes them from the nearest
base class whose methods do. That holds for all the model's layers, since they share a step's plan.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fd_backends.contract import MissingOpsError, Ops
from fd_backends.contract.opt_in import claimed_by
from fd_backends.kernels.op_table import OPS, OPS_BY_OPTION
from fd_backends.kernels.table import Declaration, kernels_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True, slots=True)
class Route:
    """Who takes the calls that set some opt-in options."""

    options: Sequence[str]
    """Those options. All belong to the same ops."""
    owner: type
    """The class whose code runs the first of those ops."""
    inherited: dict[str, Any]
    """The methods that are taken from a base class, by name."""
    unused_kernels: Sequence[str]
    """The declared kernels that must stay out of use."""
    passed_over: Sequence[str]
    """The methods and kernels that lose calls, by the names that their author knows."""


def options_among(names: Iterable[str]) -> list[str]:
    """Pick the opt-in options out of what a model names in `needed_ops`."""
    return [name for name in names if name in OPS_BY_OPTION]


def find_routes(ops: Ops, options: Collection[str]) -> list[Route]:
    """Work out who would take the calls with these options, and change nothing.

    Raises `MissingOpsError`, which names the option, if nobody can.
    """
    together: dict[tuple[str, ...], list[str]] = {}
    for option in sorted({*options}):
        together.setdefault(OPS_BY_OPTION[option], []).append(option)
    return [_Search(ops, names, wanted).route() for names, wanted in together.items()]


def require_options(ops: Ops, options: Collection[str]) -> None:
    """Make the ops fit for calls that set these options, or raise `MissingOpsError`.

    Each detour is logged, and noted in `ops.replaced`. The kernels that claim the options repeat
    their self-tests with them. It is safe to repeat.
    """
    table = kernels_of(ops)
    if table.options.issuperset(options):
        return
    for route in find_routes(ops, table.options | {*options}):  # Earlier layers keep theirs.
        names = OPS_BY_OPTION[route.options[0]]
        if route.inherited:
            _inherit(ops, route.inherited)
        table.stop_using(*route.unused_kernels)
        if route.passed_over:
            cause = f"{', '.join(route.passed_over)}: this model sets {', '.join(route.options)}"
            logger.warning("the %s of %s replaces %s", names[0], route.owner.__name__, cause)
            table.note_replaced(names[0], cause)
        table.self_test_options(names, route.options)


def takes_format(ops: Ops, option: str, op_names: Iterable[str]) -> bool:
    """Tell whether these ops, and `load_quantized`, can be given an opt-in format, such as "mxfp4".

    A kernel that states `Limits.codes` gets only those, so it needs no mark.
    """

    def claims(function: object) -> bool:
        claimed = claimed_by(function)
        return claimed is None or option in claimed

    def takes(name: str) -> bool:
        for found in filter(None, (vars(owner).get(name) for owner in (ops, *type(ops).__mro__))):
            if not isinstance(found, Declaration):
                return claims(found)
            if not (found.limits.codes or claims(found) or claims(found.method)):
                return False
            if found.stated_fallback:
                return claims(found.stated_fallback)
        return False

    return all(map(takes, ("load_quantized", *op_names)))


def _inherit(ops: Ops, methods: dict[str, Any]) -> None:
    """Give this one object a class in which the methods are a base class's again.

    Then the calls that the ops make on themselves take the same way as the model's.
    """
    kind = type(ops)
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__slots__": ()}
    routed = type(kind.__name__, (kind,), names)
    for name, method in methods.items():  # Within the class's body, a kernel would change owners.
        setattr(routed, name, method)
    ops.__class__ = routed


def _lookup(classes: Sequence[type], name: str) -> Any:
    return next((vars(kind)[name] for kind in classes if name in vars(kind)), None)


class _Search:
    """Looks through the classes of one ops object, from its own to `Ops`, for a `Route`."""

    def __init__(self, ops: Ops, op_names: Sequence[str], options: Sequence[str]) -> None:
        self._ops = ops
        self._op_names = op_names
        self._options = options
        self._classes = type(ops).__mro__[: type(ops).__mro__.index(Ops) + 1]
        parts = (
            name
            for kind in self._classes
            for name, found in vars(kind).items()
            if self._is_part(found)
        )
        self._methods = [*dict.fromkeys([*op_names, *parts])]
        """Every method that gets the options: the ops, and those to which they leave a part."""

    def _is_part(self, found: object) -> bool:
        if isinstance(found, Declaration):
            return found.op in self._op_names
        return callable(found) and bool({*self._options} & (claimed_by(found) or set()))

    def route(self) -> Route:
        """Return the shortest way, or raise `MissingOpsError`."""
        for name in self._methods:
            if name in vars(self._ops) and not self._claims(vars(self._ops)[name]):
                raise self._refusal(f"its {name} is set on the object, and is not marked")
        start = self._first_fit_class()
        skipped, kept = self._classes[:start], self._classes[start:]
        self._check_readable(skipped, kept)
        inherited = {
            name: _lookup(kept, name)
            for name in (*self._methods, *self._companions())
            if _lookup(kept, name) not in (None, _lookup(self._classes, name))
        }
        unused = [
            found.name
            for kind in self._classes
            for name, found in vars(kind).items()
            if isinstance(found, Declaration)
            and (
                (kind in skipped and name in (*self._methods, *inherited))
                or (name in self._methods and not self._kernel_claims(found))
            )
            and self._is_running_kernel(found)
        ]
        plain = [
            f"{type(self._ops).__name__}.{name}"
            for name in inherited
            if not isinstance(_lookup(skipped, name), Declaration)
            and name in (*self._methods, "make_graphs")
        ]
        return Route(
            options=self._options,
            owner=next(kind for kind in kept if self._runs_in(kind, self._op_names[0])),
            inherited=inherited,
            unused_kernels=[*dict.fromkeys(unused)],
            passed_over=[*dict.fromkeys([*plain, *unused])],
        )

    def _first_fit_class(self) -> int:
        for start, kind in enumerate(self._classes):
            # A class with none of the methods may hold the plan or cache of one passed over.
            is_candidate = start == 0 or vars(kind).keys() & {*self._methods}
            if is_candidate and all(self._honours(start, name) for name in self._methods):
                return start
        raise self._refusal("no base class does")

    def _honours(self, start: int, name: str) -> bool:
        """Whether the method is safe to call, as the classes from `start` on define it."""
        for kind in self._classes[start:]:
            found = vars(kind).get(name)
            if getattr(found, "plans_for_both", False):  # `kernel` has wrapped the class's own.
                found = vars(found)["own"]
            if found is None:
                continue
            if not isinstance(found, Declaration):
                return self._claims(found)
            # A kernel for a part of an op can just stay out of use. One for a whole op may have
            # plans and graphs of its own, so its class is passed over.
            if name in OPS and self._is_running_kernel(found) and not self._kernel_claims(found):
                return False
            if found.stated_fallback:
                return self._claims(found.stated_fallback)
        return True

    def _claims(self, function: object) -> bool:
        claimed = claimed_by(function)
        return claimed is None or claimed.issuperset(self._options)

    def _kernel_claims(self, found: Declaration) -> bool:
        """`honours` may stand above `kernel` or below it."""
        return self._claims(found) or self._claims(found.method)

    def _is_running_kernel(self, found: object) -> bool:
        return isinstance(found, Declaration) and kernels_of(self._ops).uses(found.name)

    def _runs_in(self, kind: type, name: str) -> bool:
        found = vars(kind).get(name)
        return self._is_running_kernel(found) if isinstance(found, Declaration) else bool(found)

    def _companions(self) -> list[str]:
        """The methods that must come from the same class as the ops do."""
        entries = [OPS[name] for name in self._op_names]
        accessors = [
            name
            for entry in entries
            for maker, names in entry.reads.items()
            if maker in self._methods
            for name in names
        ]
        return [*(name for entry in entries for name in entry.prepared_by), *accessors]

    def _check_readable(self, skipped: Sequence[type], kept: Sequence[type]) -> None:
        """A kernel's fallback has read the cache and the weights in the kernel's self-test."""
        own = [vars(kind)[name] for kind in skipped for name in self._methods if name in vars(kind)]
        if all(isinstance(found, Declaration) for found in own):
            return
        for name in self._op_names:
            for maker, accessors in OPS[name].reads.items():
                if maker in self._methods or not _lookup(skipped, maker):
                    continue
                if not (
                    accessors and all(_lookup(skipped, a) and _lookup(kept, a) for a in accessors)
                ):
                    raise self._refusal(f"the inherited {name} cannot read what its {maker} makes")

    def _refusal(self, cause: str) -> MissingOpsError:
        options = ", ".join(self._options)
        return MissingOpsError(
            f"this model sets the option {options} of {self._op_names[0]}, which "
            f"{type(self._ops).__name__} does not honour, and {cause}. Choose another backend, or "
            "implement the option and mark the method with `honours`"
        )
