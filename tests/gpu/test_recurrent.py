"""The Triton kernels of recurrent layers, interpreted: in graphs, and bit for bit."""

import numpy as np
import pytest

from conformance_tests.kit.models.recipes import RECURRENT_RECIPES
from conformance_tests.kit.scripts.script import Seq
from fd_backends.contract import Ops
from fd_backends_gpu.emulation import Interpreter
from fd_backends_gpu.ops import TritonOps
from tests.levels import CI, FULL_GPU
from tests.recurrent_steps import Player, assert_logits_are_right

THIN = RECURRENT_RECIPES["qwen3.5"].but(
    "thin",
    num_hidden_layers=2,
    layer_types=["linear_attention", "full_attention"],
    num_attention_heads=1,
    num_key_value_heads=1,
    linear_num_key_heads=1,
    linear_num_value_heads=2,
    linear_value_head_dim=12,
)
A, B, C = Seq("A", 8), Seq("B", 4), Seq("C", 3)


@pytest.fixture
def model(models):
    return models[THIN]


@CI
def test_replayed_steps_advance_each_state_once(model):
    """The second step is padded and captured. The third replays it with drafts, one rejected."""
    script = [[A[:4], B[:2]], [B[2], C[0], A[4]], [A[5:7], C[1]], [A[6], B[3], C[2]]]
    player = Player(TritonOps(Interpreter(), "float32"), model, script)
    assert_logits_are_right(player.logits(), model)
    assert player.runner.graph_replays == 4


@FULL_GPU
def test_deterministic_logits_keep_their_bits_under_any_schedule(model):
    def logits(script, **options):
        ops = TritonOps(Interpreter(), "float16", deterministic=True)
        return Player(ops, model, script, "float16", **options).logits()[A]

    whole = logits([[A[:5]]], enforce_eager=True)
    assert np.array_equal(logits([[A[0]], [B[:2], A[1:4]], [A[4], B[2]]]), whole)


@CI
def test_ops_with_graphs_and_no_stager_run_without_graphs_and_say_so(model, caplog):
    class Unstaged(TritonOps):
        make_state_stager = Ops.make_state_stager

    player = Player(Unstaged(Interpreter(), "float32"), model, [[A[0]], [A[1]]])
    assert_logits_are_right(player.logits(), model)
    assert player.runner.graph_replays == 0
    assert "Unstaged has no make_state_stager" in caplog.text
