"""Profiling a backend: starting it beside the portable ops on its device, and comparing the two."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, Final

from fd_backends import ops as portable
from fd_backends.contract import (
    Backend,
    ConfigError,
    Feature,
    ModelError,
    ModelRunner,
    Ops,
    RunnerOptions,
)
from fd_backends.engine.lifecycle.startup import Started, start
from fd_backends.engine.options import EngineOptions
from fd_backends.plugins import Plugins, discover
from fd_backends.plugins.selection import choose_backend, choose_block_size
from fd_backends.runner import OpsRunner
from fd_backends.workbench.figures import best_ceilings, compare
from fd_backends.workbench.measuring import Measured, Side, measure
from fd_backends.workbench.recording import RecordingOps
from fd_backends.workbench.results import Profile
from fd_backends.workbench.steps import Workload
from fd_backends.workbench.trace import Span

_STEPS_MEASURED: Final = 6  # Three kinds, on two runners.


class _Runners:
    """Makes the backend's runner, and later the portable one that matches it."""

    def __init__(self) -> None:
        self.portable_name = ""
        self.same_device = True
        self.has_integers = False
        self._make_portable: Callable[[], Ops]
        self._fused_rope = False

    def own(self, backend: Backend, options: RunnerOptions) -> ModelRunner[Any]:
        """Make the backend's runner with its ops recorded, and choose the portable ops to match."""
        runner = backend.create_runner(options)
        self.has_integers = Feature.INT8_ACTIVATIONS in backend.capabilities.features
        ops: Any = runner.ops if isinstance(runner, OpsRunner) else None
        bases, dtype = {kind.__name__ for kind in type(ops).__mro__}, options.dtype
        if "NumpyOps" in bases:
            self.portable_name, self._make_portable = "NumpyOps", portable.NumpyOps
        elif "PaddleOps" in bases:
            import paddle

            place = paddle.get_device()
            self.portable_name = f"PaddleOps on {place}"
            self._make_portable = lambda: portable.PaddleOps(place, dtype)
        else:
            import torch

            self.same_device = "TorchOps" in bases
            device = ops.device if self.same_device else "cpu"
            torch.set_num_threads(options.num_threads or torch.get_num_threads())
            self.portable_name = f"TorchOps on {device}"
            self._make_portable = lambda: portable.TorchOps(device, dtype)
        if isinstance(runner, OpsRunner):
            recorder: Any = RecordingOps(ops, dtype)
            runner.ops, self._fused_rope = recorder, recorder.fused_rope
        return runner

    def portable(self, backend: Backend, options: RunnerOptions) -> ModelRunner[Any]:
        """Make a runner on the portable ops that `own` chose, with its ops recorded."""
        runner = OpsRunner(self._make_portable(), options)
        recorder: Any = RecordingOps(runner.ops, options.dtype, fused_rope=self._fused_rope)
        runner.ops = recorder
        return runner


def profile_ops(
    model: str,
    options: EngineOptions,
    workload: Workload,
    rounds: int,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    plugins: Plugins | None = None,
) -> tuple[Profile, dict[str, list[Span]]]:
    """Time each op of a backend beside the portable op.

    Returns the profile, whose `as_json` gives plain data, and for a trace each step's calls.
    """
    if options.speculative_config is not None:
        raise ConfigError("--ops times the ops of fixed steps, so it takes no --speculative-config")
    plugins, runners, done = plugins or discover(), _Runners(), itertools.count(1)
    options = _sized_for(workload, options, plugins)

    def start_on(make_runner: Any) -> Started:
        return start(model, options, plugins, None, make_runner)

    def measure_all(*started: Started, integers: bool) -> list[Measured]:
        sides = [Side(one, workload, integers=integers and one is started[0]) for one in started]
        return measure(sides, rounds, lambda: on_progress(next(done), _STEPS_MEASURED))

    with contextlib.ExitStack() as loaded:
        started = start_on(runners.own)
        loaded.callback(started.runner.close)
        if workload.longest > (limit := started.options.max_model_len or 0):
            raise ConfigError(
                f"--context and --prefill need {workload.longest} positions, and "
                f"max_model_len is {limit}"
            )
        if (slots := started.options.num_state_slots) and slots < workload.sequences:
            raise ConfigError(f"the cache has {slots} slots for recurrent state; lower --sequences")
        runners.same_device |= started.runner.free_memory().shared_with_host
        second, cause = None, ""
        try:
            second = start_on(runners.portable)
        except (MemoryError, ModelError, ConfigError) as error:  # Another cause will come again.
            cause = str(error).partition(";")[0]
        if second:
            loaded.callback(second.runner.close)
            own, other = measure_all(started, second, integers=runners.has_integers)
        else:
            [own] = measure_all(started, integers=runners.has_integers)
            loaded.close()
            second = start_on(runners.portable)
            loaded.callback(second.runner.close)
            [other] = measure_all(second, integers=False)
            own.caveats.append(
                f"The portable ops did not fit beside the backend ({cause}). They ran after "
                "it, not in turns, so the spread of a ratio understates its error."
            )
    found = [one for one in (own.ceilings, runners.same_device and other.ceilings) if one]
    ceilings = best_ceilings(found, own, other)
    unrounded = options.quantization in ("w8a8", "w4a8") and runners.portable_name != "NumpyOps"
    profile = Profile(
        backend=started.options.backend,
        device=started.device,
        emulated=options.emulate,
        dtype=started.options.dtype,
        model=model,
        quantization=options.quantization,
        portable=runners.portable_name + ", with float activations" * unrounded,
        ceilings=ceilings,
        has_ops=any(step.ops for step in own.steps.values()),
        steps=[
            compare(name, step, other.steps[name], ceilings) for name, step in own.steps.items()
        ],
        unseen=own.unseen,
        caveats=own.caveats
        + ["One round shows no spread; ask for more with --rounds."] * (rounds == 1),
    )
    return profile, {name: step.spans for name, step in own.steps.items()}


def _sized_for(workload: Workload, options: EngineOptions, plugins: Plugins) -> EngineOptions:
    """Fill in the bounds that the user left out, and refuse those that the steps would exceed."""
    if options.tensor_parallel_size > 1:
        raise ConfigError("--ops times one device; leave --tensor-parallel-size out")
    backend, _ = choose_backend(plugins, options.backend, emulate=options.emulate)
    block_size = choose_block_size(backend, options.block_size)
    needs = {
        "max_num_seqs": workload.sequences,
        "max_num_batched_tokens": max(workload.sequences, workload.prefill),
        "num_blocks": workload.num_blocks(block_size),
    }
    limits = backend.capabilities.limits.stated()
    for name, flag in (("max_num_seqs", "--sequences"), ("max_num_batched_tokens", "--prefill")):
        if needs[name] > limits.get(name, needs[name]):
            raise ConfigError(f"the backend states {name}={limits[name]}; lower {flag}")
    for name, needed in needs.items():
        if (given := getattr(options, name)) is not None and given < needed:
            raise ConfigError(f"{name}={given} is too small for these steps, which need {needed}")
    sizes: dict[str, Any] = {name: getattr(options, name) or needs[name] for name in needs}
    return dataclasses.replace(options, backend=backend.name, **sizes)
