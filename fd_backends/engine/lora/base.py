"""`BaseCheckpoint`: the files that adapters are merged into."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from fd_backends.contract import ModelError, weight_files
from fd_backends.support.checkpoint_files import is_leftover, unwrapped


class BaseCheckpoint:
    """The folder that the engine's weights came from, as it was at that time.

    Each adapter is merged into these files' tensors, so nothing of an earlier adapter remains.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._signature = self._present_signature()

    def _present_signature(self) -> list[tuple[Path, int, int]] | None:
        try:
            files = {path: path.stat() for path in weight_files(self._folder)}
        except (OSError, ModelError):  # A vendor's runner may read files of another kind.
            return None
        return [(path, stat.st_size, stat.st_mtime_ns) for path, stat in files.items()]

    def names(self) -> dict[str, tuple[Path, str]]:
        """For each tensor, its file and its name there. Refuses files that cannot be a base."""
        if (signature := self._present_signature()) is None or signature != self._signature:
            raise ModelError(
                f"an adapter is merged into the safetensors in {self._folder}, which are gone or "
                "have changed since they were loaded; update the base from a folder first"
            )
        places = {}
        for path, *_ in signature:
            with safe_open(path, "numpy") as file:
                for name in itertools.filterfalse(is_leftover, file.keys()):
                    if (dtype := file.get_slice(name).get_dtype()) not in ("F32", "F16", "BF16"):
                        raise ModelError(
                            f"an adapter needs a base of float weights, and {name} is stored as "
                            f"{dtype}; load the float checkpoint, with the option quantization"
                        )
                    places[unwrapped(name)] = path, name
        return places

    def num_layers(self) -> float:
        """How many layers the model has. A checkpoint may hold more, for multi-token prediction."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            return int(json.loads((self._folder / "config.json").read_bytes())["num_hidden_layers"])
        return math.inf

    @staticmethod
    def read(place: tuple[Path, str]) -> NDArray[Any]:
        """Read one tensor. The file is closed again, since its mapped pages count as memory."""
        try:
            with safe_open(place[0], "numpy") as file:
                tensor: NDArray[Any] = file.get_tensor(place[1])
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read {place[0]}: {error}") from error
        return tensor
