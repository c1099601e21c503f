"""`BaseCheckpoint`: the files that adapters are merged into."""

from __future__ import annotations

import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Final

from fd_backends.contract import ModelError
from fd_backends.support.checkpoint_files import is_gguf, write_checkpoint
from fd_backends.support.folder_version import FolderVersion
from fd_backends.support.host_tensors import Arrays
from fd_backends.support.multimodal import text_tensors
from fd_backends.support.tensor_files import TensorFiles

logger = logging.getLogger(__name__)

_MAX_EARLIER: Final = 16  # A trainer may save into a few folders in turn.


class TemporaryCopy:
    """Tensors in a temporary folder, which is removed with this object."""

    def __init__(self, tensors: Arrays) -> None:
        folder = Path(tempfile.mkdtemp(prefix="fd-backends-base-"))
        weakref.finalize(self, _remove, folder, os.getpid())
        write_checkpoint(tensors.items(), folder)
        self.version = FolderVersion(folder)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked data loader must leave it.
        shutil.rmtree(folder, ignore_errors=True)


@dataclass(frozen=True, kw_only=True, slots=True)
class BaseCheckpoint:
    """The last folder that the engine's weights came from, as it was at that time.

    Each adapter is merged into these files' tensors, so nothing of an earlier adapter remains.
    """

    version: FolderVersion
    config: Mapping[str, Any]
    """Its `config.json`, with the user's overrides."""
    is_current: bool = True
    """False if the weights are dummy, or have since come as tensors that were not copied."""
    copy: TemporaryCopy | None = None
    """The tensors that have since come, which adapters are merged into instead."""
    ends_with_tensors: bool = False
    """Whether the last update was a whole model's tensors."""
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

    def after_tensors(self, tensors: Arrays) -> BaseCheckpoint:
        """The base after an update from tensors.

        Adapters may follow the first such update, so it is copied. A trainer that sends a second
        is training every weight, and should not wait for a copy in each step.
        """
        copy = None
        if not self.ends_with_tensors:
            try:
                copy = TemporaryCopy(tensors)
            except (OSError, ModelError) as error:
                logger.warning("these weights cannot be the base of an adapter: %s", error)
        return replace(self, copy=copy, is_current=copy is not None, ends_with_tensors=True)

    def after_adapter(self, *, brings_its_base: bool) -> BaseCheckpoint:
        """The base after an adapter has been merged."""
        copy = None if brings_its_base else self.copy
        return replace(self, copy=copy, is_current=not brings_its_base, ends_with_tensors=False)

    @property
    def previous(self) -> FolderVersion | None:
        """The folder that was loaded before these weights."""
        return self.version if self.copy else next(iter(self.earlier), None)

    def tensors(self) -> TensorFiles:
        """Open the files. Raises `ModelError` if they have changed, or hold no float weights."""
        return float_tensors(self.copy.version if self.copy else self.version)


def float_tensors(loaded: FolderVersion) -> TensorFiles:
    """Open a folder that was loaded before, if it still has those weights and they are floats."""
    if is_gguf(loaded.folder):
        raise ModelError(
            f"an adapter cannot be merged into the GGUF file {loaded.folder.name}; load the "
            "safetensors checkpoint, with the option quantization"
        )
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
