"""`LoraAdapter`: an adapter's tensors, sorted by the modules that they change."""

from __future__ import annotations

import json
import logging
import re
from pathlib import Path
from typing import Any, Final

from fd_backends.contract import ModelError
from fd_backends.engine.lora.config import read_lora_config
from fd_backends.support.host_tensors import Arrays, Tensors, host_arrays

logger = logging.getLogger(__name__)

CONFIG_FILE: Final = "adapter_config.json"
WEIGHTS_FILE: Final = "adapter_model.safetensors"

# A live model's names hold the adapter's own name, such as "default". A saved adapter's do not.
_PART: Final = re.compile(
    r"(?P<module>.+)\.lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)"
    r"(?:\.(?!weight$|bias$)[^.]+)?(?:\.weight|(?P<bias>\.bias))?"
)
_WRAPPED: Final = re.compile(r"\.(?:base_layer|modules_to_save\.[^.]+)(?=\.)")


def holds_adapter(folder: Path) -> bool:
    """Whether a folder holds an adapter, and no whole model beside it."""
    return (folder / CONFIG_FILE).exists() and not any(folder.glob("model*.safetensors"))


def warn_of_unused_adapter(folder: Path) -> None:
    """transformers would apply an adapter that lies beside a model's weights, so say so."""
    if (folder / CONFIG_FILE).exists():
        logger.warning(
            "%s also holds an adapter, which is not applied; give it as lora_adapter, or update "
            "with LoraAdapter.from_folder",
            folder,
        )


class LoraAdapter:
    """A PEFT LoRA adapter, for the option `lora_adapter` or for `update_weights`.

    `tensors` have PEFT's names, as `get_peft_model_state_dict` or the model's own `state_dict`
    gives them, and are copied. `config` is a `LoraConfig`, or the dict in `adapter_config.json`.
    Raises `ModelError` for an adapter that cannot be merged.
    """

    def __init__(self, tensors: Tensors, config: Any) -> None:
        self._settings = read_lora_config(config)
        self._modules: dict[str, Arrays] = {}
        """For each adapted module, its tensors by their parts: "A", "B", "B.bias" and so on."""
        self._whole: Arrays = {}
        """Tensors that replace the base's, by their names in a checkpoint."""
        for given, array in host_arrays(tensors, copy=True).items():
            name = given.removeprefix("base_model.model.")
            if ".original_module." in name:  # The frozen twin of a module that was trained whole.
                continue
            if found := _PART.fullmatch(name):
                place = self._modules.setdefault(found["module"], {})
                key = found["part"] + (found["bias"] or "")
            else:
                place, key = self._whole, _WRAPPED.sub("", name)
            if key in place:
                raise ModelError(f"the tensors hold {given} beside its like; give only one adapter")
            place[key] = array
        if not self._modules:
            raise ModelError("the adapter has no LoRA tensors, with names such as lora_A.weight")

    @classmethod
    def from_folder(cls, folder: str | Path) -> LoraAdapter:
        """Read the folder that PEFT's `save_pretrained` wrote."""
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        path = Path(folder).expanduser()
        if missing := [name for name in (CONFIG_FILE, WEIGHTS_FILE) if not (path / name).is_file()]:
            raise ModelError(
                f"{folder} is not an adapter's folder: it lacks {' and '.join(missing)}"
            )
        try:
            config = json.loads((path / CONFIG_FILE).read_bytes())
            tensors = load_file(path / WEIGHTS_FILE)
        except (OSError, ValueError, TypeError, RecursionError, SafetensorError) as error:
            raise ModelError(f"cannot read the adapter in {folder}: {error}") from error
        return cls(tensors, config)

    def __repr__(self) -> str:
        return f"<LoraAdapter of rank {self._settings.rank} on {len(self._modules)} modules>"
