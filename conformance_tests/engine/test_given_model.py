"""The family of the model that `--model` names, under the engine's own scheduling."""

import pytest

from conformance_tests.engine import test_generation
from conformance_tests.engine.test_generation import SCHEDULING
from conformance_tests.kit.models.given import with_given_model


@pytest.mark.parametrize("options", SCHEDULING.values(), ids=SCHEDULING)
def test_given_model(subject, judge, given_model, options):
    """The shrunk config of --model gives the reference's logprobs for whole requests."""
    test_generation.test_logprobs(with_given_model(subject, given_model), judge, options)
