"""Starting speculative decoding: the room for drafted rows, the draft model, and their costs."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, Final

from fd_backends.contract import (
    Backend,
    Buckets,
    ConfigError,
    ModelError,
    ModelInfo,
    ModelRunner,
    ModelSpec,
)
from fd_backends.engine.cache.manager import CacheManager
from fd_backends.engine.lifecycle import runner_limits
from fd_backends.engine.lifecycle.model_files import ModelFiles
from fd_backends.engine.options import EngineOptions
from fd_backends.engine.speculation.config import SpeculativeConfig
from fd_backends.engine.speculation.costs import TrialSteps
from fd_backends.engine.speculation.draft import Drafter
from fd_backends.engine.speculation.draft_model import ModelDrafter
from fd_backends.engine.speculation.ngram import NgramDrafter
from fd_backends.engine.speculation.speculator import Speculator
from fd_backends.support.multimodal import text_options
from fd_backends.tokenizer import Tokenizer
from fd_backends.tokenizer.files import load_tokenizer
from fd_backends.tokenizer.token_table import TokenTable

logger = logging.getLogger(__name__)

_MAX_DRAFTED_ROWS: Final = 256  # With more, even a GPU is bound by arithmetic, and gains nothing.


def max_sampled_rows(
    options: EngineOptions, config: SpeculativeConfig | None, backend: Backend
) -> int:
    """The most rows that a step samples: one for each sequence, and those of drafts."""
    sequences, rows = options.max_num_seqs, options.max_num_batched_tokens
    assert sequences and rows
    if config is None:
        return sequences
    drafted = min(sequences * config.num_speculative_tokens, _MAX_DRAFTED_ROWS)
    most = min(sequences + drafted, rows, backend.capabilities.limits.max_num_seqs or rows)
    if most < 2:
        raise ConfigError(
            "speculative_config: a step has room for only one sampled row, and so for no draft; "
            "raise max_num_batched_tokens, or use a backend that takes several sequences"
        )
    return max(sequences, most)


class DraftModel:
    """The draft model's files and its runner, which lies whole on the engine's first device."""

    info: ModelInfo

    def __init__(self, config: SpeculativeConfig, runner: ModelRunner[Any]) -> None:
        self.runner = runner
        self.name, self.quantization = config.model, config.quantization
        self._files = ModelFiles(config.model, config.revision)
        self._whole_config = self._files.config(None)
        self.config = text_options(self._whole_config)

    def check_tokenizer(self, model: str, loaded: Any, config: Mapping[str, Any]) -> None:
        """Refuse it, before any weight is read, unless each id means what it does to the model."""
        sizes = [one.get("vocab_size") for one in (config, self.config)]
        if not all(type(size) is int and size > 0 for size in sizes):
            return  # The runner judges such a config.
        theirs = Tokenizer(loaded, sizes[0]).table  # type: ignore[arg-type]
        own = Tokenizer(load_tokenizer(self._files.folder), sizes[1]).table  # type: ignore[arg-type]
        pairs = zip(own.pieces[: own.size], theirs.pieces[: theirs.size], strict=False)
        differing = (
            f"its token {id_} is {mine!r}, and the model's is {other!r}"
            for id_, (mine, other) in enumerate(pairs)
            if mine != other
        )
        counts = f"it has {own.size:,} tokens, and the model has {theirs.size:,}"
        if cause := counts if own.size != theirs.size else next(differing, None):
            raise ModelError(
                f"the draft model {self.name} does not have the tokenizer of {model}: {cause}"
            )

    def load(self, spec: ModelSpec, main: ModelInfo, backend: Backend) -> None:
        """Load it within the bounds of the main model's steps."""
        own = self.config.get("max_position_embeddings")
        is_shorter = isinstance(own, int) and own < main.max_model_len
        spec = dataclasses.replace(
            spec,
            folder=self._files.folder,
            config=self._whole_config,
            max_model_len=None if is_shorter else main.max_model_len,
            quantization=self.quantization,
        )
        self.info = runner_limits.with_context_limit(
            self._files.load_into(self.runner, spec), backend
        )
        if self.info.max_model_len < main.max_model_len:
            logger.warning(
                "the draft model has only %d positions, so it guesses nothing beyond them",
                self.info.max_model_len,
            )


def start_speculator(
    config: SpeculativeConfig,
    options: EngineOptions,
    runner: ModelRunner[Any],
    draft: DraftModel | None,
    cache: CacheManager,
    table: TokenTable,
    sampled_rows: int,
    buckets: Buckets | None,
) -> Speculator:
    """Make the speculator for runners that are ready, and time their steps if it is adaptive."""
    assert options.max_num_batched_tokens and options.max_model_len and options.num_blocks
    assert options.block_size
    max_rows = options.max_num_batched_tokens
    trials = TrialSteps(
        runner=runner,
        vocab_limit=table.size,
        block_size=options.block_size,
        num_blocks=options.num_blocks,
        num_cache_groups=len(cache.size.windows),
        num_states=cache.size.num_states if cache.states else 0,
        max_rows=min(sampled_rows, max_rows),
        rows_per_sequence=min(config.num_speculative_tokens + 1, options.max_model_len),
        buckets=buckets.tokens if buckets else (),
    )
    drafter: Drafter = NgramDrafter(config.min_ngram_size, config.max_ngram_size)
    drafter_costs = None
    if draft:
        drafter = ModelDrafter(
            draft.runner,
            draft.info,
            cache,
            max_rows=max_rows,
            max_sampled_rows=sampled_rows,
            vocab_limit=table.size,
        )
        if config.adaptive:
            states = cache.size.num_states if cache.drafter_states else 0
            own = dataclasses.replace(
                trials, runner=draft.runner, rows_per_sequence=1, num_states=states
            )
            drafter_costs = own.measure()
    return Speculator(
        config,
        drafter,
        table.pieces,
        max_rows=max_rows,
        max_sampled_rows=sampled_rows,
        overlaps=bool(options.async_scheduling),
        costs=trials.measure() if config.adaptive else None,
        drafter_costs=drafter_costs,
    )
