"""Every backend rounds weights with the native kernel, where that is built."""

import sys

import numpy as np
import pytest

from fd_backends.contract import QuantizedFormat, native_rounding, rounding
from fd_backends.ops import NumpyOps, PaddleOps, TorchOps

FORMAT = QuantizedFormat(codes="int8", group_size=64)
VALUES = np.random.default_rng(1).standard_normal((9, 200)).astype("bfloat16")


@pytest.fixture(autouse=True)
def new_choice():
    native_rounding._right_variant.cache_clear()
    yield
    native_rounding._right_variant.cache_clear()


def assert_same(actual, expected):
    assert actual.codes.tobytes() == expected.codes.tobytes()
    assert actual.scales.tobytes() == expected.scales.tobytes()


@pytest.mark.parametrize(
    "make", [lambda: PaddleOps("cpu", "float32"), lambda: TorchOps("cpu", "float32")]
)
def test_the_portable_classes_give_the_definitions_bits_without_it(monkeypatch, make):
    expected = NumpyOps().round_weights(VALUES, FORMAT)
    assert native_rounding._right_variant()
    monkeypatch.setattr(rounding, "_round", lambda *_: pytest.fail("it rounded in NumPy"))
    assert_same(make().round_weights(VALUES, FORMAT), expected)


def test_without_the_module_numpy_rounds_and_a_warning_says_so_once(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "_fd_backends_cpu", None)
    for _ in range(2):
        actual = PaddleOps("cpu", "float32").round_weights(VALUES, FORMAT)
        assert_same(actual, NumpyOps().round_weights(VALUES, FORMAT))
    assert caplog.text.count("weights are rounded in NumPy") == 1
