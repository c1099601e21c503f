"""Requests, scheduling and the cache. It knows a device only as a `ModelRunner`."""

from fd_backends.engine.core import Engine, EngineStats
from fd_backends.engine.llm import LLM
from fd_backends.engine.options import EngineOptions
from fd_backends.engine.outputs import CompletionOutput, Logprob, RequestOutput
from fd_backends.engine.request import Request

__all__ = [
    "LLM",
    "CompletionOutput",
    "Engine",
    "EngineOptions",
    "EngineStats",
    "Logprob",
    "Request",
    "RequestOutput",
]
