"""`MergedModel`: a base model's tensors and config, with an adapter applied."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import ModelError
from fd_backends.engine.lifecycle.config_overrides import with_overrides
from fd_backends.engine.lora.adapter import LoraAdapter
from fd_backends.engine.lora.base import BaseCheckpoint, float_tensors
from fd_backends.engine.lora.changes import find_changes
from fd_backends.engine.lora.merged_already import holds_changes, sample_of
from fd_backends.engine.lora.names import (
    EMBEDDING,
    HEAD,
    common_name,
    is_in_model,
    layer_of,
    place_of,
)
from fd_backends.support.checkpoint_files import some_names
from fd_backends.support.host_tensors import Arrays
from fd_backends.support.multimodal import text_options
from fd_backends.support.tensor_files import TensorFiles

_ENDS: Final[tuple[str, ...]] = (EMBEDDING, HEAD)
"""The tables at the model's two ends. A tied model stores only one of them."""


class MergedModel:
    """The model that PEFT runs for an adapter on a base. Raises `ModelError` if they do not fit.

    A sum is taken in float32, and rounded once to `dtype`, the type that the engine computes in.
    """

    def __init__(self, adapter: LoraAdapter, base: BaseCheckpoint, dtype: str) -> None:
        self._adapter, self._settings, self._dtype = adapter, adapter._settings, dtype
        self.config = dict(base.config)
        """The base's `config.json`, untied or with another vocabulary if the adapter needs that."""
        self._options = text_options(base.config)
        self.brings_its_base = _brings_its_base(adapter)
        """Whether the adapter holds the frozen weights too, as a whole `state_dict` does."""
        if not (self.brings_its_base or base.is_current):
            raise ModelError(
                "an adapter is merged into a base, and these weights came from no folder and were "
                "not kept, as only the first of consecutive updates from tensors is; update the "
                "base from a folder, or send the PEFT model's whole state_dict"
            )
        self._files = None if self.brings_its_base else base.tensors()
        stored = self._files.stored if self._files else {}
        spellings = {common_name(name): name for name in stored}
        self._whole = {spellings.get(common_name(n), n): one for n, one in adapter._whole.items()}
        brought_parameters = {*map(common_name, self._whole)}
        self._shapes = {
            name: tensor.shape
            for name, tensor in stored.items()
            if place_of(name).parameter not in brought_parameters
        }
        self._shapes |= {name: array.shape for name, array in self._whole.items()}
        held = [end for end in _ENDS if end in (stored or self._whole)]
        self._is_tied = bool(self._options.get("tie_word_embeddings", len(held) == 1))
        self._stored_end = held[0] if held else EMBEDDING
        if self._is_tied and held:
            for end in _ENDS:
                brought = self._brought_name(end)
                self._shapes[end] = (self._whole[brought] if brought else stored[held[0]]).shape
        self._changes = find_changes(adapter._modules, self._settings, self._shapes)
        self._check_complete()
        if self._is_merged_already(base):
            if self._is_tied and self._changes.keys() & _ENDS:
                raise ModelError(
                    "merge_adapter() has added the adapter to the one tensor that is both this "
                    "model's head and its embedding; call unmerge_adapter() first"
                )
            self._changes = {}
        self._ends = self._merge_ends()

    @property
    def num_tensors(self) -> int:
        """How many `tensors` yields."""
        return len(self._ends) + len(self._shapes.keys() - _ENDS)

    def tensors(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """Yield every tensor, one at a time."""
        yield from self._ends.items()
        for name in self._shapes:
            if name not in _ENDS:
                yield name, self._merged(name)

    def _brought_name(self, name: str) -> str | None:
        """Under which name the adapter brings a tensor whole, if it does.

        A tied end is also brought as the other end, unless that was trained apart.
        """
        if name in self._whole:
            return name
        other = HEAD if name == EMBEDDING else EMBEDDING
        if not (self._is_tied and name in _ENDS and other in self._whole):
            return None
        is_apart = self._settings.trains_whole(other.removesuffix(".weight"))
        return None if is_apart and self._files and not self._settings.keeps_tie else other

    def _read(self, name: str) -> NDArray[Any]:
        """A tensor before any low-rank change."""
        if brought := self._brought_name(name):
            return self._whole[brought]
        assert self._files
        return self._files[name if name in self._files else self._stored_end]

    def _merged(self, name: str) -> NDArray[Any]:
        tensor, (module, _, kind) = self._read(name), name.rpartition(".")
        owner = self._changes.get(f"{module}.weight") if kind == "bias" else None
        if change := self._changes.get(name):
            tensor = change.applied_to(tensor).astype(self._dtype, copy=False)
        elif owner and owner.bias is not None:
            added = owner.scale * owner.bias.astype(np.float32)
            tensor = (tensor.astype(np.float32) + added).astype(self._dtype, copy=False)
        return self._with_trained_tokens(name, tensor) if name in _ENDS else tensor

    def _with_trained_tokens(self, name: str, table: NDArray[Any]) -> NDArray[Any]:
        """Replace the rows of `trainable_token_indices`. A tied head follows its embedding."""
        module = name.removesuffix(".weight")
        rows, ids = self._adapter._token_rows.get(module), self._settings.trained_tokens(module)
        if self._is_tied and name == HEAD and not ids and not self._settings.trains_whole(module):
            module = EMBEDDING.removesuffix(".weight")
            rows, ids = self._adapter._token_rows.get(module), self._settings.trained_tokens(module)
        if rows is None and not ids:
            return table
        if rows is None:
            raise ModelError(f"the adapter's config trains tokens of {module}, whose rows it lacks")
        if rows.shape != (len(ids), *table.shape[1:]) or max(ids, default=0) >= len(table):
            raise ModelError(
                f"the adapter's trained rows of {module} have the shape {list(rows.shape)}, which "
                f"does not fit its trainable_token_indices and a table of {list(table.shape)}"
            )
        table = table.astype(self._dtype)
        table[list(ids)] = rows
        return table

    def _merge_ends(self) -> Arrays:
        """The embedding and the head, which decide the vocabulary's size and the tie."""
        ends = {end: self._merged(end) for end in _ENDS if end in self._shapes}
        if len(ends) < 2:
            return ends
        embedding, head = ends.values()
        if embedding.shape != head.shape or embedding.ndim != 2:
            raise ModelError(
                f"with the adapter, the embedding has the shape {list(embedding.shape)} and the "
                f"head {list(head.shape)}; save both, with modules_to_save"
            )
        if self._whole.keys() & _ENDS:
            self.config = with_overrides(self.config, {"vocab_size": len(embedding)})
        if self._is_tied and (embedding is head or np.array_equal(embedding, head)):
            return {EMBEDDING: embedding}
        if self._is_tied or "tie_word_embeddings" not in self._options:
            self.config = with_overrides(self.config, {"tie_word_embeddings": False})
        return ends

    def _is_merged_already(self, base: BaseCheckpoint) -> bool:
        if self._adapter._is_merged is not None:
            return self._adapter._is_merged
        if not (sample := sample_of(self._changes)):
            return False
        against_base = None
        if self.brings_its_base:
            with contextlib.suppress(ModelError):  # The files are gone, or are quantized.
                against_base = self._differs_by_changes(base.tensors())
        if against_base:
            return True
        alone = holds_changes(sample, self._read)
        if alone or self._came_with_base(base):
            raise ModelError(
                "the base weights seem to hold this adapter already, and it would count twice. "
                "Use the model that it was trained on, or say which it is with "
                "LoraAdapter(..., merged=True) or merged=False"
            )
        if self.brings_its_base and against_base is None and alone is None:
            raise ModelError(
                "cannot tell whether merge_adapter() has added the adapter to these weights "
                "already; say so with LoraAdapter(..., merged=True) or merged=False"
            )
        return False

    def _came_with_base(self, base: BaseCheckpoint) -> bool:
        """Whether the base is the folder before it, plus the adapter. That shows small ones too."""
        if base.previous and not self.brings_its_base:
            with contextlib.suppress(ModelError):  # The files are gone, or are quantized.
                return bool(self._differs_by_changes(float_tensors(base.previous)))
        return False

    def _differs_by_changes(self, files: TensorFiles) -> bool | None:
        """Whether the weights to be merged into are these files' plus the adapter's changes."""
        names = {common_name(name): name for name in self._changes}
        if self._is_tied and (end := next((one for one in _ENDS if one in names), None)):
            names = dict.fromkeys(_ENDS, end) | names  # The files may hold only the other end.
        changes, parts = {}, {}
        for stored, tensor in files.stored.items():
            place = place_of(stored)
            if name := names.get(place.parameter):
                whole = self._read(name)
                if place.expert is not None and place.expert >= len(whole):
                    return None
                if (part := place.within(whole)).shape == tensor.shape:
                    changes[stored], parts[stored] = self._changes[name].part(place), part
        sample = sample_of(changes)
        return holds_changes(sample, parts.__getitem__, files.read) if sample else None

    def _check_complete(self) -> None:
        """A piece that was lost on its way must not pass for a module that was never adapted."""
        settings, missing = self._settings, []
        adapts_experts = any(
            place_of(f"{one}.weight").expert == 0 for one in self._adapter._modules
        )
        for name in self._shapes:
            (module, _, kind), layer, place = name.rpartition("."), layer_of(name), place_of(name)
            if not is_in_model(name, self._options) or name in self._changes:
                continue
            if settings.adapts_parameter(place.parameter, layer):
                missing.append(place.parameter)
            elif kind != "weight" or (place.expert is not None and not adapts_experts):
                continue
            elif settings.adapts(module, layer):
                missing.append(module)
            elif settings.trains_whole(module) and name not in self._whole:
                missing += [] if name == HEAD and settings.keeps_tie else [module]
        if missing:
            raise ModelError(
                f"the adapter's config names {some_names(missing)}, whose tensors it lacks"
            )


def _brings_its_base(adapter: LoraAdapter) -> bool:
    """A saved adapter holds no frozen weight of the layers."""
    modules = (name.rpartition(".")[0] for name in adapter._whole if not name.endswith(".bias"))
    frozen = (module for module in modules if not adapter._settings.trains_whole(module))
    return any(layer_of(module) is not None and "norm" not in module for module in frozen)
