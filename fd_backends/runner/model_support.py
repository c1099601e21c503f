"""`ModelSupport`: whether one backend's ops can run a model, and with which type of cache."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from fd_backends.contract import (
    ConfigError,
    KvCacheDtype,
    MissingOpsError,
    ModelSpec,
    Ops,
    RunnerOptions,
)
from fd_backends.kernels import routing
from fd_backends.kernels.implementations import lacks
from fd_backends.models.checkpoints.config import ModelConfig, check_divisible
from fd_backends.models.families import fd_backends_get_models
from fd_backends.runner.cache_type import automatic_cache_type
from fd_backends.runner.loaded_weights import LoadedWeights

logger = logging.getLogger(__name__)


class ModelSupport:
    """Judges a model by its config, and changes nothing in the ops."""

    def __init__(self, ops: Ops, options: RunnerOptions) -> None:
        self._ops, self._dtype, self._rank = ops, options.dtype, options.rank
        self.families: Mapping[str, Any] = {**fd_backends_get_models(), **options.models}
        """By architecture."""

    def check(self, config: ModelConfig, spec: ModelSpec) -> None:
        """Raise an error that names the cause, if the ops cannot run the model as it is asked."""
        decoder = config.decoder
        if config.family.overflows_float16 and self._dtype == "float16":
            raise ConfigError(
                f"the activations of {type(config.family).__name__} models overflow "
                "dtype='float16'; use bfloat16 or float32"
            )
        if config.family.overflows_float16 and spec.kv_cache_dtype == "float16":
            raise ConfigError(
                f"the activations of {type(config.family).__name__} models overflow "
                "kv_cache_dtype='float16'; use bfloat16 or int8"
            )
        if spec.kv_cache_dtype not in (None, "auto") and not self._narrow_route():
            raise MissingOpsError(
                f"kv_cache_dtype={spec.kv_cache_dtype!r}: {type(self._ops).__name__} does not "
                f"honour it, and keeps its cache in {self._dtype}; leave the option out"
            )
        if missing := [op for op in decoder.needed_ops() if lacks(self._ops, op)]:
            raise MissingOpsError(
                f"this model needs ops that {type(self._ops).__name__} lacks: "
                f"{', '.join(missing)}. NumpyOps, TorchOps and PaddleOps have them, and so do "
                "their subclasses"
            )
        routing.find_routes(self._ops, routing.options_among(decoder.needed_ops()))
        check_divisible(decoder, self._rank.size)

    def _narrow_route(self) -> routing.Route | None:
        """Who would run attention over a narrow cache, if anyone can."""
        try:
            return routing.find_routes(self._ops, ["kv_cache_dtype"])[0]
        except MissingOpsError:
            return None

    def automatic_cache_type(
        self, config: ModelConfig, weights: LoadedWeights
    ) -> KvCacheDtype | None:
        """Choose the type for "auto", but never at the cost of the backend's own attention."""
        chosen = automatic_cache_type(
            weights.rounded_bits,
            config.decoder.cache_specs(self._rank.size),
            dtype=self._dtype,
            overflows_float16=config.family.overflows_float16,
        )
        route = self._narrow_route() if chosen else None
        return chosen if route and not (route.passed_over or route.inherited) else None

    def report_replaced_family(self, architecture: str) -> None:
        """Warn if a plugin's family takes the place of a built-in one."""
        used, own = type(self.families[architecture]), fd_backends_get_models().get(architecture)
        if own and used is not type(own) and self._rank.index == 0:
            logger.warning(
                "%s runs with a plugin's family, %s.%s, in place of the built-in one",
                *(architecture, used.__module__, used.__qualname__),
            )
