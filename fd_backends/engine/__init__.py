"""The engine: requests, scheduling and the cache. It knows a device only as a `ModelRunner`.

A request comes in through `entrypoints/` and `loop.py`. Then `engine.py` leads it through
`inputs/`, `scheduling/`, `execution/` and `outputs/`. `lifecycle/` starts the model, puts it to
sleep and updates its weights.
"""

from fd_backends.engine.engine import Engine, EngineStats, PauseMode
from fd_backends.engine.entrypoints.async_llm import AsyncLLM
from fd_backends.engine.entrypoints.llm import LLM
from fd_backends.engine.inputs.prompts import Prompt, TextPrompt, TokensPrompt
from fd_backends.engine.lifecycle.staging import AsyncStagedUpdate, StagedUpdate
from fd_backends.engine.lifecycle.updates import Weights
from fd_backends.engine.lora.adapter import LoraAdapter
from fd_backends.engine.options import EngineOptions
from fd_backends.engine.outputs.results import (
    CompletionOutput,
    ErrorCode,
    FinishReason,
    Logprob,
    RequestOutput,
)
from fd_backends.engine.request import Request

__all__ = [
    "LLM",
    "AsyncLLM",
    "AsyncStagedUpdate",
    "CompletionOutput",
    "Engine",
    "EngineOptions",
    "EngineStats",
    "ErrorCode",
    "FinishReason",
    "Logprob",
    "LoraAdapter",
    "PauseMode",
    "Prompt",
    "Request",
    "RequestOutput",
    "StagedUpdate",
    "TextPrompt",
    "TokensPrompt",
    "Weights",
]
