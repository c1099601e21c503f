"""The checks that are made from the table of ops: of each op that has none, and of each option."""

import dataclasses
import inspect

import pytest

from conformance_tests.kit.cases.ops import run_table_cases
from fd_backends.contract import Ops
from fd_backends.kernels.op_table import OPS, OPS_BY_OPTION

# Rows and widths: the least, those that fill no vector or tile, and more than one tile of each.
SIZES = ((1, 8), (3, 37), (260, 64), (260, 1024), (2, 4099))


def check_of(op):
    def check(shadow):
        for rows, width in SIZES:
            run_table_cases(shadow, op, rows, width)

    check.__name__ = f"test_{op}"
    check.__doc__ = f"`{op}`: {inspect.getdoc(getattr(Ops, op)).splitlines()[0]}"
    return check


for name, entry in OPS.items():
    if entry.cases and not entry.own_checks:
        globals()[f"test_{name}"] = check_of(name)


@pytest.mark.parametrize("option", OPS_BY_OPTION)
def test_option(shadow, option):
    """A call that sets an opt-in option is right, whether the backend's op takes it or a base's."""
    shadow.require_options(option)
    limits = dataclasses.replace(shadow.aim, block_sizes=(shadow.block_size,))
    for op in OPS_BY_OPTION[option]:
        if OPS[op].cases:
            run_table_cases(shadow, op, 3, 256, limits, [option])
