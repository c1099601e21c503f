"""Finding the files of a checkpoint's folder."""

from __future__ import annotations

import json
from pathlib import Path

from fd_backends.errors import ModelError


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
