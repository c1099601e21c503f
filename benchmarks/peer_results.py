"""The files of results that `benchmarks.peers` and `.quantized` write, and `.chart` reads."""

from __future__ import annotations

from pathlib import Path
from typing import Final

import msgspec
from typing_extensions import Self

PEERS: Final = ("llama.cpp", "transformers")


class PeerRate(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A peer's result on one workload, in its fastest setting."""

    tokens_per_second: float
    ratio: float
    """Our rate divided by the peer's, before either was rounded."""
    setting: str = ""


class WorkResult(msgspec.Struct, frozen=True, kw_only=True):
    """The median rates on one workload."""

    name: str
    tokens_per_second: float
    peers: dict[str, PeerRate]
    """By name. A peer that does not run this workload is absent."""
    share_of_bandwidth: float
    share_of_flops: float


class _Saved(msgspec.Struct, frozen=True, kw_only=True):
    """One run of a benchmark, with the machine, model and versions that it used."""

    model: str
    processor: str
    threads: int
    versions: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Load the results from a JSON file."""
        return msgspec.json.decode(path.read_bytes(), type=cls)

    def write(self, path: Path) -> None:
        """Save the results as indented JSON, replacing the file."""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


class PeerResults(_Saved, frozen=True, kw_only=True):
    """One run of the benchmark of a 16-bit model beside all peers."""

    bytes_per_second: float
    """The best memory bandwidth that NumPy or torch reached in this run."""
    flops_per_second: float
    workloads: list[WorkResult]
    peak_megabytes: dict[str, tuple[int, int]]
    """For "ours" and each peer, the lowest and the highest peak memory among its settings."""


class Figures(msgspec.Struct, frozen=True, kw_only=True):
    """What was measured of one engine with one type of weights."""

    rival: str
    """For one of our modes, llama.cpp's type of the same width."""
    rates: dict[str, float]
    """The median tokens per second, by workload."""
    bytes_per_second: float
    """The best memory bandwidth that NumPy reached just before, over as many bytes."""
    weight_bytes: int
    load_seconds: float
    peak_megabytes: int
    """After loading and decoding one sequence."""
    divergence: float
    """The mean KL divergence from the 16-bit model, in nats."""


class WidthResults(_Saved, frozen=True, kw_only=True):
    """One run of the benchmark of quantized weights."""

    cache_bytes_per_token: int
    engines: dict[str, Figures]
    """By our mode, or by llama.cpp's type."""
