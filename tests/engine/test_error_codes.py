"""Errors carry codes, so that no program has to read a message."""

import pickle

import pytest

from conformance_tests.kit.models.recipes import POISON, RECIPES
from fd_backends import GuidedDecodingParams, SamplingParams, errors
from fd_backends.guided.grammar import Grammar, Vocabulary
from fd_backends.guided.masks import guide
from fd_backends.sampling import Edits, Processor


def test_each_error_class_has_a_code_of_its_own():
    kinds = [kind for kind in vars(errors).values() if isinstance(kind, type)]
    assert len({kind.code for kind in kinds}) == len(kinds) > 1


def test_a_code_that_a_plugin_sets_is_kept_between_processes():
    error = errors.EngineError("the chip is too hot")
    error.code = 507
    assert (pickle.loads(pickle.dumps(error)).code, errors.EngineError.code) == (
        507,
        "engine_failed",
    )


def failed_guide(before_failing):
    def new_matcher():
        before_failing(made)
        raise RuntimeError("a panic")

    made = guide.Guide(Grammar(engine="broken", new_matcher=new_matcher), Vocabulary([b"a"]))
    made.make_mask()
    return made


def test_a_guide_whose_matcher_raises_has_failed():
    made = failed_guide(lambda made: None)
    assert (made.error_code, made.error) == ("grammar_failed", "the grammar failed: a panic")


def test_a_guide_past_its_deadline_stays_too_slow_if_it_then_fails(monkeypatch):
    monkeypatch.setattr(guide, "MASK_SECONDS", -1)
    made = failed_guide(guide.Guide.check_deadline)
    assert made.error_code == "grammar_too_slow" and "took more than" in made.error


class Broken(Processor):
    def edits(self, sequence):
        raise RuntimeError("on purpose")


class BansAll(Processor):
    def edits(self, sequence):
        return Edits(allow=[5], ban=[5])


@pytest.mark.parametrize(
    ("prompt", "options", "code"),
    [
        ([1], {"logits_processors": [Broken()]}, "hook_failed"),
        ([1], {"logits_processors": [BansAll()]}, "all_tokens_banned"),
        ([1, POISON], {}, "logits_not_finite"),
        (
            [1],
            {
                "guided_decoding": GuidedDecodingParams(regex="abc"),
                "stop": "b",
                "enable_thinking": False,
            },
            "constraint_not_met",
        ),
        ([1], {"max_tokens": 2}, None),
    ],
)
def test_a_failed_sample_has_its_code(make_llm, models, prompt, options, code):
    llm = make_llm(models[RECIPES["llama"].with_poison()].folder)
    [output] = llm.generate([prompt], SamplingParams(**options))[0].outputs
    assert (output.error_code, output.error is None) == (code, code is None)
