"""`Rotary`: the frequencies of a rotary position embedding, under each scaling.

They come from transformers, because one unit in their last place is already 5e-4 radians at
position 8,000: only its own float32 rounding reproduces what the model was trained with.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final

from fd_backends.contract import ModelError

_ALWAYS_READ: Final = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "finetuned"}
_ORIGINAL: Final = "original_max_position_embeddings"
_FULL: Final = "full_attention"
_SLIDING: Final = "sliding_attention"
_READ_BY_TYPE: Final[dict[str, set[str]]] = {
    "default": set(),
    "linear": {"factor"},
    "dynamic": {"factor"},
    "proportional": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL},
    "yarn": {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim",
    "truncate", _ORIGINAL},
    "longrope": {"factor", "attention_factor", "short_factor", "long_factor", _ORIGINAL},
}  # fmt: skip


@dataclass(frozen=True, kw_only=True, slots=True)
class Rotary:
    """A rotary position embedding. With F frequencies, the first 2F values of each head turn."""

    frequencies: tuple[float, ...]
    scale: float
    """What multiplies the cosines and sines."""
    max_positions: int = dataclasses.field(compare=False)
    limit_reason: str = dataclasses.field(compare=False)
    """The config option that sets `max_positions`."""

    @classmethod
    def from_config(
        cls, config: Any, *, partial: bool = False, layer_type: str | None = None
    ) -> Rotary:
        """The rotation of a transformers config. `partial` honours `partial_rotary_factor`.

        `layer_type` chooses one, where `rope_parameters` has a rotation for each type of layer.
        """
        if layer_type is not None:
            config = _with_rope_of(config, layer_type)
        return _read_rotary(config, partial=partial)

    def switched_off(self) -> Rotary:
        """A rotation by no angle, for a layer that has no position embedding.

        It is exact, and lets such a layer use the same fused kernels as the others.
        """
        return dataclasses.replace(self, frequencies=(0.0,) * len(self.frequencies), scale=1.0)


def with_one_rope_format(raw: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a config, with transformers 4's RoPE keys laid over 5's `rope_parameters`.

    A user who adds `rope_scaling` to a newer file has both, and transformers would drop its theta.
    """
    config = dict(raw)
    if isinstance(newer := config.get("rope_parameters"), dict) and _FULL in newer:
        # transformers 4's keys are for the layers with full attention, apart from Gemma's one.
        full = with_one_rope_format(config | {"rope_parameters": newer[_FULL] or {}})
        config = full | {"rope_parameters": newer | {_FULL: full["rope_parameters"]}}
        if (theta := config.pop("rope_local_base_freq", None)) is not None:
            sliding = (newer.get(_SLIDING) or {}) | {"rope_theta": theta}
            config["rope_parameters"][_SLIDING] = sliding
    elif isinstance(newer, dict):
        if scaling := config.pop("rope_scaling", None):
            kept = {
                key: newer[key] for key in ("rope_theta", "partial_rotary_factor") if key in newer
            }
            if newer.get("rope_type", "default") != "default" and newer != kept | scaling:
                raise ModelError(
                    "rope_scaling and rope_parameters name different scalings; "
                    "remove one with hf_overrides"
                )
            newer = kept | scaling
        older = {
            key: config.pop(key)
            for key in ("rope_theta", "partial_rotary_factor")
            if config.get(key) is not None
        }
        config["rope_parameters"] = newer | older
    return config


def _with_rope_of(config: Any, layer_type: str) -> Any:
    """A copy of a config whose only rotation is that of one type of layer."""
    by_type = config.rope_parameters
    for key, value in by_type.items():
        if value is not None and not isinstance(value, dict):
            raise ModelError(
                f"rope_parameters sets {key}={value!r}, but this architecture has a rotation for "
                f"each type of layer; put the option under {_FULL} or {_SLIDING}"
            )
    config = copy.copy(config)
    config.rope_parameters = dict(by_type[layer_type])
    return config


def _read_rotary(config: Any, *, partial: bool) -> Rotary:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters
    kind = parameters.get("rope_type", "default")
    if kind not in _READ_BY_TYPE:
        raise ModelError(
            f"rope_type {kind!r} is not supported; these are: {', '.join(_READ_BY_TYPE)}"
        )
    for key, value in parameters.items():
        if key not in _ALWAYS_READ | _READ_BY_TYPE[kind] and value is not None:
            raise ModelError(
                f"the RoPE option {key}={value!r} would be ignored by rope_type {kind!r}; "
                "if it does not matter, set it to null in the rope_parameters of hf_overrides"
            )
    # A proportional rotation spans the whole head, and gives the rest of its pairs no frequency.
    partial = partial or kind == "proportional"
    if not partial and (fraction := parameters.get("partial_rotary_factor")) not in (None, 1):
        raise ModelError(f"partial_rotary_factor={fraction} would be ignored by this architecture")

    if not parameters["rope_theta"] > 0:
        raise ModelError(f"rope_theta={parameters['rope_theta']} must be positive")

    if kind == "default":  # transformers keeps this case in each model's own code.
        config = copy.copy(config)
        config.rope_parameters = {**parameters, "rope_type": "linear", "factor": 1.0}
    with torch.device("cpu"):  # A trainer in this process may have set another default device.
        frequencies, scale = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config)

    # Past these limits `dynamic` and `longrope` change their frequencies with a sequence's length,
    # so a cached key would depend on tokens that come after it.
    limit, reason = config.max_position_embeddings, "max_position_embeddings"
    if kind == "longrope":
        limit, reason = parameters[_ORIGINAL], f"longrope's {_ORIGINAL}"
    elif (
        kind == "yarn"
        and (stretched := int(parameters[_ORIGINAL] * (parameters["factor"] or 1))) > limit
    ):
        limit, reason = stretched, f"yarn's factor x {_ORIGINAL}"
    return Rotary(
        frequencies=tuple(frequencies.tolist()),
        scale=float(scale),
        max_positions=limit,
        limit_reason=reason,
    )
