"""A graph of the loaded model that is wrong, or cannot be captured, costs only its speed."""

import numpy as np
import pytest

from conformance_tests.kit.models.recipes import MOE_RECIPES, RECURRENT_RECIPES
from fd_backends.ops import FlashPaddleOps, NumpyOps
from fd_backends.runner.graph_check import GraphCheck
from tests.ops.paddle import work
from tests.ops.paddle.recorded_graph import RecordedGraph
from tests.ops.paddle.stand_ins import Chip

ASKED = work.params(temperature=0, max_tokens=5, return_routed_experts=True)


def is_of_experts(call):
    """No graph of the trial at start-up holds such a call."""
    return call.name == "argsort"


def skips_the_experts(graph, end=RecordedGraph.capture_end):
    end(graph)
    graph.calls = [call for call in graph.calls if not is_of_experts(call)]


def cannot_hold_experts(graph, end=RecordedGraph.capture_end):
    end(graph)
    if any(map(is_of_experts, graph.calls)):
        raise OSError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("recipe", "fault", "cause"),
    [
        (MOE_RECIPES["qwen3-moe"], skips_the_experts, "a first replay of 2 rows is off by"),
        (RECURRENT_RECIPES["qwen3.5-moe"], skips_the_experts, "a first replay of 2 rows is off by"),
        (MOE_RECIPES["qwen3-moe"], cannot_hold_experts, "capturing a step raised OSError"),
    ],
    ids=["wrong", "wrong with states", "raises"],
)
def test_the_engine_says_so_and_goes_on_without_graphs(
    monkeypatch, llm_on, make_llm, models, caplog, recipe, fault, cause
):
    chip, model = Chip(monkeypatch), models[recipe]
    monkeypatch.setattr(RecordedGraph, "capture_end", fault)
    llm = llm_on(ops := FlashPaddleOps("cpu", "float32", graphs=True), model, max_num_seqs=2)
    actual, expected = (
        one.generate(work.prompts(2), ASKED) for one in (llm, make_llm(model.folder))
    )
    for got, wanted in zip(actual, expected, strict=True):
        assert got.outputs[0].token_ids == wanted.outputs[0].token_ids
        np.testing.assert_array_equal(
            got.outputs[0].routed_experts, wanted.outputs[0].routed_experts
        )
    assert ops.replaced["make_graphs"].startswith(cause)
    captures = len(chip.graphs)
    llm.engine.runner.release_cache()  # As an update or a sleep does.
    llm.engine.runner.allocate_cache(160)
    llm.engine.runner.warm_up()
    assert (len(chip.graphs), llm.engine.runner.graph_replays) == (captures, 0)
    assert caplog.text.count("decode steps run without graphs") == 1


def test_only_real_finite_rows_and_their_experts_are_compared():
    check, ids = GraphCheck(NumpyOps(), "float32", 1), np.arange(6).reshape(3, 2)
    eager = np.array([[1.0, 2], [np.nan, 0], [5, 5]])
    replayed = np.array([[1.0, 2], [7, 7], [np.nan, 9]])
    assert check.difference([replayed, ids], [eager, ids], 2) == ""
    assert "is off by nan" in check.difference([replayed, ids], [eager, ids], 3)
    assert "other experts" in check.difference([replayed, ids + 1], [eager, ids], 2)


def test_a_rank_gives_graphs_up_if_another_must():
    class TwoRanks(NumpyOps):
        other = 0

        def all_reduce(self, x):
            return x + self.other

    check = GraphCheck(ops := TwoRanks(), "float32", 2)
    assert (check.on_any_rank(""), check.on_any_rank("mine")) == ("", "mine")
    ops.other = 1
    assert check.on_any_rank("") == "another rank had to give them up"
