"""The interfaces between the engine and a device. docs/contract.md is the guide to them."""

from fd_backends.contract.arrays import Bools, Floats, Ints, SparseRows
from fd_backends.contract.backend import (
    SUPPORTED_INTERFACE_VERSIONS, Backend, Capabilities, Feature, Probe, RunnerOptions, hookimpl,
)
from fd_backends.contract.errors import (
    BackendUnavailableError, ConfigError, EngineError, FDBackendsError, InvalidRequestError, ModelError, UnsupportedError,
)
from fd_backends.contract.ops import (
    AttentionOptions, CacheShape, Download, HeadNorm, LayerCache, Ops, RopeOptions, Tensor, Weight,
)
from fd_backends.contract.runner import FreeMemory, ModelInfo, ModelRunner, ModelSpec
from fd_backends.contract.sampling import (
    ALL_BANNED, NOT_FINITE, DrawSettings, LogitEdits, LogprobQuery, Penalties, Replacements, SamplingPlan, Scores, TokenMasks,
)
from fd_backends.contract.step import BatchLayout, CarriedTokens, ScoreSpan, StepBatch, StepResult
from fd_backends.contract.weights import WeightSource

__all__ = ['ALL_BANNED', 'AttentionOptions', 'Backend', 'BackendUnavailableError', 'BatchLayout', 'Bools', 'CacheShape', 'Capabilities', 'CarriedTokens', 'ConfigError', 'Download', 'DrawSettings', 'EngineError', 'FDBackendsError', 'Feature', 'Floats', 'FreeMemory', 'HeadNorm', 'Ints', 'InvalidRequestError', 'LayerCache', 'LogitEdits', 'LogprobQuery', 'ModelError', 'ModelInfo', 'ModelRunner', 'ModelSpec', 'NOT_FINITE', 'Ops', 'Penalties', 'Probe', 'Replacements', 'RopeOptions', 'RunnerOptions', 'SUPPORTED_INTERFACE_VERSIONS', 'SamplingPlan', 'ScoreSpan', 'Scores', 'SparseRows', 'StepBatch', 'StepResult', 'Tensor', 'TokenMasks', 'UnsupportedError', 'Weight', 'WeightSource', 'hookimpl']
