"""Errors carry codes, so that no program has to read a message."""

import pickle

from fd_backends import errors
from fd_backends.guided.grammar import Grammar, Vocabulary
from fd_backends.guided.masks import guide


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
