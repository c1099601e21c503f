"""Hardware backends for LLM inference, as plugins.

Each name loads its module when it is first used, so importing this package loads no framework.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fd_backends.contract import (
        BackendUnavailableError,
        ConfigError,
        EngineError,
        FDBackendsError,
        InvalidRequestError,
        ModelError,
        UnsupportedError,
    )
    from fd_backends.engine import (
        LLM,
        AsyncLLM,
        CompletionOutput,
        EngineOptions,
        Logprob,
        LoraAdapter,
        RequestOutput,
        TextPrompt,
        TokensPrompt,
    )
    from fd_backends.guided import GuidedDecodingParams, StructuredOutputsParams
    from fd_backends.sampling import SamplingParams

__version__ = "0.2.0"

_HOMES = {
    "contract": (
        "BackendUnavailableError",
        "ConfigError",
        "EngineError",
        "FDBackendsError",
        "InvalidRequestError",
        "ModelError",
        "UnsupportedError",
    ),
    "engine": (
        "LLM",
        "AsyncLLM",
        "CompletionOutput",
        "EngineOptions",
        "Logprob",
        "LoraAdapter",
        "RequestOutput",
        "TextPrompt",
        "TokensPrompt",
    ),
    "guided": ("GuidedDecodingParams", "StructuredOutputsParams"),
    "sampling": ("SamplingParams",),
}

__all__ = [
    "LLM",
    "AsyncLLM",
    "BackendUnavailableError",
    "CompletionOutput",
    "ConfigError",
    "EngineError",
    "EngineOptions",
    "FDBackendsError",
    "GuidedDecodingParams",
    "InvalidRequestError",
    "Logprob",
    "LoraAdapter",
    "ModelError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "UnsupportedError",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
