"""Sampling parameters, hooks, and the plan that a runner gets each step."""

from fd_backends.sampling.hooks import (
    Edits,
    HookSpec,
    Observer,
    Processor,
    RowProcessor,
    SampledToken,
    SequenceView,
)
from fd_backends.sampling.params import LogprobsMode, SamplingParams

__all__ = [
    "Edits",
    "HookSpec",
    "LogprobsMode",
    "Observer",
    "Processor",
    "RowProcessor",
    "SampledToken",
    "SamplingParams",
    "SequenceView",
]
