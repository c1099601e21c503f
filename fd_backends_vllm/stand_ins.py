"""Empty classes in place of vLLM's own models and quantization methods.

vLLM looks those up to check a model before any worker starts. They would import CUDA packages, ask
for a vision tower, or refuse a dtype, though none of them will run. The runner judges the model.
"""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from typing_extensions import override
from vllm.model_executor.layers.quantization import (
    QUANTIZATION_METHODS,
    QuantizationConfig,
    register_quantization_config,
)
from vllm.model_executor.models import ModelRegistry, SupportsLoRA

from fd_backends.plugins import discover
from fd_backends_vllm.options import ROUNDING_MODES


def _never_called() -> NoReturn:
    raise NotImplementedError("with FD_BACKEND, the backend's runner holds the model")


class TextModel(torch.nn.Module, SupportsLoRA):
    """Has the methods by which vLLM recognizes a model that generates text.

    It claims LoRA, so that the refusal is the plugin's and vLLM does not blame the family.
    """

    def __init__(self, vllm_config: Any, prefix: str = "") -> None:
        _never_called()

    @override
    def forward(self, input_ids: Any, positions: Any) -> NoReturn:
        _never_called()

    embed_input_ids = compute_logits = forward


class AnyQuantization(QuantizationConfig):
    """Lets every format and dtype pass."""

    @override
    def get_name(self) -> str:
        return "fd-backends"

    @override
    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    @override
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    @override
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any]) -> AnyQuantization:
        return cls()

    @override
    def get_quant_method(self, layer: Any, prefix: str) -> NoReturn:
        _never_called()


def register_stand_ins() -> None:
    """Put them under each name that vLLM or a plugin knows. Safe to repeat."""
    for architecture in {*ModelRegistry.get_supported_archs(), *discover().models}:
        ModelRegistry.register_model(architecture, TextModel)
    for method in (*QUANTIZATION_METHODS, *ROUNDING_MODES):
        register_quantization_config(method)(AnyQuantization)
