"""Who is compared with whom: an engine, a type of weights, and the settings worth trying."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Final

from benchmarks.peers.engines.base import Engine
from benchmarks.peers.engines.llama_cpp import LlamaCpp
from benchmarks.peers.engines.openvino import OpenVino
from benchmarks.peers.engines.ours import Ours
from benchmarks.peers.engines.transformers import Transformers
from benchmarks.peers.models import Model
from benchmarks.peers.process import EngineProcess
from benchmarks.peers.workloads import Pass

OURS: Final = "fd-backends"
_Settings = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True, eq=False)
class Contender:
    """One engine with one type of weights."""

    name: str
    bits: int
    """Contenders whose weights are about as wide take turns with each other."""
    package: str
    engine: type[Engine]
    files: Callable[[Model], Path]
    settings: _Settings
    """The engine's options, under a name for each choice. Accuracy is that of the first."""
    rivals: tuple[str, ...] = ()
    """For one of ours, the names of the peers that it is compared with."""

    def runs(self, pass_: Pass) -> bool:
        """Whether it takes part in a pass. Only some engines give prompt logprobs."""
        return bool(pass_.steps) or self.engine.score is not Engine.score

    def start(self, model: Model, setting: str, threads: int, **options: Any) -> EngineProcess:
        """Start it in a new process, with its files in the page cache."""
        options = {**self.settings[setting], **options}
        if model.is_random and self.engine is Ours:
            options["load_format"] = "dummy"
        path = self.files(model)
        for file in path.iterdir() if path.is_dir() else [path]:
            _read_through(file)
        make: Callable[..., Engine] = self.engine
        return EngineProcess(partial(make, path, threads, **options), model.sample_prompt())


def _read_through(file: Path) -> None:
    if file.is_file():
        with file.open("rb", buffering=0) as stream:
            buffer = bytearray(1 << 20)
            while stream.readinto(buffer):
                pass


def _ours(mode: str, bits: int, *rivals: str) -> Contender:
    settings = {"default": {"quantization": None if bits == 16 else mode}}
    return Contender(f"{OURS} {mode}", bits, OURS, Ours, Model.checkpoint, settings, rivals)


def _ours_on_gguf(kind: str, bits: int) -> Contender:
    files, rivals = partial(Model.gguf, kind=kind), (f"llama.cpp {kind}",)
    return Contender(f"{OURS} {kind}", bits, OURS, Ours, files, {"default": {}}, rivals)


def _llama_cpp(kind: str, bits: int) -> Contender:
    settings: _Settings = {  # A cache in Q8_0 is slower than the better of these.
        "flash attention": {"flash_attention": True},
        "no flash attention": {},
    }
    files = partial(Model.gguf, kind=kind)
    return Contender(f"llama.cpp {kind}", bits, "llama-cpp-python", LlamaCpp, files, settings)


def _openvino(kind: str, bits: int) -> Contender:
    # By default it computes in bfloat16 where it can, and has an 8-bit cache. Its default groups
    # of 32 activations are slower on every workload.
    wide = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "128", "batched_tokens": 512}
    float32, cache = {"INFERENCE_PRECISION_HINT": "f32"}, {"KV_CACHE_PRECISION": "f16"}
    settings: _Settings = {
        "groups of 128": wide,
        "groups of 128, 16-bit cache": wide | cache,
        "groups of 128, float32": wide | float32,
        "groups of 128, float32, 16-bit cache": wide | float32 | cache,
    }
    files = partial(Model.openvino, kind=kind)
    return Contender(f"OpenVINO {kind}", bits, "openvino-genai", OpenVino, files, settings)


def _transformers() -> Contender:
    settings = {dtype: {"dtype": dtype} for dtype in ("bfloat16", "float32")}
    return Contender("transformers", 16, "transformers", Transformers, Model.checkpoint, settings)


_PEERS_OF_4_BITS: Final = ("OpenVINO int4", "llama.cpp Q4_K_M", "llama.cpp Q4_0")
_PEERS_OF_8_BITS: Final = ("OpenVINO int8", "llama.cpp Q8_0")
CONTENDERS: Final = {
    "w4a8": _ours("w4a8", 4, *_PEERS_OF_4_BITS),
    "wint4": _ours("wint4", 4, *_PEERS_OF_4_BITS),
    "openvino-int4": _openvino("int4", 4),
    "llama-Q4_0": _llama_cpp("Q4_0", 4),
    "Q4_K_M": _ours_on_gguf("Q4_K_M", 4),
    "llama-Q4_K_M": _llama_cpp("Q4_K_M", 4),
    "w8a8": _ours("w8a8", 8, *_PEERS_OF_8_BITS),
    "wint8": _ours("wint8", 8, *_PEERS_OF_8_BITS),
    "openvino-int8": _openvino("int8", 8),
    "llama-Q8_0": _llama_cpp("Q8_0", 8),
    "16-bit": _ours("16-bit", 16, "llama.cpp F16", "llama.cpp BF16", "transformers"),
    "llama-F16": _llama_cpp("F16", 16),
    "llama-BF16": _llama_cpp("BF16", 16),
    "transformers": _transformers(),
}
"""By their names on the command line."""
