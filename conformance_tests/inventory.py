"""What a backend is made of, for its report: the code behind each op, its kernels, its versions."""

from __future__ import annotations

import inspect
import platform
import sys
from importlib import metadata
from typing import NamedTuple

from conformance_tests.reports.format import ABSENT, Kernel
from fd_backends.contract import Backend, Feature, MissingOpsError, Ops, RunnerOptions
from fd_backends.kernels import KernelUsage, kernels_of
from fd_backends.kernels.implementations import class_behind, lacks
from fd_backends.kernels.op_table import OPS_BY_OPTION
from fd_backends.kernels.routing import find_routes
from fd_backends.runner import OpsRunner


class Inventory(NamedTuple):
    """A backend in one dtype, as it stands after start-up."""

    implementations: dict[str, str]
    """The class whose code stands behind the runner and behind each op."""
    kernels: list[KernelUsage]
    given_up: dict[str, str]
    """By declared feature, why it was given up."""
    architectures: frozenset[str]


def inventory(backend: Backend, options: RunnerOptions) -> Inventory:
    """Start a runner, look at it, and close it."""
    runner = backend.create_runner(options)
    owner = f"{type(runner).__module__}.{type(runner).__qualname__}"
    found = Inventory({"runner": owner}, [], {}, frozenset(runner.architectures))
    if isinstance(runner, OpsRunner):
        ops = runner.ops
        found.kernels.extend(kernels_of(ops).usage())
        for name, _ in inspect.getmembers(Ops, inspect.isfunction):
            found.implementations[name] = ABSENT if lacks(ops, name) else class_behind(ops, name)
            if cause := ops.replaced.get(name):
                found.implementations[name] += f", in place of {cause}"
        for option, (op, *_) in OPS_BY_OPTION.items():
            found.implementations[f"{op} with {option}"] = _class_for_option(ops, option)
        if Feature.GRAPHS in backend.capabilities.features and "make_graphs" in ops.replaced:
            found.given_up[Feature.GRAPHS.value] = ops.replaced["make_graphs"]
    runner.close()
    return found


def _class_for_option(ops: Ops, option: str) -> str:
    """The class that would take the calls with an opt-in option, and what it would replace."""
    try:
        [route] = find_routes(ops, [option])
    except MissingOpsError:
        return ABSENT
    owner = f"{route.owner.__module__}.{route.owner.__qualname__}"
    return f"{owner}, in place of {', '.join(route.passed_over)}" if route.passed_over else owner


def as_reported(usage: KernelUsage, dtype: str) -> Kernel:
    """A kernel's entry in a report, before any check has run."""
    return Kernel(
        name=usage.name,
        op=usage.op,
        dtype=dtype,
        limits=str(usage.limits),
        given_up=usage.given_up,
        precision=str(usage.precision or ""),
    )


def versions(modules: set[str]) -> dict[str, str]:
    """The versions of Python, of these modules' packages, and of the frameworks in use."""
    used = (
        {module.partition(".")[0] for module in modules}
        | {"fd_backends", "numpy", "transformers", "xgrammar", "llguidance"}
        | ({"torch", "paddle", "jax"} & sys.modules.keys())
    )
    names = {
        name
        for module, owners in metadata.packages_distributions().items()
        if module in used
        for name in owners
    }
    return {"python": platform.python_version()} | {
        name: metadata.version(name) for name in sorted(names | {"fd-backends"})
    }
