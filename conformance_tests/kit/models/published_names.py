"""The names under which checkpoints are published, for weights that transformers keeps fused."""

from __future__ import annotations

from typing import Final

Shapes = dict[str, tuple[int, ...]]

_GRANITE: Final = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}
_RENAMED: Final = {
    "ernie4_5_moe": {"gate.moe_statics": "moe_statics"},
    "granitemoe": _GRANITE,
    "granitemoehybrid": _GRANITE,
    "mixtral": {".mlp.": ".block_sparse_moe."},
}


def as_published(shapes: Shapes, model_type: str) -> Shapes:
    """Turn the names and shapes of a model's `state_dict()` into those of its checkpoint."""
    if model_type == "gpt_oss":
        return shapes
    is_mixtral, published = model_type == "mixtral", {}
    gate, up, down = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
    for name, shape in shapes.items():
        for old, new in _RENAMED.get(model_type, {}).items():
            name = name.replace(old, new)
        module, _, last = name.rpartition(".")
        if not module.endswith(".experts") or model_type == "gemma4_text":
            published[name] = shape
            continue
        (count, rows, columns), parts = shape, (gate, up) if last == "gate_up_proj" else (down,)
        for expert in range(count):
            for part in parts:
                published[f"{module}.{expert}.{part}.weight"] = rows // len(parts), columns
    return published
