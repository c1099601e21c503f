"""The script's stages, in the order in which they run: what matters most comes first."""

from __future__ import annotations

import importlib.util
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from benchmarks.gpu import conformance
from benchmarks.gpu.processes import run_until
from benchmarks.gpu.results import Outcome, Results
from benchmarks.gpu.workloads import FULL, REHEARSAL
from conformance_tests.settings import Settings
from fd_backends.contract import ConfigError


@dataclass(frozen=True, slots=True)
class Stage:
    """One part of the run, which can be chosen by name and has a deadline of its own."""

    name: str
    seconds: int
    """Its deadline, counted from its own start."""
    about: str
    group: str | None = None
    """A second name, which chooses several stages."""


STAGES: Final = (
    Stage("ops", 210, "each op against its definition, in bfloat16 (float16 if emulated)"),
    Stage("ceilings", 45, "the chip's bandwidth and matmul rate"),
    Stage("plain", 180, "decode, prefill and a batch, with no feature"),
    Stage("suite-bfloat16", 420, "the conformance suite in bfloat16", "suite"),
    Stage("suite-float16", 420, "the conformance suite in float16", "suite"),
    Stage("suite-float32", 420, "the conformance suite in float32", "suite"),
    Stage("variants", 240, "the batch when guided, with logprobs, and deterministic"),
    Stage("experts", 300, "decode and prefill of a model with experts"),
    Stage("recurrent", 300, "decode and prefill of a model with gated delta nets"),
    Stage("quantized", 480, "decode of one sequence in 16, 8 and 4 bits"),
    Stage("tiles", 240, "attention with other tile sizes"),
    Stage("cpu", 180, "the cpu backend at 1 to 16 threads"),
    Stage("jax", 480, "the example backend with static shapes, if JAX has the GPU"),
    Stage("transformers", 400, "transformers on the same work", "peers"),
    Stage("vllm-small", 240, "vLLM on the batch, if it is installed", "peers"),
    Stage("vllm-large", 240, "vLLM on decode and prefill, if it is installed", "peers"),
)
_JAX_CHECKS: Final = ("runner.buckets[dense]", "runner.buckets[experts]", "engine.buckets")


def choose(names: Sequence[str]) -> list[Stage]:
    """Return the stages and groups with these names, in the usual order. No name chooses all."""
    known = dict.fromkeys(name for s in STAGES for name in (s.name, s.group) if name)
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(f"there is no stage named {unknown[0]!r}; there are: {', '.join(known)}")
    return [stage for stage in STAGES if not names or stage.name in names or stage.group in names]


@dataclass(frozen=True, kw_only=True, slots=True)
class StageRunner:
    """Runs each stage in processes of its own, so that a fault in one cannot reach the next."""

    results: Results
    emulate: bool
    dtypes: tuple[str, ...]
    """Those that the backend offers."""
    model: str | None

    def run(self, stage: Stage, deadline: float) -> tuple[Outcome, str]:
        """Run a stage until the deadline at most, and return its outcome with a note on why."""
        if stage.name == "ops":
            dtype = (REHEARSAL if self.emulate else FULL).dtype
            settings = Settings(dtypes=(dtype,), emulate=self.emulate)
            return conformance.check(self._report("ops"), settings, deadline, only_ops=True)
        if stage.group == "suite":
            return self._run_suite(stage.name.removeprefix("suite-"), deadline)
        if stage.name == "jax":
            return self._run_jax(stage, deadline)
        if stage.name.startswith("vllm"):
            if self.emulate:
                return "skipped", "vLLM cannot be emulated"
            if importlib.util.find_spec("vllm") is None:
                return "skipped", "vLLM is not installed"
        return self._measure(stage, deadline)

    def _report(self, name: str) -> Path:
        return self.results.folder / "conformance" / f"{name}.json"

    def _run_suite(self, dtype: str, deadline: float) -> tuple[Outcome, str]:
        if dtype not in self.dtypes:
            return "skipped", f"Triton's interpreter does not offer {dtype}"
        settings = Settings(dtypes=(dtype,), emulate=self.emulate, model=self.model)
        try:
            return conformance.check(self._report(dtype), settings, deadline, only_ops=False)
        finally:
            paths = [self._report(name) for name in self.dtypes]
            conformance.join_reports(paths, self.dtypes, self.results.folder / "gpu.json")

    def _run_jax(self, stage: Stage, deadline: float) -> tuple[Outcome, str]:
        if importlib.util.find_spec("jax") is None:
            return "skipped", "JAX is not installed"
        if importlib.util.find_spec("fd_backends_jax") is None:
            return "skipped", "it needs `pip install --no-deps examples/jax_backend`"
        # Left to itself, a JAX without its CUDA plugin would run on the CPU.
        os.environ["JAX_PLATFORMS"] = "cpu" if self.emulate else "cuda"
        checks = _JAX_CHECKS[:1] if self.emulate else _JAX_CHECKS
        settings = Settings(dtypes=("bfloat16",), checks=checks)
        outcome = conformance.run("jax", self._report("jax"), settings, deadline)
        return self._measure(stage, deadline) if outcome[0] == "passed" else outcome

    def _measure(self, stage: Stage, deadline: float) -> tuple[Outcome, str]:
        with tempfile.TemporaryDirectory() as scratch:  # Removed even if the stage is killed.
            arguments = stage.name, str(self.results.folder.resolve()), scratch
            command = [sys.executable, "-m", "benchmarks.gpu.measure", *arguments]
            [status] = run_until([command], deadline)
        if status is None:
            return "late", "the figures that it had are kept"
        if status == 0:
            return "passed", ""
        return "failed", self.results.outcome(stage.name)[1] or f"its exit status was {status}"
