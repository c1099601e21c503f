"""Models with experts. A row is compared only if no near-tie in a router can reach it."""

from dataclasses import replace

import pytest

from conformance_tests.kit.cases.mixtures import MIXTURES, with_router_of
from conformance_tests.kit.models.recipes import MOE_RECIPES
from conformance_tests.kit.scripts.play_and_shrink import play, play_briefly
from conformance_tests.kit.scripts.recorded_run import check_same_rows
from conformance_tests.kit.scripts.script import Seq, describe, prefill_then_decode
from fd_backends.contract import ModelError


@pytest.mark.parametrize("name", MOE_RECIPES)
def test_moe_family(subject, judge, name):
    """A declared architecture with experts gives transformers' logprobs and choice of experts."""
    if (architecture := MOE_RECIPES[name].architecture) not in subject.architectures:
        with judge.refusal("LLM", ModelError, architecture):
            subject.llm(subject.models[subject.family(name)])
    model = subject.model_of(subject.sparse_family(name))
    play(subject, prefill_then_decode(Seq("A", 50), Seq("B", 15)), model)


def skew(weights, config):
    """Give each token's embedding one large value, which expert 77 seeks and 20 others shun."""
    weights["model.embed_tokens.weight"][:, 0] = 8
    [router] = [weight for name, weight in weights.items() if name.endswith("gate.weight")]
    router[:, 0], router[40:60, 0], router[77, 0] = 0, -2, 0.5


@pytest.mark.size
def test_many_experts(subject):
    """With 128 experts, one may get every row and others none. No row is dropped."""
    recipe = subject.sparse_family("qwen3-moe").with_one_sparse_layer()
    sizes = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 8}
    model = subject.model_of(replace(recipe.but("128-experts", **sizes), craft=skew))
    a, b = Seq("A", 200), Seq("B", 6)
    play(subject, [[a[:198], b[:4]], [a[198], b[4]], [a[199], b[5]]], model)


@pytest.mark.size
@pytest.mark.parametrize("name", MIXTURES)
def test_published_router(subject, name):
    """A layer is right with a published model's router, and logits and biases like trained ones."""
    mixture = MIXTURES[name]
    gain = 3 if subject.precision[0] == "float32" else 1  # It magnifies rounding errors too.
    recipe = with_router_of(mixture, name, subject.sparse_family(*mixture.recipes), gain)
    a, b = Seq("A", 50), Seq("B", 6)
    play_briefly(subject, recipe, [[a[:48], b[:4]], [a[48], b[4]], [a[49]]])


def test_batch_invariance_of_experts(subject, judge):
    """With `batch_invariant` or `deterministic`, an expert's other rows change no bit of a row."""
    subject.require_invariance()
    model, a, b = subject.model_of(subject.sparse_family(*MOE_RECIPES)), Seq("A", 40), Seq("B", 150)
    whole = play(subject, [[a[:]]], model).rows(a)
    script = [[a[0]], [a[1:4]], [b[:], a[4:38]], [a[38]], [a[39]]]
    in_parts = play(subject, script, model).rows(a)
    judge.scenario = f"{describe([[a[:]]])}, against {describe(script)}"
    check_same_rows(judge, in_parts, whole)
