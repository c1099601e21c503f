"""What a trainer hands over, as a `WeightUpdate`."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import save_file

from fd_backends.contract import ModelError, WeightUpdate
from fd_backends.engine.lifecycle.finite_weights import require_finite
from fd_backends.engine.lifecycle.model_files import ModelFiles
from fd_backends.engine.options import EngineOptions
from fd_backends.support.checkpoint_files import is_leftover

Weights: TypeAlias = str | Path | Mapping[str, Any] | Iterable[tuple[str, Any]]
"""A checkpoint's folder, or torch, Paddle or NumPy tensors under a checkpoint's names."""


def on_the_host(weights: Weights) -> Weights:
    """A folder as it is, or a trainer's tensors as NumPy arrays."""
    return weights if isinstance(weights, str | Path) else _arrays(weights)


@contextlib.contextmanager
def open_update(weights: Weights, options: EngineOptions) -> Iterator[WeightUpdate]:
    """The update that a runner gets, with finite values. It is valid only inside the block."""
    if isinstance(weights, str | Path):
        files = ModelFiles(Path(weights), None)
        has_config = files.read("config.json") is not None
        config = files.config(options.hf_overrides) if has_config else None
        require_finite(files.folder, options.dtype)
        yield WeightUpdate(weights=files.folder, config=config)
        return
    require_finite(arrays := _arrays(weights), options.dtype)
    if options.tensor_parallel_size == 1:
        yield WeightUpdate(weights=arrays)
    else:  # From a file, each rank reads only its shard.
        with tempfile.TemporaryDirectory(prefix="fd-backends-update-") as folder:
            _save(arrays, Path(folder, "model.safetensors"))
            del arrays  # They may be copies, which the ranks' loading should not sit beside.
            yield WeightUpdate(weights=Path(folder))


def _save(arrays: Mapping[str, NDArray[Any]], path: Path) -> None:
    try:
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, path)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot write {path} for the ranks: {error}; set TMPDIR") from error


def _arrays(weights: Any) -> dict[str, NDArray[Any]]:
    arrays: dict[str, NDArray[Any]] = {}
    try:
        pairs = iter(weights.items() if isinstance(weights, Mapping) else weights)
    except TypeError:
        raise ModelError(
            f"weights must be a folder or named tensors, not {weights!r:.60}"
        ) from None
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ModelError(f"weights must be pairs of a name and a tensor, not {pair!r:.60}")
        if is_leftover(pair[0]):
            continue
        if pair[0] in arrays:
            raise ModelError(f"the weight {pair[0]} is given twice")
        # A generator may fill one buffer again for each tensor.
        arrays[pair[0]] = _on_host(*pair, copy=not isinstance(weights, Mapping))
    return arrays


def _on_host(name: str, tensor: Any, *, copy: bool) -> NDArray[Any]:
    kind = str(getattr(tensor, "dtype", None))
    if not (isinstance(tensor, np.ndarray) or kind.startswith(("torch.", "paddle."))):
        raise ModelError(f"the weight {name} is a {type(tensor).__name__}, and no tensor")
    if kind.rpartition(".")[2] not in ("float32", "float16", "bfloat16"):
        raise ModelError(f"the weight {name} is {kind}; use bfloat16, float16 or float32")
    if kind == "torch.bfloat16":  # It has no NumPy form; Paddle's is uint16.
        import torch

        tensor = tensor.detach().view(torch.uint16)
    try:
        array = tensor if isinstance(tensor, np.ndarray) else tensor.detach().cpu().numpy()
    except (RuntimeError, TypeError) as error:  # A meta, sparse or sharded tensor.
        raise ModelError(f"the weight {name} cannot be read: {error}") from error
    array = array.view(ml_dtypes.bfloat16) if "bfloat16" in kind else array
    return np.array(array) if copy else np.asarray(array)
