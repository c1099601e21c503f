"""Finding the files of a checkpoint's folder, and telling its weights from its leftovers."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Final

from fd_backends.errors import ModelError

_LEFTOVER: Final = re.compile(
    r"(^|\.)(rotary_(pos_)?emb\.(\w*inv_freq\w*|_?(cos|sin)_cached)"
    r"|position_ids|causal_mask|masked_bias|_extra_state)$"
)


def is_leftover(name: str) -> bool:
    """Whether a tensor is a buffer that older code saved, and that no model reads back.

    These are rotary tables, positions and masks, which follow from the config, and the training
    state of Transformer Engine's layers. transformers loads a checkpoint without them too.
    """
    return _LEFTOVER.search(name) is not None


def weight_files(folder: Path) -> list[Path]:
    """Return a checkpoint's safetensors file, or the shards that its index names."""
    if (single := folder / "model.safetensors").exists():
        return [single]
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        raise ModelError(
            f"{folder} has neither {single.name} nor {index.name}; "
            "weights are read from safetensors only"
        )
    try:
        return [
            folder / name
            for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{index} has no readable weight_map: {error!r}") from error
