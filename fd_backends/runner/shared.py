"""`OpsRunner`: steps, turned into calls of one device's `Ops`."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from fd_backends.contract import (
    ConfigError,
    Download,
    Floats,
    FreeMemory,
    Ints,
    LayerCache,
    LogitEdits,
    LogprobQuery,
    ModelInfo,
    ModelRunner,
    ModelSpec,
    Ops,
    SamplingPlan,
    Scores,
    ScoreSpan,
    StepBatch,
    StepResult,
    Tensor,
)
from fd_backends.models.config import read_config
from fd_backends.models.decoder import Decoder
from fd_backends.models.families import FAMILIES
from fd_backends.models.weights import load_weights
from fd_backends.runner.span_scores import SpanScores


@dataclass(slots=True)
class _Step:
    logits: Tensor | None = None
    drawn: Download | None = None
    raw_scores: Download | None = None
    processed_scores: Download | None = None
    spans: list[SpanScores] = field(default_factory=list)


class OpsRunner(ModelRunner[_Step]):
    """Runs every supported architecture on the given `Ops`, and supports `Feature.OVERLAP`.

    It is batch invariant if the ops are.
    """

    _model: Decoder
    _working_bytes: int

    def __init__(self, ops: Ops) -> None:
        self.ops = ops
        self._caches: list[LayerCache] = []
        self._last_drawn: Tensor | None = None

    @property
    def architectures(self) -> Collection[str]:
        return FAMILIES.keys()

    def load_model(self, spec: ModelSpec) -> ModelInfo:
        config = read_config(spec.config)
        limit = config.rotary.max_positions
        if spec.max_model_len is not None and spec.max_model_len > limit:
            raise ConfigError(
                f"max_model_len={spec.max_model_len} exceeds the model's {limit} positions "
                f"({config.rotary.limit_reason})"
            )
        model = self._model = Decoder(
            self.ops, config, load_weights(self.ops, config, spec), spec.block_size
        )
        # An estimate: a few float32 copies of the widest activations and of the logits.
        row_floats = 4 * config.intermediate_size + 8 * config.hidden_size
        logit_bytes = max(4 * spec.max_num_seqs * config.vocab_size, self.ops.logits_slice_bytes)
        self._working_bytes = 4 * spec.max_num_batched_tokens * row_floats + 8 * logit_bytes
        return ModelInfo(
            vocab_size=config.vocab_size,
            max_model_len=spec.max_model_len or limit,
            block_bytes=model.num_layers * self.ops.cache_block_bytes(model.cache_shape),
        )

    def free_memory(self) -> FreeMemory:
        free = self.ops.free_memory()
        return dataclasses.replace(free, num_bytes=max(0, free.num_bytes - self._working_bytes))

    def allocate_cache(self, num_blocks: int) -> None:
        shape = self._model.cache_shape
        self._caches = [
            self.ops.allocate_cache(shape, num_blocks) for _ in range(self._model.num_layers)
        ]

    def forward(self, batch: StepBatch) -> _Step:
        ops, model = self.ops, self._model
        ids, positions, sample_rows = ops.upload(
            [batch.token_ids, batch.layout.positions, batch.sample_rows]
        )
        if batch.carried is not None:
            rows, sources = ops.upload([batch.carried.rows, batch.carried.sources])
            ids = ops.carry_tokens(ids, rows, self._last_drawn, sources)
        plan = ops.plan_attention(batch.layout, model.cache_shape)
        hidden = model.forward(ids, positions, self._caches, plan)
        # Each span and the sampled rows get calls of their own: on most devices a row's bits depend
        # on the size of its matrix, and one request's scoring must not move another's results.
        return _Step(
            logits=model.logits(hidden, sample_rows) if len(batch.sample_rows) else None,
            spans=[self._score(hidden, span) for span in batch.score_spans],
        )

    def _score(self, hidden: Tensor, span: ScoreSpan) -> SpanScores:
        size = max(1, self.ops.logits_slice_bytes // (4 * self._model.config.vocab_size))
        all_rows = np.arange(span.first_row, span.first_row + len(span.targets), dtype=np.int32)
        scores = SpanScores(len(all_rows), span.query.width)
        for start in range(0, len(all_rows), size):
            part = slice(start, start + size)
            rows, targets = self.ops.upload([all_rows[part], span.targets[part]])
            query = LogprobQuery(
                temperatures=span.query.temperatures[part],
                normalize=span.query.normalize[part],
                top_k=np.full(len(all_rows[part]), span.query.width, np.int32),
                entropy=span.query.entropy,
            )
            scores.add(part, self._ask(self._model.logits(hidden, rows), targets, query))
        return scores

    def _ask(self, logits: Tensor, ids: Tensor, query: LogprobQuery) -> Download:
        return self.ops.download(self.ops.logprobs(logits, ids, query))

    def read_logits(self, step: _Step, edits: LogitEdits, rows: Ints) -> Floats:
        [wanted] = self.ops.upload([rows])
        edited = self.ops.take_rows(self.ops.edit_logits(step.logits, edits), wanted)
        return self.ops.download([edited])()[0]

    def sample(self, step: _Step, plan: SamplingPlan) -> None:
        ops, raw = self.ops, step.logits
        step.logits = None
        edited = raw if plan.edits is None else ops.edit_logits(raw, plan.edits)
        ids, processed = ops.draw(edited, plan.draw, plan.processed_query is not None)
        self._last_drawn = ids
        step.drawn = ops.download([ids])
        if plan.raw_query is not None:
            step.raw_scores = self._ask(raw, ids, plan.raw_query)
        if plan.processed_query is not None:
            step.processed_scores = self._ask(processed, ids, plan.processed_query)

    def collect(self, step: _Step) -> StepResult:
        if step.drawn is None:  # Nothing else may depend on the forward pass, so wait for it here.
            step.drawn = self.ops.download(self.ops.upload([np.empty(0, np.int32)]))
        return StepResult(
            token_ids=step.drawn()[0],
            raw_scores=Scores(*step.raw_scores()) if step.raw_scores else None,
            processed_scores=Scores(*step.processed_scores()) if step.processed_scores else None,
            span_scores=tuple(span.wait() for span in step.spans),
        )

    def close(self) -> None:
        self._caches = []
        self._last_drawn = None
        if hasattr(self, "_model"):
            del self._model
        self.ops.close()
