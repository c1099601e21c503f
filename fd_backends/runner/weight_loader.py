"""`WeightLoader`: from a checkpoint to one rank's weights on the device, first and in updates."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterable
from typing import Final

from fd_backends.contract import (
    ConfigError,
    ModelSpec,
    Ops,
    QuantizedSource,
    Rank,
    UnsupportedError,
)
from fd_backends.kernels import WeightFacts, kernels_of
from fd_backends.kernels.implementations import is_default
from fd_backends.models.checkpoints.checkpoint import Checkpoint
from fd_backends.models.checkpoints.config import ModelConfig
from fd_backends.models.checkpoints.opening import open_checkpoint
from fd_backends.models.checkpoints.quantized.modes import Rounding, check_mode
from fd_backends.models.checkpoints.sources import (
    AnyWeightSource,
    describe_weights,
    keep_experts_alike,
)
from fd_backends.runner.conversion import converted, cost_in_words
from fd_backends.runner.loaded_weights import LoadedWeights, load_weights
from fd_backends.runner.weight_memory import require_room, weight_bytes

logger = logging.getLogger(__name__)

_LOAD_ADVICE: Final = (
    "free some memory, or use a smaller model, a 16-bit dtype, quantization or more devices"
)


def _quantized_ops(source: QuantizedSource) -> tuple[str, ...]:
    """The ops that will be called with this weight."""
    return {
        "linear": ("quantized_logits" if source.name == "head" else "quantized_linear",),
        "embedding": ("quantized_embed",),
        "tied_embedding": ("quantized_embed", "quantized_logits"),
        "experts": ("apply_quantized_experts",),
    }[source.role]


class WeightLoader:
    """Loads the weights of one model. It refuses those that cannot fit before it reads any."""

    def __init__(
        self,
        ops: Ops,
        dtype: str,
        rank: Rank,
        config: ModelConfig,
        spec: ModelSpec,
        takes_format: Callable[[str, Iterable[str]], bool],
    ) -> None:
        mode = None if spec.quantization == "convert" else spec.quantization
        if spec.quantization == "convert" and not config.quantized:
            raise ConfigError(
                "quantization='convert' is for a quantized checkpoint, and this one is not; round "
                "it with 'wint8'"
            )
        if mode:
            check_mode(mode, config.quantized)
        self._ops, self._dtype, self._rank = ops, dtype, rank
        self._config, self._spec = config, spec
        is_quantized = config.quantized and not config.quantized.only_experts
        joins = not is_default(ops, "concat_columns")
        self._in_pieces = joins and bool(config.quantized and config.quantized.mixes_types)
        self._rounding = None
        if mode and not (is_quantized and mode.startswith("wint")):  # That only keeps x in float.
            self._rounding = Rounding(mode, ops, config.decoder, joins=joins)
            self._in_pieces |= self._rounding.in_pieces
        self._takes_format = takes_format
        self._widened: set[str] = set()
        self._rounds_by_default = (
            bool(config.quantized and config.quantized.int8_activations)
            and ops.prefers_int8_activations
            and not mode
        )
        self.num_bytes = 0
        """The least memory that the weights last described will take."""

    def check_room(self) -> None:
        """Judge by the config alone, as if float weights were stored in 16 bits."""
        config = dataclasses.replace(self._config, stored_dtype="bfloat16")
        self._describe(open_checkpoint(config, None), _LOAD_ADVICE, reports=False)

    def load_first(self) -> LoadedWeights:
        """Load the model's own weights, and say once what is done otherwise than they suggest."""
        spec, config = self._spec, self._config
        checkpoint = open_checkpoint(config, None if spec.load_format == "dummy" else spec.folder)
        is_settled = self._rounds_by_default or spec.quantization not in (None, "convert")
        if config.quantized and config.quantized.rounds_activations and not is_settled:
            self._warn(
                f"this {config.quantized.method} checkpoint also asks for rounded activations; "
                f"they stay in {self._dtype}, which is more exact"
            )
        if (config.quantized or spec.quantization) and is_default(self._ops, "load_quantized"):
            self._warn(
                f"{type(self._ops).__name__} has no ops for quantized weights, so they are "
                "dequantized to float32 while loading, and take at least the memory of a 16-bit "
                "model"
            )
        return self.load(checkpoint, _LOAD_ADVICE, spec.on_progress)

    def load(
        self,
        checkpoint: Checkpoint,
        advice: str,
        on_progress: Callable[[int, int], None] | None = None,
    ) -> LoadedWeights:
        """Load a checkpoint's weights. `advice` ends the error if they do not fit."""
        sources = self._describe(checkpoint, advice)
        if self._spec.quantization:  # Before any thread calls it.
            kernels_of(self._ops).self_test_ops(["round_weights"])
        if skipped := checkpoint.skipped:
            kind = "multimodal or other" if self._config.family.towers else "multi-token-prediction"
            self._warn(
                f"skipping {len(skipped)} {kind} weights, such as {skipped[0]}, "
                "which decoding never uses"
            )
        kernels_of(self._ops).self_test_weights(
            (op, WeightFacts.of(source))
            for source in sources
            if isinstance(source, QuantizedSource)
            for op in _quantized_ops(source)
        )
        return load_weights(self._ops, sources, on_progress)

    def _describe(
        self, checkpoint: Checkpoint, advice: str, *, reports: bool = True
    ) -> list[AnyWeightSource]:
        sources = describe_weights(
            checkpoint.decoder, checkpoint, self._rank, self._rounding, in_pieces=self._in_pieces
        )
        if self._spec.quantization == "convert":
            stored, sources = sources, converted(self._ops, sources)
            if reports and not self.num_bytes:  # Once, and not at each update.
                self._warn(cost_in_words(stored, sources))
        if is_default(self._ops, "load_quantized"):
            # Only `move_expert_weight` knows the handles that the default would make of experts.
            sources = [
                one.dequantized()
                if isinstance(one, QuantizedSource) and one.role == "experts"
                else one
                for one in sources
            ]
        known = {one.name: self._with_activations(self._in_known_format(one)) for one in sources}
        keep_experts_alike(known)
        sources = [*known.values()]
        self.num_bytes = weight_bytes(self._ops, self._dtype, sources)
        require_room(self._ops, self.num_bytes, self._rank.size, advice)
        return sources

    def _with_activations(self, source: AnyWeightSource) -> AnyWeightSource:
        """Round a weight's activations by default where the checkpoint and the ops both ask."""
        if not isinstance(source, QuantizedSource):
            return source
        if self._rounds_by_default and self._can_round(source):
            format = dataclasses.replace(source.format, int8_activations=True)
            return dataclasses.replace(source, format=format)
        if source.format.int8_activations and not self._can_round(source):
            raise UnsupportedError(
                f"quantization={self._spec.quantization!r}: {source.name} has zero points, and "
                f"{type(self._ops).__name__} does not honour int8_with_zeros"
            )
        return source

    def _can_round(self, source: QuantizedSource) -> bool:
        return source.format.allows_int8_activations and (
            not source.format.has_zeros
            or self._takes_format("int8_with_zeros", _quantized_ops(source))
        )

    def _in_known_format(self, source: AnyWeightSource) -> AnyWeightSource:
        """Give ops that do not honour a weight's opt-in codes the same values in a plain format."""
        if not isinstance(source, QuantizedSource) or (plain := source.without_opt_in()) is source:
            return source
        codes = source.format.codes
        if self._takes_format(codes, _quantized_ops(source)):
            return source
        is_float = not isinstance(plain, QuantizedSource)
        if (is_float or codes == "mxfp4") and codes not in self._widened:
            self._widened.add(codes)
            self._warn(
                f"{type(self._ops).__name__} does not honour {codes}, so those weights "
                + (
                    "are dequantized, and take at least the memory of a 16-bit model's"
                    if is_float
                    else "get int8 codes, with the same values and twice the memory"
                )
            )
        return plain

    def _warn(self, message: str) -> None:
        if self._rank.index == 0:
            logger.warning("%s", message)
