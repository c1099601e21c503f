"""`Driver`: one loaded runner, called as the engine calls it, with the calling rules checked."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from conformance_tests.kit.models.checkpoints import Model
from conformance_tests.kit.scripts import plans
from conformance_tests.kit.scripts.script import Blocks, Part, Script, blocks_needed, ints
from conformance_tests.kit.scripts.state_slots import StateBook, slots_needed
from conformance_tests.kit.subject import Subject
from fd_backends.contract import (
    ModelRunner,
    ModelSpec,
    SamplingPlan,
    ScoreSpan,
    StepBatch,
    StepResult,
)

_WRITTEN_INPUT: Final = (
    "The arrays of a batch and a plan belong to the engine. Copy one to change it."
)
_REUSED_OUTPUT: Final = (
    "The runner returns an output buffer that it uses again. Return new arrays from `collect` and "
    "from `Ops.download`, or set `ModelRunner.reuses_output_buffers`."
)


def _asked_of_rows(asked: dict[str, Any], first: int, rows: int) -> dict[str, Any]:
    return {
        name: np.resize(value, first + rows)[first:] if isinstance(value, list) else value
        for name, value in asked.items()
    }


class Driver:
    """A loaded runner, and the cache blocks and state slots of the sequences that it is given."""

    def __init__(
        self,
        subject: Subject,
        model: Model,
        script: Script = (),
        *,
        block_size: int | None = None,
        num_blocks: int | None = None,
        warm_up: bool = True,
        runner: ModelRunner[Any] | None = None,
    ) -> None:
        """The runner is told bounds that just fit `script`. Beyond its limits, the check skips."""
        self._judge, self._watch_graphs = subject.judge, subject.watch_graphs
        block_size = block_size or subject.block_size
        if num_blocks is None:
            usual = -(-1024 // block_size) + 2 if model.real else subject.num_blocks
            usual = subject.capped("max_cache_slots", usual * block_size) // block_size
            num_blocks = max(usual, blocks_needed(script, block_size))
        needs = {
            "max_model_len": (64, [part.seq.length for step in script for part in step]),
            "max_num_batched_tokens": (64, [sum(p.end - p.start for p in step) for step in script]),
            "max_num_seqs": (16, [len(step) for step in script]),
        }
        bounds: dict[str, Any] = {
            name: max([subject.capped(name, least), *sizes])
            for name, (least, sizes) in needs.items()
        }
        self._skip_beyond_limits = partial(subject.skip_beyond_limits, model.config)
        self._skip_beyond_limits(max_cache_slots=num_blocks * block_size, **bounds)
        self.runner = runner or subject.runner()
        self.info = self.runner.load_model(
            ModelSpec(
                folder=model.folder,
                config=model.config,
                block_size=block_size,
                quantization=model.quantization,
                kv_cache_dtype=model.kv_cache_dtype,
                **bounds,
            )
        )
        self.runner.free_memory()  # As the engine does.
        self.runner.allocate_cache(num_blocks)
        self._states = None
        if self.info.state_bytes:
            self.runner.allocate_states(num_slots := slots_needed(script))
            self._states = StateBook(script, num_slots)
        if warm_up:
            self.runner.warm_up()
        self._blocks = Blocks(block_size, num_blocks, script, self.info.max_model_len)
        self._watched: list[tuple[str, NDArray[Any], bytes, str]] = []

    def batch(self, parts: Sequence[Part], **asked: Any) -> StepBatch:
        """Make a step of these parts. `asked` sets the spans' queries; a list repeats over rows."""
        layout = self._blocks.layout(parts)
        self._skip_beyond_limits(
            max_num_seqs=len(parts), max_num_batched_tokens=len(layout.positions)
        )
        starts = layout.query_starts.tolist()
        return StepBatch(
            token_ids=ints(
                [token for part in parts for token in part.seq.tokens[part.start : part.end]]
            ),
            layout=layout,
            states=self._states.slots(parts) if self._states else None,
            sample_rows=ints(
                [
                    row
                    for part, end in zip(parts, starts[1:], strict=True)
                    for row in range(end - part.draws, end)
                ]
            ),
            score_spans=tuple(
                ScoreSpan(
                    first_row=first + part.margin,
                    targets=ints([part.seq.tokens[at + 1] for at in part.span]),
                    query=plans.query(
                        len(part.span), **_asked_of_rows(asked, first, len(part.span))
                    ),
                )
                for part, first in zip(parts, starts, strict=False)
                if part.scored
            ),
        )

    def greedy_plan(self, batch: StepBatch) -> SamplingPlan | None:
        """A plan that takes the likeliest token of each sampled row. None if no row is sampled."""
        if not (rows := len(batch.sample_rows)):
            return None
        return SamplingPlan(
            draw=plans.draw_settings(rows, self.info.vocab_size), raw_query=plans.query(rows)
        )

    def step(self, batch: StepBatch, plan: SamplingPlan | None) -> StepResult:
        """Run one step from `forward` to `collect`, and check that its inputs stay unchanged."""
        queries = [span.query for span in batch.score_spans]
        queries += filter(None, [plan.raw_query, plan.processed_query] if plan else [])
        self._skip_beyond_limits(max_logprobs=max((one.width for one in queries), default=0))
        self.watch("the batch", batch)
        self.watch("the plan", plan)
        handle = self.runner.forward(batch)
        if plan is not None:
            self.runner.sample(handle, plan)
        return self.collect(handle, batch, plan)

    def watch(self, name: str, value: Any, hint: str = _WRITTEN_INPUT) -> None:
        """The value's arrays must be unchanged after the next `collect`."""
        self._watched += [(path, a, a.tobytes(), hint) for path, a in plans.arrays_in(value, name)]

    def collect(self, handle: Any, batch: StepBatch, plan: SamplingPlan | None) -> StepResult:
        """Collect a step, and check that its result is well formed and its inputs unchanged."""
        judge, result = self._judge, self.runner.collect(handle)
        self._watch_graphs(self.runner)
        for path, array, before, hint in self._watched:
            if array.tobytes() != before:
                then = np.frombuffer(before, array.dtype)
                judge.fail(f"{path}, which nothing may write to", then, array.ravel(), hint)
        self._watched.clear()
        drawn = (np.dtype(np.int32), (len(batch.sample_rows) if plan else 0,))
        judge.equal(
            "the type and shape of token_ids",
            (result.token_ids.dtype, result.token_ids.shape),
            drawn,
        )
        judge.equal("the number of span_scores", len(result.span_scores), len(batch.score_spans))
        for kind in ("raw", "processed"):
            if getattr(plan, f"{kind}_query", None) is not None:
                judge.require(
                    getattr(result, f"{kind}_scores") is not None,
                    f"{kind}_scores",
                    "an answer to the query",
                    None,
                )
        if not self.runner.reuses_output_buffers:
            self.watch("the last step's result", result, _REUSED_OUTPUT)
        return copy.deepcopy(result)
