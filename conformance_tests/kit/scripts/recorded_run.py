"""`RecordedRun`: one run of a script, with each of its results held against the reference."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any, Final

import numpy as np
import pytest
from numpy.typing import NDArray

from conformance_tests.kit.judge import Judge
from conformance_tests.kit.models.checkpoints import Doubles, Model
from conformance_tests.kit.models.recipes import POISON
from conformance_tests.kit.references import oracle
from conformance_tests.kit.references.rounded_ops import error_of_one_rounding
from conformance_tests.kit.scripts import plans
from conformance_tests.kit.scripts.driver import Driver
from conformance_tests.kit.scripts.script import Part, Script, Seq, describe
from conformance_tests.kit.subject import Subject
from conformance_tests.kit.tolerances import MODEL_ERROR_FACTOR
from fd_backends.contract import NOT_FINITE, Scores, ScoreSpan, StepResult

_MIN_AVERAGED: Final = 100  # The mean of fewer errors is too much a matter of chance.

Rows = dict[tuple[str, int], list[float]]
"""A sequence's results, by whether a row was "scored" or "sampled", and by its position."""


class RecordedRun:
    """One script's results. It raises `Violation` at the first that the reference contradicts."""

    def __init__(
        self,
        subject: Subject,
        model: Model,
        script: Script,
        asked: dict[str, Any],
        options: dict[str, Any],
    ) -> None:
        self._subject = subject
        self._model = model
        self._script = script
        self._asked = asked
        self._options = options
        # Only such a model has weights that 16 bits hold, so that all its errors are the backend's.
        exact_weights = model.recipe is not None and model.recipe.stored == "bfloat16"
        exact_weights = exact_weights and not model.kv_cache_dtype
        self._measures_precision = subject.precision[0] != "float32" and exact_weights and not asked
        self._errors: list[NDArray[Any]] = []
        """[rows, top tokens, 2]: the backend's errors, and a correct implementation's."""
        self.results: list[StepResult] = []

    def run(self) -> None:
        """Load the model, run the script, and compare each step with the reference."""
        judge = self._subject.judge
        judge.scenario = f"loading the model {self._model.name}"
        driver = Driver(self._subject, self._model, self._script, **self._options)
        judge.equal(
            "ModelInfo.vocab_size", driver.info.vocab_size, self._model.config["vocab_size"]
        )
        for number, parts in enumerate(self._script, 1):
            judge.scenario = f"model {self._model.name}; {describe(self._script[:number])}"
            batch = driver.batch(parts, **self._asked)
            result = driver.step(batch, driver.greedy_plan(batch))
            scored = [part for part in parts if part.scored]
            for part, span, scores in zip(
                scored, batch.score_spans, result.span_scores, strict=True
            ):
                self._check_span(part, span, scores)
            self._check_draws(parts, result)
            if driver.info.experts and result.routed_experts is not None:
                self._check_routing(parts, result.routed_experts)
            self.results.append(result)
        driver.runner.close()
        self._check_precision()
        if not any(self._clear(p.seq, range(p.start, p.end)) for s in self._script for p in s):
            pytest.skip(
                f"in {self._subject.precision[0]}, a near-tie may route every row otherwise"
            )

    def _clear(self, seq: Seq, positions: Sequence[int]) -> Sequence[int]:
        """Those of the positions that no near-tie in a router can reach."""
        if not self._model.has_experts:
            return positions
        reads_others_keys = (
            seq.shares and seq.tokens[: seq.shared] != seq.shares.tokens[: seq.shared]
        )
        if self._is_poisoned(seq) or reads_others_keys:  # The reference cannot say where it goes.
            return []
        is_clear = self._model.routing(seq.tokens).clear_rows(
            self._subject.routing_type(self._model)
        )
        return [at for at in positions if is_clear[at]]

    def _is_poisoned(self, seq: Seq) -> bool:
        return bool(seq.tokens[0] == POISON == self._model.config["vocab_size"] - 1)

    def _check_routing(self, parts: Sequence[Part], routed: NDArray[Any]) -> None:
        judge, first = self._subject.judge, 0
        for part in parts:
            expected = self._model.routing(part.seq.tokens).ids
            shape = sum(one.end - one.start for one in parts), expected[0].size
            judge.equal("the shape of routed_experts", routed.shape, shape)
            positions = np.array(self._clear(part.seq, range(part.start, part.end)), int)
            actual = routed[first + positions - part.start].reshape(-1, *expected.shape[1:])
            about = f"the routed_experts of {part}, sorted, as [row, sparse layer, place]"
            judge.equal(about, np.sort(actual), expected[positions])
            first += part.end - part.start

    def _logits(self, seq: Seq, positions: Sequence[int], rounded_to: str | None = None) -> Doubles:
        known = self._model.logits(seq.tokens, seq.checked, rounded_to)
        if seq.checked:
            return known[[bisect.bisect_left(seq.checked, at) for at in positions]]
        return known[list(positions)]

    def _check_span(self, part: Part, span: ScoreSpan, scores: Scores[NDArray[Any]]) -> None:
        seq, first = part.seq, part.span.start
        wanted = [at for at in seq.checked if at in part.span] if seq.checked else part.span
        if not (positions := self._clear(seq, wanted)):
            return
        rows, about = [at - first for at in positions], f"the span of {part}"
        judge, limit = self._subject.judge, self._subject.limit(self._model)
        if len(rows) < len(part.span):
            judge.equal(f"the number of rows in {about}", len(scores.logprobs), len(part.span))
            scores = Scores(*(array[rows] for array in scores))
        logits, query = self._logits(seq, positions), oracle.some_rows(span.query, rows)
        ids = span.targets[rows].tolist()
        oracle.check_scores(judge, about, scores, logits, ids, query, limit, row_numbers=rows)
        if self._measures_precision:
            self._note_errors(
                scores, logits, self._logits(seq, positions, self._subject.precision[0])
            )

    def _check_draws(self, parts: Sequence[Part], result: StepResult) -> None:
        judge, limit = self._subject.judge, self._subject.limit(self._model)
        sampled, rows = _sampled(parts), []
        for row, (seq, position) in enumerate(sampled):
            if self._is_poisoned(seq):
                about = (
                    f"the greedy draw of {seq.name} at position {position}, whose logits are NaN"
                )
                judge.equal(about, int(result.token_ids[row]), NOT_FINITE)
            elif self._clear(seq, [position]):
                rows.append(row)
        if not rows:
            return
        drawn, places = result.token_ids[rows].tolist(), [sampled[row] for row in rows]
        logits = np.concatenate([self._logits(seq, [at]) for seq, at in places])
        for token, own, (seq, position) in zip(drawn, logits, places, strict=True):
            near_the_top = np.flatnonzero(own >= own.max() - 2 * limit).tolist()
            if token not in near_the_top:
                about = f"the greedy draw of {seq.name} at position {position}"
                judge.fail(about, " or ".join(map(str, near_the_top)), token)
        assert result.raw_scores is not None
        judge.equal("the number of rows in raw_scores", len(result.raw_scores[0]), len(sampled))
        scores, query = (
            Scores(*(array[rows] for array in result.raw_scores)),
            plans.query(len(rows)),
        )
        about = "the step's greedy draws"
        oracle.check_scores(judge, about, scores, logits, drawn, query, limit, row_numbers=rows)
        if self._measures_precision:
            correct = [self._logits(seq, [at], self._subject.precision[0]) for seq, at in places]
            self._note_errors(scores, logits, np.concatenate(correct))

    def _note_errors(self, scores: Scores[NDArray[Any]], exact: Doubles, correct: Doubles) -> None:
        wanted, rounded = (
            np.take_along_axis(oracle.log_softmax(logits), scores.top_ids, axis=1)
            for logits in (exact, correct)
        )
        self._errors.append(np.stack([scores.top_logprobs - wanted, rounded - wanted], 2))

    def _check_precision(self) -> None:
        if sum(errors.size // 2 for errors in self._errors) >= _MIN_AVERAGED:
            dtype, factor = self._subject.precision
            own, correct = np.sqrt(np.square(np.concatenate(self._errors)).mean(axis=(0, 1)))
            yardstick = max(correct, error_of_one_rounding(dtype))
            about = "the top logprobs of all rows"
            self._subject.judge.near_correct(
                about, own, yardstick, factor * MODEL_ERROR_FACTOR, dtype
            )

    def rows(self, seq: Seq) -> Rows:
        """Everything that was reported about each of a sequence's positions."""
        found: Rows = {}
        for parts, result in zip(self._script, self.results, strict=True):
            for part, scores in zip(
                (part for part in parts if part.scored), result.span_scores, strict=True
            ):
                if part.seq is seq:
                    found |= {
                        ("scored", at): _flat(scores, row) for row, at in enumerate(part.span)
                    }
            for row, (owner, position) in enumerate(_sampled(parts)):
                if owner is seq:
                    found["sampled", position] = _flat(result.raw_scores, row)
        return found


def check_same_rows(judge: Judge, in_parts: Rows, whole: Rows) -> None:
    """Each row of one run must have the bits that it had in a run which scored all at once."""
    for (how, position), values in in_parts.items():
        about = f"the entropy and top tokens of position {position}, {how}"
        judge.same_bits(about, values, whole["scored", position])


def _sampled(parts: Sequence[Part]) -> list[tuple[Seq, int]]:
    return [(part.seq, at) for part in parts for at in range(part.end - part.draws, part.end)]


def _flat(scores: Any, row: int) -> list[float]:
    return [scores.entropy[row], *scores.top_logprobs[row], *scores.top_ids[row]]
