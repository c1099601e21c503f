"""What an adapter adds to each weight: scale * B @ A, as PEFT defines it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import Floats, ModelError
from fd_backends.engine.lora.config import LoraSettings
from fd_backends.engine.lora.names import Place, common_name, place_of
from fd_backends.support.checkpoint_files import some_names
from fd_backends.support.host_tensors import Arrays

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class Change:
    """A low-rank change to a matrix [out, in], or to each of a stack of experts."""

    up: NDArray[Any]
    """[..., out, rank]"""
    down: NDArray[Any]
    """[..., rank, in]"""
    scale: float
    lengths: NDArray[Any] | None = None
    """With DoRA, each row keeps its direction and gets this length."""
    bias: NDArray[Any] | None = None
    scales_columns: bool = False
    """Whether `lengths` are those of the columns instead, as in an embedding."""

    def product(self) -> Floats:
        """What is added to the weight."""
        product: Floats = self.up.astype(np.float32) @ self.down.astype(np.float32)
        product *= self.scale
        return product

    def applied_to(self, weight: NDArray[Any]) -> Floats:
        """The merged weight, in float32."""
        merged = self.product()
        merged += weight.astype(np.float32, copy=False)
        if self.lengths is not None:
            rows = merged.T if self.scales_columns else merged
            rows *= (self.lengths.astype(np.float32) / np.linalg.norm(rows, axis=1))[:, None]
        return merged

    def part(self, place: Place) -> Change:
        """The share of a tensor that is stored by itself, in a change to all experts."""
        if place.expert is None:
            return self
        return dataclasses.replace(self, up=place.within(self.up), down=self.down[place.expert])


def find_changes(
    modules: Mapping[str, Arrays], settings: LoraSettings, shapes: Shapes
) -> dict[str, Change]:
    """Check an adapter's modules against a model, and return the changes by its tensors' names."""
    known = {common_name(name): shape for name, shape in shapes.items()}
    known |= _fused_shapes(shapes)
    found: dict[str, Change] = {}
    missing = []
    for module, parts in modules.items():
        owner = module.replace(".base_layer", "")  # PEFT wraps a module once for each parameter.
        parameter = "weight"
        if f"{owner}.down_proj_blocks" in known:
            raise ModelError(
                f"the adapter changes {owner}, which are stored in MXFP4; give it a base that was "
                "saved with float experts"
            )
        if owner.endswith(".experts"):
            parameter = _parameter_of_experts(owner, parts, known)
        if (name := common_name(f"{owner}.{parameter}")) not in known:
            missing.append(f"{owner}.{parameter}")
        elif "B.bias" in parts and common_name(f"{owner}.bias") not in known:
            missing.append(f"{owner}.bias")
        elif name in found:
            raise ModelError(f"the adapter changes {name} twice; give only one adapter")
        else:
            is_parameter = parameter != "weight" or settings.targets_parameter(f"{owner}.weight")
            key = f"{owner}.{parameter}" if is_parameter else owner
            own = settings
            if _are_stored_by_input(owner, known):  # PEFT never transposed such factors.
                own = dataclasses.replace(settings, transposes_experts=True)
            found[name] = _read_change(module, key, parts, own, known[name])
    if missing:
        raise ModelError(f"the adapter changes weights that the model lacks: {some_names(missing)}")
    changes = {}
    for name in shapes:
        if change := found.get(common_name(name)):
            changes[name] = change
        elif change := found.get((place := place_of(name)).parameter):
            changes[name] = change.part(place)
    return changes


def _fused_shapes(shapes: Shapes) -> Shapes:
    """The shapes that experts which are stored one by one have in memory."""
    fused: dict[str, tuple[int, ...]] = {}
    for name, shape in shapes.items():
        if (place := place_of(name)).expert is not None and len(shape) == 2:
            count = max(place.expert + 1, fused.get(place.parameter, (0,))[0])
            fused[place.parameter] = count, shape[0] * (1 if place.half is None else 2), shape[1]
    return fused


def _are_stored_by_input(module: str, shapes: Shapes) -> bool:
    """Whether a module holds experts as [E, in, out], as gpt-oss does."""
    gate_up, down = (shapes.get(f"{module}.{name}_proj", ()) for name in ("gate_up", "down"))
    return len(gate_up) == len(down) == 3 and gate_up[1:] == (down[2], 2 * down[1])


def _sides(parts: Arrays) -> list[int]:
    """The outputs and inputs that a module's factors are for."""
    return [*parts["B"].shape[:1], *parts["A"].shape[1:]] if parts.keys() >= {"A", "B"} else []


def _parameter_of_experts(module: str, parts: Arrays, shapes: Shapes) -> str:
    """A tensor's name does not say which parameter it is for, but the two differ in shape."""
    down = shapes.get(common_name(f"{module}.down_proj"), ())
    return "down_proj" if sorted(_sides(parts)) == sorted(down[1:]) else "gate_up_proj"


def _read_change(
    module: str, key: str, parts: Arrays, settings: LoraSettings, shape: tuple[int, ...]
) -> Change:
    """`key` is the name under which the config's patterns give its rank and alpha."""
    is_embedding = any(part.startswith("embedding_") for part in parts)
    is_matrix, has_bias = len(shape) == 2, "B.bias" in parts
    is_stack = len(shape) == 3 and not (settings.is_dora or has_bias)
    if not (is_matrix or is_stack) or (is_embedding and has_bias):
        raise ModelError(f"the adapter's tensors for {module} are of a kind that cannot be merged")
    count, (outputs, inputs) = shape[0] if len(shape) == 3 else 1, shape[-2:]
    is_transposed = is_embedding
    if len(shape) == 3:
        is_transposed = (
            settings.transposes_experts if outputs == inputs else _sides(parts) == [inputs, outputs]
        )
    if is_transposed:
        outputs, inputs = inputs, outputs
    rank, prefix = settings.rank_of(key), "embedding_" if is_embedding else ""
    needed = {f"{prefix}A": (count * rank, inputs), f"{prefix}B": (outputs, rank * count)}
    vectors = ["magnitude_vector"] * settings.is_dora + ["B.bias"] * has_bias
    _check_parts(module, parts, {**needed, **dict.fromkeys(vectors, (outputs,))})
    down, up = (parts[part] for part in needed)
    if len(shape) == 3:
        down = down.reshape(count, rank, inputs)
        up = up.reshape(outputs, rank, count).transpose(2, 0, 1)
    if is_transposed:
        up, down = down.swapaxes(-1, -2), up.swapaxes(-1, -2)
    scale, lengths = settings.scale_of(key), parts.get("magnitude_vector")
    scales_columns = is_embedding and settings.is_dora
    return Change(up, down, scale, lengths, parts.get("B.bias"), scales_columns)


def _check_parts(module: str, parts: Arrays, needed: Shapes) -> None:
    if wrong := parts.keys() ^ needed.keys():
        part = min(wrong)
        problem = "has no use for" if part in parts else "lacks"
        raise ModelError(f"the adapter {problem} the tensor {module}.lora_{part}")
    for part, shape in needed.items():
        if parts[part].shape != shape:
            raise ModelError(
                f"the adapter's tensor {module}.lora_{part} has the shape "
                f"{list(parts[part].shape)}, but the model and the adapter's config imply "
                f"{list(shape)}"
            )
