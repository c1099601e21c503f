"""The `cpu` backend: its choice of a variant, its products, and life after a fork."""

import logging
import os
import signal
import sys

import _fd_backends_cpu as native
import numpy as np
import pytest

from conformance_tests.settings import Settings
from conformance_tests.supervisor import run_suite
from fd_backends import BackendUnavailableError, GuidedDecodingParams, SamplingParams
from fd_backends.contract import WeightSource
from fd_backends_cpu import variants
from fd_backends_cpu.ops import CpuOps
from fd_backends_cpu.plugin import CpuBackend
from tests.conformance.test_conformance_runs import assert_passed
from tests.levels import QUICK_OR_WHOLE

SAME_BITS = (
    "runner.repeatable",
    "runner.batch_invariance",
    "runner.batch_invariance_when_quantized",
)


def load(ops, values, role):
    dtype, chunks = values.dtype.name, [values].__iter__
    return ops.load_weight(
        WeightSource(name="", role=role, shape=values.shape, format=dtype, chunks=chunks)
    )


@QUICK_OR_WHOLE
@pytest.mark.parametrize("variant", native.variants()[1:])
def test_narrower_variant_conforms(monkeypatch, variant, quick):
    monkeypatch.setenv("FD_BACKENDS_CPU_VARIANT", variant)
    checks = ("ops", *SAME_BITS) if quick else ("ops", "runner")
    report = run_suite("cpu", Settings(checks=checks, quick=quick))
    assert variant in report.device
    assert_passed(report)


@pytest.mark.skipif(len(native.variants()) < 2, reason="this processor runs only the baseline")
def test_variant_that_disagrees_with_the_baseline_is_passed_over(monkeypatch, caplog):
    best, second = native.variants()[:2]
    exercise = variants._exercise
    monkeypatch.setattr(
        variants, "_exercise", lambda name: exercise(name) | ({"rope": 1} if name == best else {})
    )
    monkeypatch.setattr(
        variants, "_agrees_with_baseline", variants._agrees_with_baseline.__wrapped__
    )
    with caplog.at_level(logging.WARNING):
        assert variants.choose_variant() == second
    assert f"the {best} kernels are not used: their rope" in caplog.text


def test_variant_that_the_processor_lacks_is_an_error(monkeypatch, make_llm):
    monkeypatch.setenv("FD_BACKENDS_CPU_VARIANT", "sve9")
    with pytest.raises(BackendUnavailableError, match="sve9"):
        make_llm()


def test_without_kernels_the_probe_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "_fd_backends_cpu", None)
    monkeypatch.delitem(sys.modules, "fd_backends_cpu.variants")
    found = CpuBackend().probe()
    assert not found.devices and "C++20 compiler" in found.reason and "pip install" in found.remedy


@pytest.mark.parametrize("variant", native.variants())
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_weight_is_widened_exactly(variant, dtype):
    ops = CpuOps(variant, 2)
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(256, 256)
    weight = load(ops, values, "embedding")
    [widened] = ops.download([ops.embed(*ops.upload([np.arange(256, dtype=np.int32)]), weight)])()
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(widened, values.astype(np.float32))


@pytest.mark.parametrize("variant", native.variants())
def test_row_has_the_same_bits_in_every_tile_and_thread_count(variant):
    random = np.random.default_rng(0)
    x = random.standard_normal((70, 131), np.float32)
    values = random.standard_normal((301, 131)).astype("bfloat16")
    results = []
    for threads in (1, 2, 7):
        ops = CpuOps(variant, threads)
        weight = load(ops, values, "linear")
        results += [
            ops.download([ops.linear(*ops.upload([x[-rows:]]), weight)])()[0][-1]
            for rows in (*range(1, 27), 70)
        ]
    assert len({result.tobytes() for result in results}) == 1


def test_forked_child_gives_the_same_result(llm):
    def reply(title):
        guided = GuidedDecodingParams(json={"type": "string", "maxLength": 3, "title": title})
        params = SamplingParams(seed=1, logprobs=0, guided_decoding=guided)
        return llm.generate("a", params)[0].outputs

    expected = reply("first")
    assert reply("second") == expected
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)  # The parent's threads are gone, and waiting for one would never end.
            os._exit(int(reply("third") != expected))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_exponents_alone_are_refused_as_a_weight():
    """Their one byte would be packed as the four of a float32."""
    with pytest.raises(ValueError, match="a weight needs floats"):
        native.Device("baseline", 1).new_weight(2, 2, native.Format.float8_e8m0fnu, None)
