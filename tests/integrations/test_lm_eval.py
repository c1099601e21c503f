"""Our model for lm-eval, against lm-eval's own for transformers."""

import importlib

import pytest

from tests.levels import CI

pytestmark = CI  # lm-eval is slow to import.


@pytest.fixture
def model(unpadded_model):
    return unpadded_model


@pytest.fixture
def evaluating():
    importlib.import_module("fd_backends.integrations.lm_eval")
    return importlib.import_module("tests.integrations.evaluating")


def test_scores_and_replies_are_transformers(evaluating, model):
    lm = evaluating.load("fd-backends", pretrained=model.folder, backend="cpu")
    with lm.llm:
        evaluating.assert_scores_as_transformers(lm, model.folder)


def test_long_texts_are_cut_as_transformers_model_cuts_them(evaluating, model):
    lm = evaluating.load("fd-backends", pretrained=model.folder, backend="cpu", max_model_len=17)
    reference = evaluating.load("hf", pretrained=model.folder, dtype="float32", max_length=16)
    text = "0123456789" * 5
    with lm.llm:
        for asked in ("loglikelihood_rolling", (text,)), ("loglikelihood", (text, "xyz")):
            [own], [expected] = (evaluating.ask(one, *asked) for one in (lm, reference))
            assert own == pytest.approx(expected, abs=2e-4)
