"""Qwen3.5 and Qwen3-Next: their layers, layouts and published configs."""

import numpy as np
import pytest

from conformance_tests.kit.models.recipes import RECURRENT_RECIPES
from fd_backends.ops import NumpyOps
from tests.recurrent_steps import TOKENS, logits_in_steps


@pytest.mark.parametrize("name", RECURRENT_RECIPES)
def test_logits_are_those_of_transformers(models, name):
    model = models[RECURRENT_RECIPES[name]]
    logits, _ = logits_in_steps(NumpyOps(), model, [20, 1, 2, 1, 16])
    np.testing.assert_allclose(logits, model.logits(TOKENS[:40]), atol=2e-4)
