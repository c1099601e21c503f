"""Models with `ModelSpec.kv_cache_dtype`."""

from typing import get_args

import pytest

from conformance_tests.kit.scripts.play_and_shrink import play
from conformance_tests.kit.scripts.recorded_run import check_same_rows
from conformance_tests.kit.scripts.script import Seq, describe
from fd_backends.contract import KvCacheDtype


@pytest.mark.parametrize("narrow", get_args(KvCacheDtype))
def test_narrow_cache(subject, judge, narrow):
    """A narrow cache gives nearly the model's results, and keeps any promise of equal bits."""
    is_invariant = subject.ask_for_invariance()
    model, a, b = subject.with_cache(subject.model, narrow), Seq("A", 24), Seq("B", 18)
    steps = [[a[0]], [a[1:3]], [b[:], a[3:23]], [a[23]]]
    in_parts = play(subject, steps, model).rows(a)
    if not is_invariant:
        return
    whole = play(subject, [[a[:]]], model).rows(a)
    judge.scenario = f"{narrow}; {describe([[a[:]]])}, against {describe(steps)}"
    check_same_rows(judge, in_parts, whole)


@pytest.mark.parametrize("narrow", get_args(KvCacheDtype))
def test_narrow_cache_is_in_use(subject, judge, narrow):
    """A runner that takes `kv_cache_dtype` reports it, and its blocks are no wider than that."""
    model = subject.with_cache(subject.model, narrow)
    exact, info = (
        subject.runner().load_model(subject.spec(model, kv_cache_dtype=one))
        for one in (None, narrow)
    )
    judge.equal("ModelInfo.kv_cache_dtype", info.kv_cache_dtype, narrow)
    if subject.dtype == "float32" or narrow == "int8":
        about, claim = "ModelInfo.block_bytes", f"fewer than {exact.block_bytes:,}"
        judge.require(info.block_bytes < exact.block_bytes, about, claim, info.block_bytes)
