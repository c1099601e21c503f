"""A checkpoint's folder: finding its files, naming its weights, and writing one."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.errors import ModelError

SINGLE_FILE: Final = "model.safetensors"
INDEX_FILE: Final = "model.safetensors.index.json"
ADAPTER_CONFIG_FILE: Final = "adapter_config.json"
ADAPTER_FILES: Final = (ADAPTER_CONFIG_FILE, "adapter_model.safetensors")
DESCRIBING_FILES: Final = (
    "config.json", "quantize_config.json", SINGLE_FILE, INDEX_FILE, *ADAPTER_FILES,
)  # fmt: skip
"""The files that decide a folder's weights, beside the shards that the index names."""
GGUF_MAGIC: Final = b"GGUF"

_GGUF_PART: Final = re.compile(r"(.+)-\d{5}-of-(?!00000)(\d{5})\.gguf")
_SHARD_BYTES: Final = 256 << 20
_LEFTOVER: Final = re.compile(
    r"(^|\.)(rotary_(pos_)?emb\.(\w*inv_freq\w*|_?(cos|sin)_cached)"
    r"|position_ids|causal_mask|masked_bias|_extra_state)$"
)
_WRAPPERS: Final = re.compile(
    r"(?:^|(?<=\.))(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)


def is_leftover(name: str) -> bool:
    """Whether a tensor is a buffer that older code saved, and that no model reads back.

    These are rotary tables, positions and masks, which follow from the config, and the training
    state of Transformer Engine's layers. transformers loads a checkpoint without them too.
    """
    return _LEFTOVER.search(name) is not None


def unwrapped(name: str) -> str:
    """A tensor's name without what DDP, FSDP, `torch.compile` and checkpointing add to it."""
    return re.sub(r"^(?:module\.)+", "", _WRAPPERS.sub("", name))


def some_names(names: Iterable[str]) -> str:
    """The first few of some tensors' names, for a message."""
    names = [*dict.fromkeys(names)]
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def is_gguf(path: Path) -> bool:
    """Whether a path names a GGUF file. One stands in for a model's whole folder."""
    if path.suffix.lower() == ".gguf":
        return not path.is_dir()
    with contextlib.suppress(OSError):  # Ollama's files have no suffix.
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) == GGUF_MAGIC
    return False


def real_path(path: Path) -> Path:
    """Follow a model's links. The hub's cache links to nameless files, so a GGUF keeps its name."""
    real = path.resolve()
    keeps_name = is_gguf(path) and real.suffix.lower() != ".gguf"
    return path.parent.resolve() / path.name if keeps_name else real


def weight_files(folder: Path) -> list[Path]:
    """Return a checkpoint's safetensors file, the shards in its index, or a GGUF's parts."""
    if is_gguf(folder):
        if not (found := _GGUF_PART.fullmatch(folder.name)):
            return [folder]
        numbers = range(1, int(found[2]) + 1)
        return [folder.with_name(f"{found[1]}-{n:05}-of-{found[2]}.gguf") for n in numbers]
    if (single := folder / SINGLE_FILE).exists():
        return [single]
    index = folder / INDEX_FILE
    if not index.exists():
        raise ModelError(
            f"{folder} has neither {single.name} nor {index.name}; "
            "weights are read from safetensors, or from a GGUF file that is named by itself"
        )
    try:
        return [
            folder / name
            for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{index} has no readable weight_map: {error!r}") from error


def write_checkpoint(tensors: Iterable[tuple[str, NDArray[Any]]], folder: Path) -> None:
    """Write tensors into a temporary folder as they come, holding one shard of them at a time."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    def shards() -> Iterable[dict[str, NDArray[Any]]]:
        shard, size = {}, 0
        for name, array in tensors:
            shard[name], size = np.ascontiguousarray(array), size + array.nbytes
            if size >= _SHARD_BYTES:
                yield shard
                shard, size = {}, 0
        yield shard

    files: dict[str, str] = {}
    try:
        for number, shard in enumerate(shards()):
            save_file(shard, folder / (name := f"model-{number}.safetensors"))
            files |= dict.fromkeys(shard, name)
        (folder / INDEX_FILE).write_text(json.dumps({"weight_map": files}))
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot write the weights to {folder}: {error}; set TMPDIR") from error
