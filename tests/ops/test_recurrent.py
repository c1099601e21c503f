"""The recurrent ops: inputs on which a chunked form is easily unstable, and declared kernels."""

import numpy as np
import pytest

from conformance_tests.kit.scripts.script import ints
from fd_backends.contract import DeltaRuleOptions, StateSlots
from fd_backends.kernels import Limits, kernel, kernels_of
from fd_backends.kernels.case_inputs import CaseInputs
from fd_backends.ops import NumpyOps, TorchOps

ROWS = 150


def delta_rule(ops, qkv, gates):
    make = CaseInputs(ops, ROWS, 1, Limits())
    sizes = {"num_key_heads": 1, "num_value_heads": 1, "key_dim": 16, "value_dim": 16}
    rule = DeltaRuleOptions(**sizes, a_log=make.parameter([2]), dt_bias=make.parameter([0]))
    plan = ops.plan_states(ints([0, ROWS]), StateSlots(read=ints([-1]), write=ints([-1] * ROWS)))
    states = ops.allocate_states(rule.state_shape, 1)
    return ops.download([ops.gated_delta_rule(*ops.upload([qkv, gates]), states, plan, rule)])()[0]


@pytest.mark.parametrize("case", ["one key throughout", "a reset before slow decays"])
def test_chunks_stay_near_the_definition(case):
    qkv = np.random.default_rng(0).standard_normal((ROWS, 48), np.float32)
    gates = np.tile(np.float32([5, -9]), (ROWS, 1))
    if case == "one key throughout":
        qkv[:, 16:32] = qkv[0, 16:32]
    else:
        gates[::64, 1] = 3000
    expected = delta_rule(NumpyOps(), qkv, gates)
    np.testing.assert_allclose(
        delta_rule(TorchOps("cpu", "float32"), qkv, gates), expected, atol=1e-5
    )


@pytest.mark.parametrize("op", ["causal_conv", "gated_delta_rule"])
@pytest.mark.parametrize("keeps_states", [True, False])
def test_a_declared_kernel_passes_its_self_test_only_if_it_keeps_its_states(op, keeps_states):
    def method(self, *args):
        if not keeps_states:
            args = *args[:2], args[2].copy(), *args[3:]
        return getattr(NumpyOps, op)(self, *args)

    class Zeroed(NumpyOps):
        def allocate_states(self, shape, num_slots):
            return np.zeros((num_slots, *shape), np.float32)

    method.__name__ = op
    [usage] = kernels_of(type("Vendor", (Zeroed,), {op: kernel("own")(method)})()).usage()
    assert usage.in_use == keeps_states, usage.given_up
