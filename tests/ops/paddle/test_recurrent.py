"""Recurrent layers on Paddle: how many kernels they launch, and that graphs replay them."""

import numpy as np
import paddle
import pytest

from conformance_tests.kit.models.recipes import RECURRENT_RECIPES
from conformance_tests.kit.scripts.script import Seq, ints
from fd_backends.contract import DeltaRuleOptions, RunnerOptions, StateSlots
from fd_backends.kernels import Limits
from fd_backends.kernels.case_inputs import CaseInputs
from fd_backends.ops import PaddleOps
from tests.ops.paddle.pretended_chips import make_ops
from tests.ops.paddle.stand_ins import Chip, widen_missing_kernels
from tests.recurrent_steps import Player


@pytest.fixture
def launches(kernels_of):
    """Counts the kernels of both ops, for sequences of these lengths that each keep a state."""
    ops = PaddleOps("cpu", "float32")
    make = CaseInputs(ops, 1, 32, Limits())
    sizes = {"num_key_heads": 1, "num_value_heads": 2, "key_dim": 8, "value_dim": 8}
    rule = DeltaRuleOptions(**sizes, a_log=make.parameter([0, 1]), dt_bias=make.parameter([0, 1]))
    taps = make.weight("parameter", 4 * 32)

    def count(lengths):
        starts, slots = ints(np.cumsum([0, *lengths])), ints(range(len(lengths)))
        write = np.full(starts[-1], -1, np.int32)
        write[starts[1:] - 1] = slots
        plan = ops.plan_states(starts, StateSlots(read=slots, write=write))
        states = [ops.allocate_states(shape, len(slots)) for shape in ((3, 32), rule.state_shape)]
        x, gates = paddle.ones([len(write), 32]), paddle.ones([len(write), 4])

        def run():
            qkv = ops.causal_conv(x, taps, states[0], plan)
            ops.gated_delta_rule(qkv, gates, states[1], plan, rule)

        return len(kernels_of(run))

    return count


def test_the_kernels_of_a_decode_step_do_not_grow_with_the_batch(launches):
    assert 20 < launches([1]) == launches([1] * 64) < 100


def test_a_prefill_launches_kernels_for_each_64_tokens_and_not_for_each_sequence(launches):
    assert 0 < launches([128 + 640]) - launches([128]) <= 10 * 9
    assert launches([128, 1]) == launches([128] * 4 + [1] * 20)


@pytest.mark.parametrize("backend", ["metax", "gpu-paddle"])
def test_replayed_steps_give_the_bits_of_steps_without_graphs(monkeypatch, models, backend):
    Chip(monkeypatch, ignores_scale=backend == "metax")
    widen_missing_kernels(monkeypatch)
    model = models[RECURRENT_RECIPES["qwen3.5"]]
    a, b, c = (Seq(name, 9) for name in "ABC")
    script = [[a[:5], b[:2], c[:3]], [a[5], b[2], c[3]], [c[4], a[6], b[3]], [b[4], c[5], a[7]]]

    def play(**options):
        ops = make_ops(backend, RunnerOptions(dtype="bfloat16", **options))
        player = Player(ops, model, script, "bfloat16", 64, **options)
        return np.concatenate([*player.logits().values()]), player.runner.graph_replays

    (replayed, replays), (eager, none) = play(), play(enforce_eager=True)
    assert (replays, none) == (3, 0)
    assert np.array_equal(replayed, eager)
