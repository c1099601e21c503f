"""`BackendPlatform`: what vLLM asks about a device before it starts a worker."""

from __future__ import annotations

from typing import Any

import torch
from typing_extensions import override
from vllm.exceptions import VLLMValidationError
from vllm.platforms.interface import Platform, PlatformEnum

from fd_backends_vllm import backend_name

# vLLM imports this module while it is only half imported itself. So each method imports the rest.


class BackendPlatform(Platform):
    """The platform of the backend that `FD_BACKEND` names. It never touches the device."""

    _enum = PlatformEnum.OOT
    device_name = "fd-backends"
    device_type = "cpu"
    dist_backend = "gloo"

    def is_cpu(self) -> bool:
        """vLLM's own tensors are all on the host, so it has no accelerator to clean up at exit."""
        return True

    @property
    @override
    def supported_dtypes(self) -> list[torch.dtype]:
        from fd_backends_vllm.options import named_backend

        return [getattr(torch, name) for name in named_backend().capabilities.dtypes]

    @override
    def is_sleep_mode_available(self) -> bool:
        from fd_backends.contract import Feature
        from fd_backends_vllm.options import named_backend

        return Feature.WEIGHT_UPDATE in named_backend().capabilities.features

    @classmethod
    @override
    def get_device_name(cls, device_id: int = 0) -> str:
        return backend_name()

    @classmethod
    @override
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def import_kernels(cls) -> None:
        """None of vLLM's compiled kernels is used."""

    @classmethod
    @override
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    @override
    def get_kv_cache_config_builder_cls(cls, vllm_config: Any) -> str:
        return "fd_backends_vllm.cache.OneGroupPerLayer"

    @classmethod
    @override
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from fd_backends_vllm.stand_ins import register_stand_ins

        register_stand_ins()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        """The runner compiles and captures by itself, so vLLM has nothing to compile."""
        from vllm.config import CompilationMode

        vllm_config.compilation_config.mode = CompilationMode.NONE

    @classmethod
    @override
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from fd_backends_vllm.options import fit_config

        if vllm_config.model_config is not None:
            fit_config(vllm_config)

    @classmethod
    @override
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from fd_backends.contract import InvalidRequestError
        from fd_backends_vllm.requests import translate_params

        try:
            translate_params(params)
        except InvalidRequestError as error:
            raise VLLMValidationError(str(error), parameter=error.field) from error
