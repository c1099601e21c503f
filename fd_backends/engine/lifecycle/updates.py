"""What a trainer hands over, as a `WeightUpdate`."""

from __future__ import annotations

import contextlib
import numbers
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from fd_backends.contract import ModelError, WeightUpdate
from fd_backends.engine.lifecycle.finite_weights import require_finite
from fd_backends.engine.lifecycle.model_files import ModelFiles
from fd_backends.engine.lora.adapter import LoraAdapter, holds_adapter, warn_of_unused_adapter
from fd_backends.engine.lora.base import BaseCheckpoint
from fd_backends.engine.lora.merging import MergedModel
from fd_backends.engine.options import EngineOptions
from fd_backends.support import checks
from fd_backends.support.checkpoint_files import is_gguf, write_checkpoint
from fd_backends.support.host_tensors import Arrays, Tensors, given_twice, host_arrays
from fd_backends.support.multimodal import text_options
from fd_backends.support.tensor_files import TensorFiles

Weights: TypeAlias = str | Path | Tensors | LoraAdapter
"""A checkpoint's or an adapter's path or hub name, named tensors, or a `LoraAdapter`."""


def checked_version(version: Any) -> str | None:
    """A version as text. It may be given as an integer, such as a trainer's step."""
    if isinstance(version, numbers.Integral):
        return str(checks.integer("version", version, -(2**63), 2**64))
    return None if version is None else checks.text("version", version)


def on_the_host(weights: Weights) -> Weights:
    """A folder or an adapter as it is, or a trainer's tensors as NumPy arrays."""
    return weights if isinstance(weights, str | Path | LoraAdapter) else host_arrays(weights)


def downloaded(weights: Weights, model: str | Path, revision: str | None) -> Weights:
    """The folder for a hub name, and anything else as it is. `revision` is that of `model`."""
    if not isinstance(weights, str) or Path(weights).expanduser().is_dir():
        return weights
    files = ModelFiles(weights, revision if weights == model else None)
    files.require_latest()
    if holds_adapter(files.folder) and files.read("config.json") is None:
        files.fetch_adapter()
    else:
        files.fetch_weights()
    return files.folder


@contextlib.contextmanager
def open_update(
    weights: Weights, options: EngineOptions, base: BaseCheckpoint, vocab_size: int
) -> Iterator[tuple[WeightUpdate, BaseCheckpoint]]:
    """The update that a runner gets, with finite values. It is valid only inside the block.

    An adapter is merged into `base`. The update comes with the base for the next adapter.
    """
    if isinstance(weights, str | Path) and holds_adapter(Path(weights).expanduser()):
        weights = LoraAdapter.from_folder(weights)
    if isinstance(weights, str | Path) and is_gguf(Path(weights).expanduser()):
        files = ModelFiles(weights, None)
        with _from_gguf(files, options) as update:
            yield update, base.followed_by(files.version, update.config)
        return
    arrays = None
    if isinstance(weights, str | Path):
        update, base = _from_folder(Path(weights), options, base)
    elif isinstance(weights, LoraAdapter):
        update, base = _from_adapter(weights, options, base, vocab_size)
    else:
        arrays = _without_base_layer(host_arrays(weights))
        update = WeightUpdate(weights=arrays)
    tensors, config = update.weights, update.config
    assert not isinstance(tensors, Path)
    if any(".lora_A." in name for name in tensors):
        raise ModelError("these tensors hold an adapter; give them as LoraAdapter(tensors, config)")
    require_finite(tensors, options.dtype)
    if arrays is not None:
        base = base.after_tensors(arrays)
    if options.tensor_parallel_size == 1:
        yield update, base
        return
    # Each rank reads its shard from files. These cannot change, so no rank can fail alone.
    with tempfile.TemporaryDirectory(prefix="fd-backends-update-") as folder:
        if isinstance(tensors, TensorFiles):
            tensors.copy_to(Path(folder))
        else:
            write_checkpoint(tensors.items(), Path(folder))
        del tensors, update, arrays  # They may be copies, so free them before the ranks load.
        yield WeightUpdate(weights=Path(folder), config=config), base


def _without_base_layer(tensors: Arrays) -> Arrays:
    """verl sends a base under the names that it has once PEFT has wrapped its layers."""
    renamed: Arrays = {}
    for given, tensor in tensors.items():
        if (name := given.replace(".base_layer.", ".")) in renamed:
            raise given_twice(name)
        renamed[name] = tensor
    return renamed


def _from_folder(
    folder: Path, options: EngineOptions, last: BaseCheckpoint
) -> tuple[WeightUpdate, BaseCheckpoint]:
    files = ModelFiles(folder, None)
    has_config = files.read("config.json") is not None
    config = files.config(options.hf_overrides) if has_config else None
    files.version.require_unchanged()
    base = last.followed_by(files.version, config)
    warn_of_unused_adapter(files.folder)
    return WeightUpdate(weights=TensorFiles(files.version), config=config), base


@contextlib.contextmanager
def _from_gguf(files: ModelFiles, options: EngineOptions) -> Iterator[WeightUpdate]:
    """A runner gets a copy, so that the weights which it reads are those that were checked."""
    config, file = files.config(options.hf_overrides), files.gguf
    files.version.require_unchanged()
    require_finite(file, options.dtype)
    with tempfile.TemporaryDirectory(prefix="fd-backends-update-") as folder:
        try:
            copies = [shutil.copyfile(path, Path(folder, path.name)) for path in file.paths]
        except OSError as error:
            raise ModelError(f"cannot copy the weights to {folder}: {error}; set TMPDIR") from error
        files.version.require_unchanged()
        yield WeightUpdate(weights=copies[0], config=config)


def _from_adapter(
    adapter: LoraAdapter, options: EngineOptions, base: BaseCheckpoint, vocab_size: int
) -> tuple[WeightUpdate, BaseCheckpoint]:
    merged = MergedModel(adapter, base, options.dtype)
    if (size := text_options(merged.config).get("vocab_size", vocab_size)) != vocab_size:
        raise ModelError(
            f"with this adapter the vocabulary has {size} tokens, and the engine's has "
            f"{vocab_size}; start a new engine with it as lora_adapter"
        )
    update = WeightUpdate(weights=dict(merged.tensors()), config=merged.config)
    return update, base.after_adapter(brings_its_base=merged.brings_its_base)
