"""`LoraAdapter`: an adapter's tensors, sorted by the modules that they change."""

from __future__ import annotations

import dataclasses
import json
import logging
import re
from pathlib import Path
from typing import Any, Final

import numpy as np

from fd_backends.contract import ModelError
from fd_backends.engine.lora.config import read_lora_config
from fd_backends.support import checks
from fd_backends.support.checkpoint_files import ADAPTER_CONFIG_FILE, ADAPTER_FILES
from fd_backends.support.folder_version import FolderVersion
from fd_backends.support.host_tensors import Arrays, Tensors, host_arrays
from fd_backends.support.multimodal import text_prefix, text_tensors
from fd_backends.support.tensor_files import TensorFiles

logger = logging.getLogger(__name__)

# A live model's names hold the adapter's own name, such as "default". A saved adapter's do not.
_PART: Final = re.compile(
    r"(?P<module>.+)\.lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)"
    r"(?:\.(?!weight$|bias$)[^.]+)?(?:\.weight|(?P<bias>\.bias))?"
)
_TOKEN_ROWS: Final = re.compile(r"(?P<module>.+)\.token_adapter\.trainable_tokens_delta(\.[^.]+)?")
_WRAPPED: Final = re.compile(
    r"\.(?:base_layer|token_adapter|modules_to_save(?:\.(?!weight$|bias$)[^.]+)?)(?=\.)"
)


def holds_adapter(folder: Path) -> bool:
    """Whether a folder holds an adapter, and no whole model beside it."""
    return (folder / ADAPTER_CONFIG_FILE).exists() and not any(folder.glob("model*.safetensors"))


def warn_of_unused_adapter(folder: Path) -> None:
    """transformers would apply an adapter that lies beside a model's weights, so say so."""
    if (folder / ADAPTER_CONFIG_FILE).exists():
        logger.warning(
            "%s also holds an adapter, which is not applied; give it as lora_adapter, or update "
            "with LoraAdapter.from_folder",
            folder,
        )


class LoraAdapter:
    """A PEFT LoRA adapter, for the option `lora_adapter` or for `update_weights`.

    `tensors` have PEFT's names, as `get_peft_model_state_dict` or the model's own `state_dict`
    gives them, and are copied. `config` is a `LoraConfig`, or the dict in `adapter_config.json`.
    `merged` says whether the base weights hold the adapter already, as they do after PEFT's
    `merge_adapter()`. By default their values tell. Raises `ModelError` for an adapter that cannot
    be merged.
    """

    def __init__(self, tensors: Tensors, config: Any, *, merged: bool | None = None) -> None:
        self._is_merged = None if merged is None else checks.boolean("merged", merged)
        settings, arrays = read_lora_config(config), host_arrays(tensors, copy=True)
        arrays = {name.removeprefix("base_model.model."): one for name, one in arrays.items()}
        self._settings = dataclasses.replace(settings, prefix=text_prefix(arrays))
        self._modules: dict[str, Arrays] = {}
        """For each adapted module, its tensors by their parts: "A", "B", "B.bias" and so on."""
        self._whole: Arrays = {}
        """Tensors that replace the base's, by their names in a checkpoint."""
        self._token_rows: Arrays = {}
        """The rows of `trainable_token_indices`, by their module."""
        for name, array in text_tensors(arrays).items():  # What changes a tower changes no text.
            if ".original_module." in name:  # The frozen twin of a module that was trained whole.
                continue
            if found := _PART.fullmatch(name):
                place = self._modules.setdefault(found["module"], {})
                key = found["part"] + (found["bias"] or "")
            elif found := _TOKEN_ROWS.fullmatch(name):
                place, key = self._token_rows, found["module"]
            else:
                place, key = self._whole, _WRAPPED.sub("", name)
            # PEFT saves a resized table that was trained whole under two names.
            if key in place and not (place is self._whole and np.array_equal(place[key], array)):
                raise ModelError(f"the tensors hold {name} twice; give only one adapter")
            place[key] = array
        if not self._modules:
            raise ModelError("the adapter has no LoRA tensors, with names such as lora_A.weight")

    @classmethod
    def from_folder(cls, folder: str | Path, *, merged: bool | None = None) -> LoraAdapter:
        """Read the folder that PEFT's `save_pretrained` wrote."""
        version = FolderVersion(Path(folder).expanduser())
        config_path, weights_path = paths = [version.folder / name for name in ADAPTER_FILES]
        if missing := [path.name for path in paths if not path.is_file()]:
            raise ModelError(
                f"{folder} is not an adapter's folder: it lacks {' and '.join(missing)}"
            )
        try:
            config = json.loads(config_path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise ModelError(f"cannot read the adapter in {folder}: {error}") from error
        tensors = dict(TensorFiles(version, [weights_path]))
        version.require_unchanged()
        return cls(tensors, config, merged=merged)

    def __repr__(self) -> str:
        return f"<LoraAdapter of rank {self._settings.rank} on {len(self._modules)} modules>"
