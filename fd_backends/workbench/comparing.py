"""Profiling a backend: measuring it, then the portable ops on its device, and comparing the two."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, Final

from fd_backends import ops as portable
from fd_backends.contract import Backend, ConfigError, ModelRunner, Ops, RunnerOptions
from fd_backends.engine.lifecycle.startup import start
from fd_backends.engine.options import EngineOptions
from fd_backends.kernels.op_costs import Work
from fd_backends.plugins import Plugins, discover
from fd_backends.plugins.selection import choose_backend, choose_block_size
from fd_backends.runner import OpsRunner
from fd_backends.workbench.measuring import MeasuredOp, MeasuredStep, OpKey, measure_runner
from fd_backends.workbench.recording import RecordingOps
from fd_backends.workbench.results import Ceilings, OpTiming, Profile, StepTiming
from fd_backends.workbench.steps import Workload
from fd_backends.workbench.trace import Span

_STEPS_MEASURED: Final = 6  # Three kinds, on two runners.
_WHOLE_STEP: Final = ("the whole step", "")


class _Runners:
    """Makes the backend's runner, and later the portable one that matches it."""

    def __init__(self) -> None:
        self.portable_name = ""
        self.same_device = True
        self._make_portable: Callable[[], Ops]
        self._fused_rope = False

    def own(self, backend: Backend, options: RunnerOptions) -> ModelRunner[Any]:
        """Make the backend's runner with its ops recorded, and choose the portable ops to match."""
        runner = backend.create_runner(options)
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
    """Time each op of a backend beside the portable op, with one model loaded at a time.

    Returns the profile and, for a trace, each step's calls.
    """
    if options.speculative_config is not None:
        raise ConfigError("--ops times the ops of fixed steps, so it takes no --speculative-config")
    plugins, runners, done = plugins or discover(), _Runners(), itertools.count(1)
    options, measured = _sized_for(workload, options, plugins), []
    for make_runner in (runners.own, runners.portable):
        started = start(model, options, plugins, None, make_runner)
        try:
            if workload.longest > (limit := started.options.max_model_len or 0):
                raise ConfigError(
                    f"--context and --prefill need {workload.longest} positions, and "
                    f"max_model_len is {limit}"
                )
            measured.append(
                measure_runner(
                    started, workload, rounds, lambda: on_progress(next(done), _STEPS_MEASURED)
                )
            )
            runners.same_device |= (
                len(measured) == 1 and started.runner.free_memory().shared_with_host
            )
        finally:
            started.runner.close()
    (steps, own_ceilings), (portable_steps, portable_ceilings) = measured
    found = [one for one in (own_ceilings, runners.same_device and portable_ceilings) if one]
    ceilings = (
        Ceilings(*map(max, zip(*map(dataclasses.astuple, found), strict=True))) if found else None
    )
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
        has_ops=own_ceilings is not None,
        steps=[_compare(name, steps[name], portable_steps[name], ceilings) for name in steps],
    )
    return profile, {name: step.spans for name, step in steps.items()}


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


def _compare(
    name: str, step: MeasuredStep, portable_step: MeasuredStep, ceilings: Ceilings | None
) -> StepTiming:
    ops, portable_times = step.ops, {key: op.seconds for key, op in portable_step.ops.items()}
    if not ops:  # The portable ops have done the same work.
        work = sum((op.work for op in portable_step.ops.values()), Work())
        whole = MeasuredOp(shape="", calls=1, kernel="", work=work, seconds=step.seconds)
        ops, portable_times = {_WHOLE_STEP: whole}, {_WHOLE_STEP: portable_step.seconds}
    total = sum(op.seconds for op in ops.values())
    timings = [
        _timing(key, op, portable_times.get(key), total, ceilings) for key, op in ops.items()
    ]
    return StepTiming(
        name=name,
        seconds=step.seconds,
        portable_seconds=portable_step.seconds,
        ops=sorted(timings, key=lambda timing: -timing.seconds),
    )


def _timing(
    key: OpKey,
    op: MeasuredOp,
    portable_seconds: float | None,
    total: float,
    ceilings: Ceilings | None,
) -> OpTiming:
    least = ceilings.min_seconds(op.work) if ceilings else None
    best = min(filter(None, (op.seconds, least, portable_seconds)))
    return OpTiming(
        op=key[0],
        weight=key[1],
        shape=op.shape,
        calls=op.calls,
        kernel=op.kernel,
        seconds=op.seconds,
        portable_seconds=portable_seconds,
        bytes=op.work.num_bytes,
        flops=op.work.flops,
        share_of_step=op.seconds / total,
        speedup=portable_seconds and portable_seconds / op.seconds,
        bound=ceilings.bound(op.work) if ceilings else None,
        share_of_ceiling=least and least / op.seconds,
        gain=(op.seconds - best) / total,
    )
