"""`LoadedWeights`: one rank's weights on the device, and their way to the host and back."""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fd_backends.contract import Ops, QuantizedSource, Weight
from fd_backends.contract.ops import load_source
from fd_backends.models.checkpoints.sources import AnyWeightSource

_Move = Callable[..., Weight]


@dataclass(frozen=True, slots=True)
class LoadedWeights:
    """The handles of a model's weights, under names such as "layers.0.qkv"."""

    handles: Mapping[str, Weight] = dataclasses.field(default_factory=dict)
    movers: Mapping[str, _Move] = dataclasses.field(default_factory=dict)
    """For each handle, the op that knows its layout."""
    quantized: frozenset[str] = frozenset()
    """The names of those that are for the quantized ops."""
    rounded_bits: int | None = None
    """The least width of those whose activations are rounded to 8 bits, if there are any."""

    def moved(self, *, to_host: bool) -> LoadedWeights:
        """Move them to the host or back."""
        handles = {
            name: self.movers[name](handle, to_host=to_host)
            for name, handle in self.handles.items()
        }
        return dataclasses.replace(self, handles=handles)


def _load(ops: Ops, source: AnyWeightSource) -> tuple[Weight, _Move]:
    if source.role == "constant":  # No op gets it, so it stays on the host.
        return source.read().astype("float32"), lambda values, to_host: values
    movers: dict[str, _Move] = {
        "load_weight": ops.move_weight,
        "load_router": ops.move_expert_weight,
        "load_experts": ops.move_expert_weight,
        "load_parameter": ops.move_parameter,
        "load_quantized": ops.move_quantized_weight,
    }
    return load_source(ops, source), movers[source.loader]


def load_weights(
    ops: Ops,
    sources: Sequence[AnyWeightSource],
    on_progress: Callable[[int, int], None] | None = None,
) -> LoadedWeights:
    """Put each weight on the device."""
    handles: dict[str, Weight] = {}
    movers: dict[str, _Move] = {}
    try:
        for source in sources:
            handles[source.name], movers[source.name] = _load(ops, source)
            if on_progress:
                on_progress(len(handles), len(sources))
    except BaseException as error:
        handles.clear()  # The traceback would keep them on the device, in the cache's room.
        traceback.clear_frames(error.__traceback__)
        raise
    formats = {one.name: one.format for one in sources if isinstance(one, QuantizedSource)}
    bits = min((one.bits for one in formats.values() if one.int8_activations), default=None)
    return LoadedWeights(handles, movers, frozenset(formats), bits)
