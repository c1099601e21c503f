"""Playing a script against the reference. A failure is shrunk, and traced to its cause."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, Final

import pytest

from conformance_tests.kit.diagnosis.experiments import first_broken_basic, simpler_recipes
from conformance_tests.kit.judge import Judge, Violation
from conformance_tests.kit.models.checkpoints import Model
from conformance_tests.kit.models.recipes import Recipe
from conformance_tests.kit.references.shadow import Shadow
from conformance_tests.kit.scripts.driver import Driver
from conformance_tests.kit.scripts.recorded_run import RecordedRun
from conformance_tests.kit.scripts.script import Script, Seq, cut_to_fit
from conformance_tests.kit.subject import Subject
from fd_backends.contract import RunnerOptions
from fd_backends.runner import OpsRunner, StaticRunner

_MAX_SHRINKS: Final = 12
_MAX_ROWS_SHRUNK: Final = 2500  # A larger script is about its size, and is slow to repeat.


def play(
    subject: Subject,
    script: Script,
    model: Model | None = None,
    asked: dict[str, Any] | None = None,
    **options: Any,
) -> RecordedRun:
    """Run a script against the reference, and return its results.

    `asked` describes the spans' queries, and `options` are the driver's. Steps that exceed the
    backend's stated limits are cut into several.
    """
    __tracebackhide__ = True
    model, limits = model or subject.model, subject.backend.capabilities.limits
    script = cut_to_fit(script, limits.max_num_batched_tokens, limits.max_num_seqs)

    def attempt(model: Model, script: Script) -> tuple[RecordedRun, Violation | None]:
        return _attempt(subject, model, script, asked=asked or {}, **options)

    played, violation = attempt(model, script)
    if violation is None:
        return played
    script = script[: len(played.results) + 1]
    is_quick = sum(part.end - part.start for step in script for part in step) <= _MAX_ROWS_SHRUNK
    for _, seqs in zip(range(_MAX_SHRINKS * is_quick), _groups(script), strict=False):
        if smaller := _without(script, seqs):
            try:
                played, still = attempt(model, smaller)
            except Exception:  # Another fault, which must not hide this one.
                continue
            if still:
                violation, script = still, smaller[: len(played.results) + 1]
    _trace_to_an_op(violation, subject, model, script, options)
    for recipe, hint in simpler_recipes(model.recipe):
        if not violation.hint and _passes(subject, subject.models[recipe], script, **options):
            violation.hint = hint
    raise violation


def find_basic_fault(subject: Subject) -> Violation | None:
    """A fault that shows in the simplest scripts. It explains most other failures too."""

    def passes(script: Script, num_blocks: int) -> bool:
        limits = subject.backend.capabilities.limits
        size = subject.block_size
        fill = [[Seq("filler", size, blocks=[block])[:].only()] for block in range(num_blocks)]
        script = cut_to_fit([*fill, *script], limits.max_num_batched_tokens, limits.max_num_seqs)
        return _passes(subject, subject.model, script, num_blocks=num_blocks)

    if (basic := first_broken_basic(subject.block_size, passes)) is None:
        return None
    found = Violation("", "", "")
    _trace_to_an_op(found, subject, subject.model, basic.script, {"num_blocks": basic.num_blocks})
    if basic.hint or not found.hint:
        found.hint = basic.hint or (
            "Even three tokens, alone in a cache of one block, get wrong logprobs. So the cause "
            "lies in the model's arithmetic or in scoring, and not in how steps are scheduled."
        )
    return found


def _attempt(
    subject: Subject, model: Model, script: Script, asked: dict[str, Any], **options: Any
) -> tuple[RecordedRun, Violation | None]:
    played = RecordedRun(subject, model, script, asked, options)
    try:
        played.run()
    except Violation as violation:
        return played, violation
    return played, None


def _passes(subject: Subject, model: Model, script: Script, **options: Any) -> bool:
    """An experiment, whose errors do not count as the check's."""
    aside = dataclasses.replace(subject, judge=Judge(subject.judge.on_progress))
    try:
        return _attempt(aside, model, script, {}, **options)[1] is None
    except (Exception, pytest.skip.Exception):
        return False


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


def _trace_to_an_op(
    violation: Violation, subject: Subject, model: Model, script: Script, options: dict[str, Any]
) -> None:
    """Replay the script beside the NumPy definition, and note the first op that differs."""
    runner: Any = subject.runner()
    if not isinstance(runner, OpsRunner):
        return
    if isinstance(runner, StaticRunner):  # Padding rows read slots that may hold anything.
        runner = OpsRunner(
            runner.ops, RunnerOptions(dtype=subject.dtype, models=subject.plugins.models)
        )
    shadow: Any = Shadow(runner.ops, subject.dtype, Judge(subject.judge.on_progress))
    runner.ops = shadow
    try:
        driver = Driver(subject, model, script, runner=runner, **options)
        for parts in script:
            shadow.judge.on_progress()
            runner.collect(runner.forward(driver.batch(parts)))
    except Violation as first:
        violation.divergence, violation.op = str(first), first.op
        violation.hint = violation.hint or first.hint
    except (Exception, pytest.skip.Exception) as error:
        # A runner's subclass may call more than the contract's ops.
        violation.divergence = f"not traced, for {error!r}"
    else:
        violation.divergence = (
            "none: each op of the forward pass agrees with its definition, so look at the runner, "
            "`logprobs` or `draw`"
        )


def ragged_script() -> Script:
    """Two sequences of odd lengths, which take turns to prefill and decode."""
    a, b = Seq("A", 69), Seq("B", 7)
    return [[a[:65], b[:5]], [b[5], a[65:68]], [a[68], b[6]]]


def play_briefly(subject: Subject, recipe: Recipe, script: Script | None = None) -> None:
    """Play a short script on one of many models, and then let the reference's weights go."""
    model, blocks = subject.model_of(recipe), subject.blocks_for(200)
    play(subject, script or ragged_script(), model, num_blocks=blocks, warm_up=False)
    model.unload()
