"""Backends that are broken on purpose, each by one plausible mistake.

This is an entry module, and a pytest plugin that keeps, for each of them, the checks meant for it.
"""

from fd_backends.contract import hookimpl
from tests.conformance.planted import (  # noqa: F401
    cache_type_faults,
    expert_faults,
    general_faults,
    graph_faults,
    narrow_sums,
    op_faults,
    process_faults,
    quantization_faults,
    rank_faults,
    recurrent_op_faults,
    router_faults,
    runner_faults,
    sampling_faults,
    size_faults,
    speculation_faults,
    state_faults,
    static_faults,
    update_faults,
)
from tests.conformance.planted.registry import PLANTED


@hookimpl
def fd_backends_get_backends():
    return PLANTED.values()


def pytest_collection_modifyitems(items):
    from conformance_tests.recorder import check_name

    items[:] = [
        item
        for item in items
        if check_name(item) in PLANTED[item.callspec.params["subject"][0]].caught_by
    ]
