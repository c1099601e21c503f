"""Checks the `gpu` backend in each dtype, measures it, and writes the reports into a folder."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.gpu.summary import to_markdown
from fd_backends.contract import FDBackendsError
from fd_backends.ops import usable_cpus
from fd_backends.plugins import discover
from fd_backends.plugins.selection import choose_backend

CONFORM = (sys.executable, "-m", "fd_backends", "conform", "--backend=gpu")
# Between them these checks launch nearly every variant of the kernels.
COMPILING_CHECKS = (
    ("ops.attention_heads",),
    ("ops.rope_attention", "ops.add_rms_norm", "ops.gated_silu", "ops.logprobs"),
    ("runner.family", "ops.deterministic_ops"),
    ("runner.batch_invariance", "runner.block_size", "runner.sampling_wide_vocabulary"),
)


def succeeds(command: list[str], deadline: float, *, quiet: bool = False) -> bool:
    try:
        ran = subprocess.run(command, capture_output=quiet, timeout=deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return False
    return ran.returncode == 0


def compile_kernels(dtypes: tuple[str, ...], deadline: float) -> None:
    """Fill Triton's cache on every core. The suite is one process, and would compile on one."""
    commands = [
        [*CONFORM, f"--dtype={dtype}", *(f"--check={check}" for check in checks)]
        for checks in COMPILING_CHECKS
        for dtype in dtypes
    ]
    with ThreadPoolExecutor(usable_cpus()) as pool:
        list(pool.map(lambda command: succeeds(command, deadline, quiet=True), commands))


class Figures(dict[str, Any]):
    """Saved after every change, so that a run which is cut short keeps what it had."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def add(self, figures: dict[str, Any]) -> None:
        self.update(figures)
        (self._folder / "gpu.json").write_text(json.dumps(self, indent=1) + "\n")
        (self._folder / "gpu.md").write_text(to_markdown(self))

    def add_failure(self, name: str) -> None:
        self.add({"failed": [*self.get("failed", ()), name]})


class Contender:
    """A process that reports figures. Its failure or lateness is recorded, and stops no other."""

    def __init__(self, figures: Figures, deadline: float, module: str, *arguments: str) -> None:
        self._figures, self._name = figures, arguments[0] if module == "peers" else module
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"benchmarks.gpu.{module}", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        late = threading.Timer(deadline - time.monotonic(), self._process.kill)
        late.daemon = True
        late.start()

    def next_figure(self) -> bool:
        for line in self._process.stdout or ():
            print(line, end="", flush=True)
            if line.startswith('{"'):
                self._figures.add(json.loads(line))
                return True
        return False

    def finish(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as go:
            go.write("\n")
        while self.next_figure():
            pass
        if self._process.wait():
            self._figures.add_failure(self._name)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("folder", type=Path, help="where the reports go")
    parser.add_argument("--model", help="a real checkpoint for the suite to check as well")
    parser.add_argument("--seconds", type=float, default=470, help="when to stop measuring")
    arguments, start = parser.parse_args(), time.monotonic()
    try:
        backend, found = choose_backend(discover(), "gpu")
    except FDBackendsError as error:
        parser.exit(1, f"{error}\n")
    figures, deadline = Figures(arguments.folder / "speed"), start + arguments.seconds
    versions = {name: metadata.version(name) for name in ("torch", "triton", "xgrammar")}
    figures.add({"device": found.devices[0], **versions})

    transformers = Contender(figures, deadline, "peers", "transformers")
    compile_kernels(backend.capabilities.dtypes, start + arguments.seconds / 3)
    print(f"The kernels are compiled after {time.monotonic() - start:.0f} s", flush=True)
    transformers.next_figure()  # It has compiled, and takes no more memory until it is told to go.
    model = [f"--model={arguments.model}"] if arguments.model else []
    if not succeeds([*CONFORM, f"--report={arguments.folder / 'gpu.json'}", *model], deadline):
        figures.add_failure("conformance")
    with tempfile.TemporaryDirectory() as models:
        Contender(figures, deadline, "ours", models).finish()
        transformers.finish()
        for size in ("small", "large") if importlib.util.find_spec("vllm") else ():
            Contender(figures, deadline, "peers", f"vllm-{size}", f"{models}/vllm-{size}").finish()

    figures.add({"seconds": round(time.monotonic() - start)})
    failed = figures.get("failed", ())
    print(to_markdown(figures), *(f"{name} failed or was late" for name in failed), sep="\n")
    return int("conformance" in failed or "ours" in failed or not figures.get("batch_invariant"))


if __name__ == "__main__":
    sys.exit(main())
