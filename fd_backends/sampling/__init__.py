"""Sampling parameters, hooks, and the plan that a runner gets each step."""

from fd_backends.sampling.hooks import (
    Edits,
    Observer,
    Processor,
    RowProcessor,
    SampledToken,
    SequenceView,
)
from fd_backends.sampling.params import LogprobsMode, SamplingParams
from fd_backends.sampling.uniform import uniforms

__all__ = [
    "Edits",
    "LogprobsMode",
    "Observer",
    "Processor",
    "RowProcessor",
    "SampledToken",
    "SamplingParams",
    "SequenceView",
    "uniforms",
]
