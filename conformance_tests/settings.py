"""The choices of one run, and the command lines that repeat them."""

from __future__ import annotations

import dataclasses
import re
import shlex
from dataclasses import dataclass
from typing import Final

DEFAULT_TIMEOUT: Final = 120.0


def selects(pattern: str, check: str) -> bool:
    """Whether `--check PATTERN` names the check, its tier, or all of its cases."""
    return check == pattern or check.startswith((f"{pattern}.", f"{pattern}["))


@dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    """The options of one conformance run."""

    dtypes: tuple[str, ...] = ()
    emulate: bool = False
    device: int = 0
    ranks: int = 1
    block_size: int | None = None
    model: str | None = None
    checks: tuple[str, ...] = ()
    quick: bool = False
    thorough: bool = False
    exitfirst: bool = False
    timeout: float = DEFAULT_TIMEOUT
    time_limit: float | None = None
    """The seconds after which the supervisor cuts the whole run short."""

    def flags(self, backend: str) -> list[str]:
        """The flags for these settings. `fd-backends conform` and the pytest plugin take them."""
        pairs: list[tuple[str, object]] = [
            ("backend", backend),
            *(("dtype", dtype) for dtype in self.dtypes),
            *(("check", check) for check in self.checks),
            ("device", self.device or None),
            ("model", self.model or None),
            ("tensor-parallel-size", self.ranks if self.ranks > 1 else None),
            ("block-size", self.block_size or None),
            ("check-timeout", None if self.timeout == DEFAULT_TIMEOUT else f"{self.timeout:g}"),
        ]
        flags = [f"--{name}={value}" for name, value in pairs if value is not None]
        switches = ("emulate", "quick", "thorough", "exitfirst")
        return flags + [f"--{name}" for name in switches if getattr(self, name)]

    def rerun(self, backend: str, dtype: str, check: str) -> str:
        """The command that runs one check again with these settings."""
        model = self.model if re.search(r"\.(real|given)_model", check) else None
        one = dataclasses.replace(
            self, dtypes=(dtype,), checks=(check,), model=model, quick=False, exitfirst=False
        )
        return shlex.join(["fd-backends", "conform", *one.flags(backend)])
