"""What a trainer hands over, as a `WeightUpdate`."""

from __future__ import annotations

import contextlib
import numbers
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from fd_backends.contract import ModelError, WeightUpdate
from fd_backends.engine.lifecycle.finite_weights import require_finite
from fd_backends.engine.lifecycle.model_files import ModelFiles
from fd_backends.engine.lora.adapter import LoraAdapter, holds_adapter, warn_of_unused_adapter
from fd_backends.engine.lora.base import BaseCheckpoint
from fd_backends.engine.lora.merging import brings_its_base, merged_tensors
from fd_backends.engine.options import EngineOptions
from fd_backends.support import checks
from fd_backends.support.checkpoint_files import write_checkpoint
from fd_backends.support.host_tensors import Tensors, host_arrays

Weights: TypeAlias = str | Path | Tensors | LoraAdapter
"""A checkpoint's or an adapter's folder, tensors under a checkpoint's names, or a `LoraAdapter`."""


def checked_version(version: Any) -> str | None:
    """A version as text. It may be given as an integer, such as a trainer's step."""
    if isinstance(version, numbers.Integral):
        return str(checks.integer("version", version, -(2**63), 2**64))
    return None if version is None else checks.text("version", version)


def on_the_host(weights: Weights) -> Weights:
    """A folder or an adapter as it is, or a trainer's tensors as NumPy arrays."""
    return weights if isinstance(weights, str | Path | LoraAdapter) else host_arrays(weights)


@contextlib.contextmanager
def open_update(
    weights: Weights, options: EngineOptions, base: BaseCheckpoint | None
) -> Iterator[tuple[WeightUpdate, BaseCheckpoint | None]]:
    """The update that a runner gets, with finite values. It is valid only inside the block.

    An adapter is merged into `base`. The update comes with the base for the next adapter.
    """
    if isinstance(weights, str | Path) and holds_adapter(Path(weights).expanduser()):
        weights = LoraAdapter.from_folder(weights)
    if isinstance(weights, str | Path):
        files = ModelFiles(Path(weights), None)
        warn_of_unused_adapter(files.folder)
        has_config = files.read("config.json") is not None
        config = files.config(options.hf_overrides) if has_config else None
        base = BaseCheckpoint(files.folder)
        require_finite(files.folder, options.dtype)
        yield WeightUpdate(weights=files.folder, config=config), base
        return
    if isinstance(weights, LoraAdapter):
        arrays = dict(merged_tensors(weights, base, options.dtype))
        base = None if brings_its_base(weights) else base
    else:
        arrays, base = host_arrays(weights), None
        if any(".lora_A." in name for name in arrays):
            raise ModelError(
                "these tensors hold an adapter; give them as LoraAdapter(tensors, config)"
            )
    require_finite(arrays, options.dtype)
    if options.tensor_parallel_size == 1:
        yield WeightUpdate(weights=arrays), base
    else:  # From files, each rank reads only its shard.
        with tempfile.TemporaryDirectory(prefix="fd-backends-update-") as folder:
            write_checkpoint(arrays.items(), Path(folder))
            del arrays  # They may be copies, which the ranks' loading should not sit beside.
            yield WeightUpdate(weights=Path(folder)), base
