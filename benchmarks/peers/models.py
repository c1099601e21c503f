"""The models that are measured, and their files in each engine's format.

A file is converted at its first use, and kept in `~/.cache/fd-backends-bench`.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Final

from huggingface_hub import snapshot_download

from benchmarks.peers.shapes import SHAPES

_SAMPLE: Final = "The capital of France is Paris. The capital of Germany is"
_OPENVINO_OPTIONS: Final = {"int4": ("--sym", "--group-size=128", "--ratio=1.0"), "int8": ()}
_EXPORTER_VARIABLE: Final = "OPTIMUM_CLI"


def _cached(path: Path, write: Callable[[Path], object]) -> Path:
    """Write a file or a folder unless it is there. An interrupted write leaves none."""
    if not path.exists():
        print(f"Writing {path}", flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            write(unfinished := Path(scratch, path.name))
            unfinished.rename(path)
    return path


@dataclass(frozen=True)
class Model:
    """A 16-bit Llama or GraniteMoE with a tied head, or one of `SHAPES` with random weights."""

    name: str
    """Its name on the hub, or in `SHAPES`."""
    layers: int | None = None
    """Only so many are kept."""

    @property
    def is_random(self) -> bool:
        """Whether each engine makes up its own weights."""
        return self.name in SHAPES

    @property
    def title(self) -> str:
        """What the manual calls it."""
        notes = ", random" * self.is_random + f", {self.layers} layers" * bool(self.layers)
        return self.name.rpartition("/")[2] + notes

    @property
    def cache(self) -> Path:
        """The folder of its converted files."""
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        suffix = f"-{self.layers}-layers" if self.layers else ""
        return root / "fd-backends-bench" / (self.name.rpartition("/")[2] + suffix)

    def config(self) -> dict[str, Any]:
        """Return the content of its `config.json`."""
        whole = SHAPES.get(self.name) or json.loads((self._download() / "config.json").read_bytes())
        return whole | ({"num_hidden_layers": self.layers} if self.layers else {})

    def for_trials(self) -> Model:
        """Return its first layers, with one of each kind, on which settings are quick to try."""
        return Model(self.name, self.config().get("full_attention_interval", 2))

    def sample_prompt(self) -> list[int]:
        """Return a prompt that has an obvious next token, if the weights are real and whole."""
        from tokenizers import Tokenizer

        if self.is_random:
            return [*range(12)]
        return [*Tokenizer.from_file(str(self.checkpoint() / "tokenizer.json")).encode(_SAMPLE).ids]

    def _download(self) -> Path:
        return Path(snapshot_download(self.name, allow_patterns=["*.json", "model.safetensors"]))

    def checkpoint(self) -> Path:
        """Return its folder in transformers' format. With random weights, that is just a config."""
        if self.is_random or self.layers:
            return _cached(self.cache / "checkpoint", self._write_checkpoint)
        return self._download()

    def _write_checkpoint(self, folder: Path) -> None:
        import ml_dtypes  # noqa: F401  # NumPy learns bfloat16 from it.
        from safetensors.numpy import load_file, save_file

        folder.mkdir()
        if not self.is_random:
            for file in (whole := self._download()).glob("*.json"):
                (folder / file.name).write_bytes(file.read_bytes())
            kept = {
                name: tensor
                for name, tensor in load_file(whole / "model.safetensors").items()
                if not (layer := re.search(r"\d+", name)) or int(layer[0]) < (self.layers or 0)
            }
            save_file(kept, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(self.config()))

    def gguf(self, kind: str) -> Path:
        """Return its GGUF file of a type such as F16 or Q4_K_M."""
        return _cached(self.cache / f"{kind}.gguf", partial(self._write_gguf, kind))

    def _write_gguf(self, kind: str, path: Path) -> None:
        from benchmarks.peers.gguf_file import quantize_gguf, write_gguf
        from benchmarks.peers.random_gguf import write_random_gguf

        if self.is_random:
            if kind != "Q4_0":
                raise SystemExit(f"{self.name} has random weights, in Q4_0 and not in {kind}")
            write_random_gguf(self.config(), path)
        elif kind in ("F16", "BF16"):
            write_gguf(self.checkpoint(), path, kind)
        else:
            quantize_gguf(self.gguf("F16"), path, kind)

    def openvino(self, kind: str) -> Path:
        """Return the folder of its export for OpenVINO, in int4 or int8."""
        return _cached(self.cache / f"openvino-{kind}", partial(self._export, kind))

    def _export(self, kind: str, folder: Path) -> None:
        if not (exporter := os.environ.get(_EXPORTER_VARIABLE)):
            raise SystemExit(
                f"OpenVINO needs an exported model: set {_EXPORTER_VARIABLE} to optimum-intel's "
                "optimum-cli, or run `make bench`, which installs it"
            )
        command = [exporter, "export", "openvino", f"--model={self.checkpoint()}"]
        command += ["--task=text-generation-with-past", f"--weight-format={kind}"]
        subprocess.run([*command, *_OPENVINO_OPTIONS[kind], folder], check=True)
