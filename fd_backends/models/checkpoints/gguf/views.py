"""Undoing what llama.cpp's converter does to a checkpoint: fusing, reordering and adding 1."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import ModelError
from fd_backends.models.checkpoints.gguf.names import GgufName, gguf_name
from fd_backends.support.gguf.file import GgufFile

Indices = NDArray[np.intp]
Rows = range | Indices

_PAIRED_ROPE: Final = ("llama", "granite", "granitemoe")
"""The architectures whose queries and keys are reordered, so that neighbours turn together."""
_NORMS_PLUS_ONE: Final = ("gemma3", "qwen3next", "qwen35", "qwen35moe")
_TILED_VALUE_HEADS: Final = ("qwen35", "qwen35moe")
"""These store the first value head of every key head, then the second of each, and so on."""
_SIDE_BY_SIDE: Final = {
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
"""The tensors in which some files fuse others, one after the other."""


@dataclass(frozen=True, slots=True)
class View:
    """A declared tensor as rows of stored ones. Each value of a vector counts as a row."""

    parts: tuple[tuple[str, Rows], ...]
    """The tensors, each with the rows that come from it."""
    columns: Indices | None = None
    """The stored column of each input, if they are reordered."""
    compute: Callable[..., NDArray[Any]] | None = None
    """If the values differ too: makes them from each part's, in float32."""


class Views:
    """Finds the declared tensors in one file. `shapes` has all of them, by transformers' names."""

    def __init__(self, file: GgufFile, shapes: dict[str, tuple[int, ...]]) -> None:
        self._file, self._architecture = file, file.metadata["general.architecture"]
        self._names = {name: gguf_name(name, self._architecture) for name in shapes}
        self._shapes = shapes
        self._heights = {str(self._names[name]): shape[0] for name, shape in shapes.items()}

    def of(self, declared: str) -> View:
        """Return where a tensor is. Raises `ModelError` if it is missing or misshapen."""
        name, shape = self._names[declared], self._shapes[declared]
        if str(name) not in self._file.tensors and (view := self._from_others(name, shape)):
            return view
        stored, rows = self._rows(name, shape)
        if (order := self._row_order(name, len(rows))) is not None:
            rows = np.asarray(rows)[order]
        columns = self._value_heads(shape[1]) if name.module == "ssm_out" else None
        return View(((stored, rows),), columns, self._computation(name))

    def _size(self, key: str) -> Any:
        return self._file.metadata.get(f"{self._architecture}.{key}")

    def _require(self, name: str, shape: tuple[int, ...]) -> None:
        if (tensor := self._file.tensors.get(name)) is None:
            raise ModelError(f"{self._file.name} lacks the tensor {name}")
        if [n for n in tensor.shape if n > 1] != [n for n in shape if n > 1]:
            raise ModelError(
                f"the tensor {name} has the shape {list(tensor.shape)}, but the metadata of "
                f"{self._file.name} implies {list(shape)}"
            )

    def _rows(self, name: GgufName, shape: tuple[int, ...]) -> tuple[str, Rows]:
        """The tensor that holds it, alone or fused with others, and its rows there."""
        stored, first, height = str(name), 0, shape[0]
        if stored not in self._file.tensors:
            if (grouped := name.beside("ssm_ba")) in self._file.tensors and "ssm_" in name.module:
                self._require(grouped, (2 * height, *shape[1:]))  # By key head: its b, then its a.
                rows = np.arange(2 * height).reshape(self._size("ssm.group_count"), 2, -1)
                return grouped, rows[:, int(name.module == "ssm_alpha")].ravel()
            for fused, modules in _SIDE_BY_SIDE.items():
                if name.module in modules and name.beside(fused) in self._file.tensors:
                    heights = [self._heights.get(name.beside(one), 0) for one in modules]
                    first, height = sum(heights[: modules.index(name.module)]), sum(heights)
                    stored = name.beside(fused)
        stack = () if name.expert is None else (self._size("expert_count"),)
        self._require(stored, (*stack, height, *shape[1:]))
        first += (name.expert or 0) * height
        return stored, range(first, first + shape[0])

    def _from_others(self, name: GgufName, shape: tuple[int, ...]) -> View | None:
        """For a tensor that the converter cuts in two, or names otherwise in a dense model."""
        if name.module == "attn_kv_b":
            return self._latent_matrices(name, shape)
        if name.module not in ("ffn_gate_up_shexp", "ffn_down_shexp"):
            return None
        ending = "_shexp" if self._size("expert_count") else ""
        parts = name.module.split("_")[1:-1]
        each = shape[0] // len(parts), shape[1]
        names = (name._replace(module=f"ffn_{part}{ending}") for part in parts)
        return View(tuple(self._rows(one, each) for one in names))

    def _latent_matrices(self, name: GgufName, shape: tuple[int, ...]) -> View:
        """DeepSeek's `kv_b_proj`, from each head's values and its transposed keys."""
        heads, rank = self._size("attention.head_count"), shape[1]
        value = self._size("attention.value_length_mla") or 0
        keys, values = name.beside("attn_k_b"), name.beside("attn_v_b")
        self._require(keys, (heads, rank, shape[0] // heads - value))
        self._require(values, (heads, value, rank))

        def join(k: NDArray[Any], v: NDArray[Any]) -> NDArray[Any]:
            k = k.reshape(heads, rank, -1).swapaxes(1, 2)
            return np.concatenate([k, v.reshape(heads, value, rank)], axis=1)

        return View(((keys, range(heads * rank)), (values, range(heads * value))), compute=join)

    def _row_order(self, name: GgufName, height: int) -> Indices | None:
        """The place in the file of each declared row, or None if they are in order."""
        if self._architecture in _PAIRED_ROPE and name.module in ("attn_q", "attn_k"):
            queries = self._heights[name.layer + "attn_q.weight"]
            head_dim = queries // np.max(self._size("attention.head_count"))
            return np.arange(height).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()
        if name.module in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_a", "ssm_dt"):
            return self._value_heads(height)
        if name.module in ("attn_qkv", "ssm_conv1d") and self._architecture in _TILED_VALUE_HEADS:
            first = height - self._size("ssm.inner_size")  # The values follow the queries and keys.
            values = self._value_heads(height - first)
            return None if values is None else np.concatenate([np.arange(first), first + values])
        return None

    def _value_heads(self, length: int) -> Indices | None:
        keys, values = self._size("ssm.group_count"), self._size("ssm.time_step_rank")
        if self._architecture not in _TILED_VALUE_HEADS or keys == values:
            return None
        return np.arange(length).reshape(values // keys, keys, -1).swapaxes(0, 1).ravel()

    def _computation(self, name: GgufName) -> Callable[..., NDArray[Any]] | None:
        if name.module == "ssm_a":  # The file has -exp(A_log).
            return lambda decay: np.log(np.maximum(-decay, np.finfo(np.float32).tiny))
        is_norm = name.module.endswith("norm") and name.module != "ssm_norm"
        if is_norm and self._architecture in _NORMS_PLUS_ONE:
            return lambda weight: weight - 1
        return None
