import copy

import numpy as np
import pytest

from conformance_tests.kit.cases.sampling import CASES, describe, edits_of, noise, settings_of
from conformance_tests.kit.models.recipes import VOCAB_SIZE, WIDE_VOCAB_SIZE
from conformance_tests.kit.references import oracle
from conformance_tests.kit.scripts import plans
from conformance_tests.kit.scripts.script import ints
from conformance_tests.kit.tolerances import SAMPLED_VALUE
from fd_backends.contract import LogitEdits, Replacements, Scores
from fd_backends.ops import NumpyOps

SIZES = (VOCAB_SIZE, WIDE_VOCAB_SIZE)


@pytest.mark.parametrize("case", ["penalties", "masks", "padding"])
def test_edit_logits(shadow, judge, case):
    """`edit_logits` replaces, penalises, biases and masks, in that order, into a new tensor."""
    for size in SIZES:
        rows = list(CASES[case](size))
        logits = np.stack([row.logits for row in rows])
        edits = edits_of(rows, replace=False)
        replaced = LogitEdits(
            replacements=Replacements(rows=ints([1]), logits=noise(size, 99)[None]),
            bias=edits.bias,
            masks=edits.masks,
        )
        for given in (edits, replaced):
            judge.scenario = f"{len(rows)} rows of {size} logits"
            [tensor] = shadow.upload([logits])
            actual = shadow.host(shadow.ops.edit_logits(tensor, copy.deepcopy(given)))
            judge.equal("the input logits, afterwards", shadow.host(tensor), logits)
            for number, expected in enumerate(NumpyOps().edit_logits(logits, given)):
                judge.scenario = describe(rows, number) + "; row 1 is replaced" * (
                    given is replaced
                )
                judge.close("the edited logits", actual[number], expected, SAMPLED_VALUE)
                if np.array_equal(expected, logits[number]):
                    judge.same_bits("the logits of a row without edits", actual[number], expected)


@pytest.mark.parametrize("case", CASES)
def test_draw(shadow, judge, case):
    """`draw` applies temperature, min_p, top_k and top_p in order, then takes the token at u."""
    for size in SIZES:
        rows = list(CASES[case](size))
        logits, settings = (
            np.stack([row.edited() for row in rows]).astype(np.float32),
            settings_of(rows),
        )
        judge.scenario = f"{len(rows)} rows of {size} logits"
        [tensor] = shadow.upload([logits])
        ids, processed = shadow.download(shadow.ops.draw(tensor, settings, True))()
        judge.equal(
            "the ids, without keep_processed",
            shadow.host(shadow.ops.draw(tensor, settings, False)[0]),
            ids,
        )
        judge.equal("the input logits, afterwards", shadow.host(tensor), logits)
        for number, (token, expected) in enumerate(
            zip(*NumpyOps().draw(logits, settings, True), strict=True)
        ):
            judge.scenario = describe(rows, number)
            if token < 0:
                judge.equal("the failed draw", int(ids[number]), int(token))
            else:
                oracle.check_draw(
                    judge, "the drawn token", int(ids[number]), expected, rows[number].uniform
                )
                judge.close("the processed logits", processed[number], expected, SAMPLED_VALUE)


@pytest.mark.parametrize("size", SIZES)
def test_logprobs(shadow, judge, size):
    """`logprobs` gives each row's value, rank, top tokens and entropy; ties go to the lower id."""
    logits = np.stack(
        [noise(size, seed, {250: 11, 6: 11, 90: 11} if seed == 1 else None) for seed in range(7)]
    )
    logits[2, 4:] = -np.inf
    logits[3] += 128
    ids = [5, 90, 1, size - 1, -1, 0, 7]
    for top_k in (0, [1, 2, 6, 20, 3, -1, 300], size if size < 1000 else 5):
        judge.scenario = (
            f"{size} logits, top_k {top_k}; row 1 has a tie, 2 has -inf, 3 is large, 4 failed"
        )
        query = plans.query(
            7, top_k=top_k, temperature=[1, 1, 0.5, 1, 1, 1, 2], normalize=[True] * 6 + [False]
        )
        tensors = shadow.upload([logits, ints(ids)])
        actual = Scores(*shadow.download(shadow.ops.logprobs(*tensors, query))())
        judge.equal("the input logits, afterwards", shadow.host(tensors[0]), logits)
        expected = NumpyOps().logprobs(logits, ints(ids), query)
        for row in np.flatnonzero((query.top_k >= 0) & (ints(ids) >= 0)):
            for name, got, wanted in zip(Scores._fields, actual, expected, strict=True):
                columns = (row, slice(query.top_k[row])) if wanted.ndim == 2 else row
                judge.close(f"row {row}: {name}", got[columns], wanted[columns], SAMPLED_VALUE)
