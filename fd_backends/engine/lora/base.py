"""`BaseCheckpoint`: the files that adapters are merged into."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final

from fd_backends.contract import ModelError
from fd_backends.support.folder_version import FolderVersion
from fd_backends.support.multimodal import text_tensors
from fd_backends.support.tensor_files import TensorFiles

_MAX_EARLIER: Final = 16  # A trainer may save into a few folders in turn.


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
    earlier: tuple[FolderVersion, ...] = ()
    """The other folders that were loaded before it, from the latest back."""

    def followed_by(
        self, version: FolderVersion, config: Mapping[str, Any] | None
    ) -> BaseCheckpoint:
        """The base after an update from a folder. Raises `ModelError` if that is no whole save."""
        loaded = self.version, *self.earlier
        for last in loaded:
            version.require_whole_save(last)
            if version.has_weights_of(last) and version.has_new_adapter(last):
                raise ModelError(
                    f"{version.folder} holds a model and an adapter, and only the adapter is new; "
                    "save it in a folder of its own, or update with LoraAdapter.from_folder"
                )
        others = tuple(one for one in loaded if one.folder != version.folder)[:_MAX_EARLIER]
        return BaseCheckpoint(version=version, config=config or self.config, earlier=others)

    def tensors(self) -> TensorFiles:
        """Open the files. Raises `ModelError` if they have changed, or hold no float weights."""
        return float_tensors(self.version)


def float_tensors(loaded: FolderVersion) -> TensorFiles:
    """Open a folder that was loaded before, if it still has those weights and they are floats."""
    if not (now := FolderVersion(loaded.folder)).has_weights_of(loaded):
        raise ModelError(
            f"an adapter is merged into the safetensors in {loaded.folder}, which are "
            "gone or have changed since they were loaded; update the base from a folder first"
        )
    files = TensorFiles(now)
    files.stored = text_tensors(files.stored)
    for name, tensor in files.stored.items():
        is_mxfp4 = name.endswith(("_proj_blocks", "_proj_scales"))  # These pass through unchanged.
        if tensor.dtype not in ("F32", "F16", "BF16") and not is_mxfp4:
            raise ModelError(
                f"an adapter needs a base of float weights, and {name} is stored as "
                f"{tensor.dtype}; load the float checkpoint, with the option quantization"
            )
    return files
