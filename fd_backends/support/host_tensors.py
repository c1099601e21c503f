"""A trainer's torch, Paddle or NumPy tensors, as NumPy arrays under a checkpoint's names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fd_backends.errors import ModelError
from fd_backends.support.checkpoint_files import is_leftover, unwrapped

Tensors: TypeAlias = Mapping[str, Any] | Iterable[tuple[str, Any]]
"""Tensors by name, as a dict or as pairs."""
Arrays: TypeAlias = dict[str, NDArray[Any]]


def host_arrays(tensors: Any, *, copy: bool = False) -> Arrays:
    """Bring named tensors to the host. Without `copy`, those of a dict may share their memory.

    Raises `ModelError` for anything but float tensors that each have a name of their own.
    """
    arrays: Arrays = {}
    is_dict = isinstance(tensors, Mapping)
    try:
        pairs = iter(tensors.items() if is_dict else tensors)
    except TypeError:
        raise ModelError(
            f"weights must be a folder or named tensors, not {tensors!r:.60}"
        ) from None
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ModelError(f"weights must be pairs of a name and a tensor, not {pair!r:.60}")
        if is_leftover(name := unwrapped(pair[0])):
            continue
        if name in arrays:
            raise given_twice(name)
        # A generator may fill one buffer again for each tensor.
        arrays[name] = _on_host(name, pair[1], copy=copy or not is_dict)
    return arrays


def given_twice(name: str) -> ModelError:
    """The error for an update that has two tensors of one name."""
    return ModelError(f"the weight {name} is given twice")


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
