"""Playing a script against the reference. A failure is shrunk, and traced to its op."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from conformance_tests.kit import oracle, plans
from conformance_tests.kit.driver import Driver
from conformance_tests.kit.judge import Judge, Violation
from conformance_tests.kit.models import Model
from conformance_tests.kit.recipes import POISON
from conformance_tests.kit.script import Part, Script, Seq, describe
from conformance_tests.kit.shadow import Shadow
from conformance_tests.kit.subject import Subject
from fd_backends.contract import NOT_FINITE, Scores, StepBatch, StepResult
from fd_backends.runner import OpsRunner

_MOST_SHRINKS = 12


class Played:
    """One script's results. It raises `Violation` at the first that the reference contradicts."""

    def __init__(
        self,
        subject: Subject,
        model: Model,
        script: Script,
        asked: dict[str, Any],
        options: dict[str, Any],
    ) -> None:
        self._subject, self._model, self._script, self._asked, self._options = (
            subject,
            model,
            script,
            asked,
            options,
        )
        self.results: list[StepResult] = []

    def run(self) -> None:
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
            self._check(list(parts), batch, result)
            self.results.append(result)
        driver.runner.close()

    def _check(self, parts: list[Part], batch: StepBatch, result: StepResult) -> None:
        judge, limit = self._subject.judge, self._subject.limit(self._model)
        for part, span, scores in zip(
            (part for part in parts if part.scored),
            batch.score_spans,
            result.span_scores,
            strict=True,
        ):
            logits = self._model.logits(part.seq.tokens)[part.span]
            oracle.check_scores(
                judge,
                f"the span of {part}",
                scores,
                logits,
                span.targets.tolist(),
                span.query,
                limit,
            )
        for row, (seq, position) in enumerate(_sampled(parts)):
            token, at = (
                int(result.token_ids[row]),
                f"the greedy draw of {seq.name} at position {position}",
            )
            if seq.tokens[0] == POISON == self._model.config["vocab_size"] - 1:
                judge.equal(f"{at}, whose logits are NaN", token, NOT_FINITE)
                continue
            logits = self._model.logits(seq.tokens)[position]
            near_the_top = np.flatnonzero(logits >= logits.max() - 2 * limit).tolist()
            judge.require(token in near_the_top, at, " or ".join(map(str, near_the_top)), token)
            assert result.raw_scores is not None
            own = Scores(*(array[row : row + 1] for array in result.raw_scores))
            oracle.check_scores(judge, at, own, logits[None], [token], plans.query(1), limit)

    def rows(self, seq: Seq) -> dict[tuple[str, int], list[float]]:
        """Everything that was reported about each of a sequence's positions."""
        found: dict[tuple[str, int], list[float]] = {}
        for parts, result in zip(self._script, self.results, strict=True):
            for part, scores in zip(
                (part for part in parts if part.scored), result.span_scores, strict=True
            ):
                if part.seq is seq:
                    found |= {
                        ("scored", at): _flat(scores, row) for row, at in enumerate(part.span)
                    }
            for row, (owner, position) in enumerate(_sampled(list(parts))):
                if owner is seq:
                    found["sampled", position] = _flat(result.raw_scores, row)
        return found


def _sampled(parts: list[Part]) -> list[tuple[Seq, int]]:
    return [(part.seq, at) for part in parts for at in range(part.end - part.draws, part.end)]


def _flat(scores: Any, row: int) -> list[float]:
    return [scores.entropy[row], *scores.top_logprobs[row], *scores.top_ids[row]]


def play(
    subject: Subject,
    script: Script,
    model: Model | None = None,
    asked: dict[str, Any] | None = None,
    **options: Any,
) -> Played:
    """`asked` describes the spans' queries, and `options` are the driver's."""
    __tracebackhide__ = True
    model = model or subject.model

    def attempt(script: Script) -> tuple[Played, Violation | None]:
        played = Played(subject, model, script, asked or {}, options)
        try:
            played.run()
        except Violation as violation:
            return played, violation
        return played, None

    played, violation = attempt(script)
    if violation is None:
        return played
    script = script[: len(played.results) + 1]
    for _, seqs in zip(range(_MOST_SHRINKS), _groups(script), strict=False):
        if smaller := _without(script, seqs):
            try:
                played, still = attempt(smaller)
            except Exception:  # Another fault, which must not hide this one.
                continue
            if still:
                violation, script = still, smaller[: len(played.results) + 1]
    violation.divergence = _first_divergence(subject, model, script, options)
    raise violation


def _groups(script: Script) -> Iterator[set[Seq]]:
    """Sequences to try the script without: large groups first, and in the end one at a time."""
    seqs = list(dict.fromkeys(part.seq for step in script for part in step))
    size = len(seqs) // 2
    while size:
        yield from ({*seqs[at : at + size]} for at in range(0, len(seqs), size))
        size //= 2


def _without(script: Script, seqs: set[Seq]) -> Script:
    steps = (
        [part for part in step if part.seq not in seqs and part.seq.shares not in seqs]
        for step in script
    )
    return [step for step in steps if step]


def _first_divergence(
    subject: Subject, model: Model, script: Script, options: dict[str, Any]
) -> str:
    runner: Any = subject.runner()
    if not isinstance(runner, OpsRunner):
        return ""
    shadow: Any = Shadow(runner.ops, subject.dtype, Judge())
    runner.ops = shadow
    try:
        driver = Driver(subject, model, script, runner=runner, **options)
        for parts in script:
            runner.collect(runner.forward(driver.batch(parts)))
    except Violation as violation:
        return str(violation)
    except Exception as error:  # A runner's subclass may call more than the contract's ops.
        return f"not traced, for {error!r}"
    return (
        "none: each op of the forward pass agrees with its definition, so look at the runner, "
        "`logprobs` or `draw`"
    )
