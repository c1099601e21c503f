"""The portable gated delta rule works in chunks. Inputs on which that form is easily unstable."""

import numpy as np
import pytest

from conformance_tests.kit.scripts.script import ints
from fd_backends.contract import DeltaRuleOptions, StateSlots
from fd_backends.kernels import Limits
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
