import dataclasses

import msgspec
import numpy as np
import pytest
from safetensors.numpy import load_file

from conformance_tests.kit.models.kinds import each_kind
from conformance_tests.kit.scripts.lifecycle import check_updates_and_sleep
from conformance_tests.kit.scripts.script import Seq
from fd_backends import ModelError, SamplingParams
from fd_backends.contract import Feature

PARAMS = SamplingParams(max_tokens=6, seed=1, ignore_eos=True, logprobs=2, prompt_logprobs=2)


@pytest.fixture
def other(subject):
    """The same model with other values in every weight."""
    subject.require(Feature.WEIGHT_UPDATE)
    return subject.models[subject.recipe.retrained()]


def results(llm):
    """Long enough to leave blocks and scores in the prefix cache."""
    block = max(16, llm.engine.options.block_size)
    found = llm.generate([Seq("A", 2 * block + 8).tokens, Seq("B", block + 4).tokens], PARAMS)
    return msgspec.to_builtins([(result.prompt_logprobs, result.outputs) for result in found])


def test_weight_update(subject, judge, other):
    """After an update, from a folder or from arrays, results are a new engine's, bit for bit."""
    llm = subject.llm()
    before = results(llm)
    judge.scenario = "generate; update from a folder; generate the same again"
    llm.update_weights(other.folder)
    judge.equal("the results", results(llm), results(subject.llm(other)))
    judge.scenario = "then update to the first weights, as arrays that are overwritten afterwards"
    arrays = load_file(subject.model.folder / "model.safetensors")
    llm.update_weights(arrays)
    for array in arrays.values():
        array.fill(0)
    judge.equal("the results", results(llm), before)


def test_bad_update_changes_nothing(subject, judge, other):
    """An update with a missing, extra or misshapen weight is refused, and the old ones serve."""
    llm, good = subject.llm(), load_file(other.folder / "model.safetensors")
    last = "model.layers.1.mlp.down_proj.weight"
    for name, update in (
        (last, {name: array for name, array in good.items() if name != last}),
        (last, good | {last: np.ones((64, 8), np.float32)}),
        ("surprise", good | {"surprise": good[last]}),
    ):
        judge.scenario = f"an update that is right except for {name}"
        with judge.refusal("update_weights", ModelError, name):
            llm.update_weights(update)
    judge.equal("the results afterwards", results(llm), results(subject.llm()))


def test_sleep_and_wake_up(subject, judge, other):
    """Sleeping loses nothing but the cache: not even weights that came from an update."""
    llm, expected = subject.llm(), results(subject.llm(other))
    llm.update_weights(load_file(other.folder / "model.safetensors"))
    for level in (0, 1, 2):
        judge.scenario = f"update; sleep at level {level}; wake up{'; update' * (level == 2)}"
        llm.sleep(level)
        llm.wake_up()
        if level == 2:
            llm.update_weights(other.folder)
        judge.equal("the results", results(llm), expected)


@each_kind
def test_updates_and_sleep(subject, kind):
    """Each kind of weight, with all that comes with it, survives updates and each level of sleep.

    The results are then a new engine's, bit for bit.
    """
    subject.require(Feature.WEIGHT_UPDATE)
    check_updates_and_sleep(subject, kind.other_model(subject), kind.model(subject))


@pytest.mark.size
@pytest.mark.usefixtures("other")
def test_updates_and_sleep_at_size(subject):
    """Weights of tens of megabytes survive them too, and an update may change the stored type."""
    recipe = subject.recipe.one_layer("wide-mlp", intermediate_size=70_016)
    first = dataclasses.replace(recipe.reseeded(), stored="float32")
    for one in (first, recipe):
        subject.cleanup.callback(subject.models.discard, one)
    check_updates_and_sleep(subject, subject.model_of(first), subject.model_of(recipe))


@pytest.mark.size
@pytest.mark.usefixtures("other")
def test_updates_and_sleep_in_a_long_context(subject):
    """So do the tables, buffers and graphs that only a long context uses."""
    length, recipe = subject.capped("max_model_len", 1100), subject.recipe.one_layer("one")
    first, second = map(subject.model_of, (recipe.reseeded(), recipe))
    rows = subject.capped("max_num_batched_tokens", 512)
    options = {"max_model_len": length, "max_num_batched_tokens": rows}
    check_updates_and_sleep(subject, first, second, length - 4, **options)
