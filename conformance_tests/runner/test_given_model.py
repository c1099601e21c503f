"""The family of the model that `--model` names, under the suite's schedules."""

import pytest

from conformance_tests.kit.models.given import with_given_model
from conformance_tests.runner import test_same_bits, test_schedules

SCHEDULES = {
    check.__name__.removeprefix("test_"): check
    for check in (
        test_schedules.test_one_sequence,
        test_schedules.test_split,
        test_schedules.test_pause,
        test_schedules.test_reorder,
        test_schedules.test_mixed_prefill_and_decode,
        test_schedules.test_preempt,
        test_schedules.test_dirty_blocks,
        test_schedules.test_rows_do_not_leak,
        test_schedules.test_shared_prefix,
        test_schedules.test_every_batch_size,
    )
}


@pytest.mark.parametrize("check", [*SCHEDULES, *test_same_bits.FOR_ANY_MODEL])
def test_given_model(subject, judge, given_model, check):
    """The config of --model, shrunk and with seeded weights, passes the checks of schedules."""
    subject = with_given_model(subject, given_model)
    if check in SCHEDULES:
        SCHEDULES[check](subject)
    else:
        test_same_bits.FOR_ANY_MODEL[check](subject, judge)
