"""The engine: requests, scheduling and the cache. It knows a device only as a `ModelRunner`.

The way of a request:

1. `entrypoints/` has `LLM` and `AsyncLLM`, which read a call's arguments.
2. `inputs/` checks and tokenizes each prompt, and makes the `Request` of `request.py`.
3. `loop.py` is the thread that adds it to the `Engine` of `engine.py`, and runs the steps.
4. `registry.py` keeps it, and starts it once its grammar has compiled and nothing holds it.
5. In each step, `scheduling/` chooses the rows, and `execution/` runs them on the device.
6. `outputs/` makes a `RequestOutput` of the new tokens, and queues it for the caller.

`lifecycle/` starts the model, pauses it, puts it to sleep and updates its weights.
"""

from fd_backends.engine.engine import Engine, EngineStats
from fd_backends.engine.entrypoints.async_llm import AsyncLLM
from fd_backends.engine.entrypoints.llm import LLM
from fd_backends.engine.inputs.prompts import Prompt, TextPrompt, TokensPrompt
from fd_backends.engine.lifecycle.controls import PauseMode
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
