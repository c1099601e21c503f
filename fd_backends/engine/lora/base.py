"""`BaseCheckpoint`: the files that adapters are merged into."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fd_backends.contract import ModelError
from fd_backends.support.folder_version import FolderVersion
from fd_backends.support.tensor_files import TensorFiles


@dataclass(frozen=True, kw_only=True, slots=True)
class BaseCheckpoint:
    """The last folder that the engine's weights came from, as it was at that time.

    Each adapter is merged into these files' tensors, so nothing of an earlier adapter remains.
    """

    version: FolderVersion
    config: Mapping[str, Any]
    """Its `config.json`, with the user's overrides."""
    is_current: bool = True
    """False if the weights are dummy, or have since come as tensors."""

    def tensors(self) -> TensorFiles:
        """Open the files. Raises `ModelError` if they have changed, or hold no float weights."""
        if not self.version.has_same_weights():
            raise ModelError(
                f"an adapter is merged into the safetensors in {self.version.folder}, which are "
                "gone or have changed since they were loaded; update the base from a folder first"
            )
        files = TensorFiles(self.version)
        for name, tensor in files.stored.items():
            if tensor.dtype not in ("F32", "F16", "BF16"):
                raise ModelError(
                    f"an adapter needs a base of float weights, and {name} is stored as "
                    f"{tensor.dtype}; load the float checkpoint, with the option quantization"
                )
        return files
