"""The files in reports/speed/ that the benchmarks write, and `benchmarks.chart` reads."""

from __future__ import annotations

import platform
import re
import statistics
from pathlib import Path

import msgspec
from typing_extensions import Self


def processor_name() -> str:
    """Return what this machine's processor calls itself, with its family and model numbers."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.+)", text, re.M))
    if len(fields) < 3:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


class _Saved(msgspec.Struct, kw_only=True):
    """A report on one model."""

    model: str

    @classmethod
    def read(cls, path: Path) -> Self:
        """Load it from a JSON file."""
        return msgspec.json.decode(path.read_bytes(), type=cls)

    def write(self, path: Path) -> None:
        """Save it as indented JSON, replacing the file."""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


class Figures(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What was measured of one engine with one type of weights."""

    rivals: list[str] = []
    """For one of ours, the peers that it is compared with."""
    rates: dict[str, list[float]] = {}
    """Each round's tokens per second, by workload."""
    settings: dict[str, str] = {}
    """By workload."""
    weight_bytes: int | None = None
    load_seconds: list[float] = []
    peak_megabytes: int | None = None
    """After the long prompts."""

    def rate(self, workload: str) -> float:
        """Return the median rate."""
        return statistics.median(self.rates[workload])


class SpeedResults(_Saved, kw_only=True):
    """One run of `benchmarks.peers`."""

    processor: str
    threads: int
    versions: dict[str, str]
    method: str
    contenders: dict[str, Figures]

    def workloads(self) -> list[str]:
        """Return the workloads' names, in the order in which they ran."""
        return [*{work: None for one in self.contenders.values() for work in one.rates}]

    def fastest(self, names: list[str], workload: str) -> str | None:
        """Return the fastest of some contenders, or None if none of them ran the workload."""
        ran = [name for name in names if workload in self.contenders[name].rates]
        return max(ran, key=lambda name: self.contenders[name].rate(workload), default=None)

    def ratio(self, name: str, rivals: list[str], workload: str) -> float | None:
        """Divide a contender's rate by that of the fastest of these rivals, if both are known."""
        own, rival = self.contenders[name], self.fastest(rivals, workload)
        if not rival or workload not in own.rates:
            return None
        return own.rate(workload) / self.contenders[rival].rate(workload)


class AccuracyResults(_Saved, kw_only=True):
    """The results of `benchmarks.accuracy`, which hardly differ between runs."""

    texts_digest: str
    divergences: dict[str, float]
    """Each contender's mean KL divergence from the 16-bit model, in nats."""
