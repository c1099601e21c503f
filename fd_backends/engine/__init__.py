"""Requests, scheduling and the cache. It knows a device only as a `ModelRunner`."""

from fd_backends.engine.control import PauseMode
from fd_backends.engine.core import Engine, EngineStats
from fd_backends.engine.intake import Prompt
from fd_backends.engine.llm import LLM
from fd_backends.engine.options import EngineOptions
from fd_backends.engine.outputs import CompletionOutput, FinishReason, Logprob, RequestOutput
from fd_backends.engine.request import Request
from fd_backends.engine.updates import Weights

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
