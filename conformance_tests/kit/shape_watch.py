"""`ShapeWatch`: noticing a call for which a device with static shapes would compile a program."""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Final

import pytest

from conformance_tests.kit.subject import Subject
from fd_backends.contract import LogprobQuery, ModelRunner, Ops, PureFunction, RunnerOptions
from fd_backends.kernels.op_table import OPS
from fd_backends.runner import OpsRunner

# Any op that computes is a program if it is called outside of a compiled function.
_PROGRAMS: Final = frozenset(
    {name for name, entry in OPS.items() if entry.shadow == "compare"}
    | {"upload_step", "plan_states", "edit_logits", "draw", "logprobs"}
)
_HINT: Final = (
    "Return a `StaticRunner` with the declared buckets, and let the shapes in each plan follow "
    "from the shapes of the layout, never from its values."
)


def shapes_in(value: Any, path: str, found: list[tuple[str, Hashable]], depth: int = 8) -> None:
    """Add what a compiler tells calls apart by: each array's shape and type, and what is None."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        found.append((path, f"{value.dtype}{list(value.shape)}"))
    elif value is None:
        found.append((path, None))
    elif depth:
        if isinstance(value, LogprobQuery):
            found.append((f"{path}.width", value.width))
        for name, part in _parts(value).items():
            shapes_in(part, f"{path}.{name}", found, depth - 1)


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", itertools.count()), value, strict=False))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {} if isinstance(value, Ops) or callable(value) else getattr(value, "__dict__", {})


class _WatchedOps:
    """It stands in for one runner's ops, and lists the programs that its warm-up did not run."""

    def __init__(self, ops: Ops, report: Callable[[str], None]) -> None:
        self._ops, self._report = ops, report
        self._seen: dict[Hashable, list[list[tuple[str, Hashable]]]] = {}
        self._is_inside = False
        self.is_warm = False

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._ops, name)
        return self._watched(f"`{name}`", name, found) if name in _PROGRAMS else found

    def compile(self, function: PureFunction) -> PureFunction:
        """Each function that is compiled is another program, even if its shapes are known."""
        return self._watched("a compiled function", object(), self._ops.compile(function))

    def _watched(self, title: str, key: Hashable, run: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            if self._is_inside:
                return run(*args, **options)
            shapes: list[tuple[str, Hashable]] = []
            shapes_in([*args, *options.values()], "arguments", shapes)
            shapes += [("a switch", arg) for arg in args if isinstance(arg, bool)]
            if shapes not in (known := self._seen.setdefault(key, [])):
                if self.is_warm:
                    self._report(f"{title}, with {_differences(shapes, known)}")
                known.append(shapes)
            self._is_inside = True
            try:
                return run(*args, **options)
            finally:
                self._is_inside = False

        return call


def _differences(
    shapes: list[tuple[str, Hashable]], known: list[list[tuple[str, Hashable]]]
) -> str:
    """How a call differs from the most similar one before it."""
    if not known:
        return "no call during warm-up"
    new = min(([one for one in shapes if one not in old] for old in known), key=len)
    return ", ".join(f"{path} as {shape}" for path, shape in new[:3]) or "fewer tensors"


class ShapeWatch:
    """Watches each runner that `self.subject` makes, by itself or in an engine."""

    def __init__(self, subject: Subject) -> None:
        """The check skips unless the backend declares buckets."""
        if not (buckets := subject.backend.capabilities.buckets):
            pytest.skip("no buckets are declared")
        self.buckets, self._create_runner = buckets, subject.backend.create_runner
        self._new_shapes: list[str] = []
        self._sees_ops = False
        backend: Any = copy.copy(subject.backend)
        if subject.ranks == 1:
            backend.create_runner, backend.emulated = self._watched_runner, lambda: backend
        plugins = dataclasses.replace(subject.plugins, backends={subject.name: backend})
        self.subject = dataclasses.replace(subject, backend=backend, plugins=plugins)

    def _watched_runner(self, options: RunnerOptions) -> ModelRunner[Any]:
        runner: Any = self._create_runner(options)
        if isinstance(runner, OpsRunner):
            self._sees_ops = True
            ops, warm_up = _WatchedOps(runner.ops, self._new_shapes.append), runner.warm_up

            def warm_up_and_watch() -> None:
                warm_up()
                ops.is_warm = True

            vars(runner).update(ops=ops, warm_up=warm_up_and_watch)
        return runner  # type: ignore[no-any-return]

    def check(self) -> None:
        """Fail the check if a runner has met a new shape since its first warm-up."""
        judge = self.subject.judge
        if not self._sees_ops:
            judge.notes.append("only results were checked: the suite cannot see this runner's ops")
        if self._new_shapes:
            met = f"{len(self._new_shapes)} new ones, first in {self._new_shapes[0]}"
            judge.fail("the shapes met while serving", "only those of the warm-up", met, _HINT)
