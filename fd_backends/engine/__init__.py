"""Requests, scheduling and the cache. It knows a device only as a `ModelRunner`."""

from fd_backends.engine.engine import Engine, EngineStats
from fd_backends.engine.fronts.llm import LLM
from fd_backends.engine.inputs.processor import Prompt
from fd_backends.engine.inputs.request import Request
from fd_backends.engine.lifecycle.residency import PauseMode
from fd_backends.engine.lifecycle.updates import Weights
from fd_backends.engine.options import EngineOptions
from fd_backends.engine.outputs.results import (
    CompletionOutput,
    FinishReason,
    Logprob,
    RequestOutput,
)

__all__ = [
    "LLM",
    "CompletionOutput",
    "Engine",
    "EngineOptions",
    "EngineStats",
    "FinishReason",
    "Logprob",
    "PauseMode",
    "Prompt",
    "Request",
    "RequestOutput",
    "Weights",
]
