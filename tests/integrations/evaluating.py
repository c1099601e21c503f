"""Comparing a model of lm-eval with its model `hf`, which runs transformers."""

import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model

PAIRS = [("the cat sat", " on the mat"), ("", "no context"), ("yes or no? ", "yes")]
UNTIL = {"until": ["\n"], "max_gen_toks": 6, "do_sample": False}


def load(name, **arguments):
    """As lm-eval's command line does it."""
    text = ",".join(f"{key}={value}" for key, value in arguments.items())
    return get_model(name).create_from_arg_string(text, {"batch_size": 1, "device": "cpu"})


def ask(lm, kind, *arguments):
    requests = [Instance(kind, {}, one, number) for number, one in enumerate(arguments)]
    return getattr(lm, kind)(requests, disable_tqdm=True)


def assert_scores_as_transformers(lm, folder):
    reference = load("hf", pretrained=folder, dtype="float32")
    scores, greedy = zip(*ask(lm, "loglikelihood", *PAIRS), strict=True)
    expected, expected_greedy = zip(*ask(reference, "loglikelihood", *PAIRS), strict=True)
    assert (scores, greedy) == (pytest.approx(expected, abs=1e-4), expected_greedy)
    whole = "loglikelihood_rolling", ("a text, scored whole",), ("another",)
    assert ask(lm, *whole) == pytest.approx(ask(reference, *whole), abs=1e-4)
    replies = "generate_until", ("the cat", UNTIL), ("yes", UNTIL)
    assert ask(lm, *replies) == ask(reference, *replies)
