"""The family of the model that `--model` names, under the engine's own scheduling."""

import pytest

from conformance_tests.engine import test_generation
from conformance_tests.kit.models.given import with_given_model

OPTIONS = {
    "plain": {},
    "chunked": {"max_num_batched_tokens": 7},
    "preempted": {"num_blocks": 6, "enable_prefix_caching": False},
}


@pytest.mark.parametrize("how", OPTIONS)
def test_given_model(subject, judge, given_model, how):
    """The shrunk config of --model gives the reference's logprobs for whole requests."""
    test_generation.test_logprobs(with_given_model(subject, given_model), judge, OPTIONS[how])
