"""Quantized products in each range of rows for which a kernel may choose other tiles."""

from dataclasses import replace

import numpy as np
import pytest

from conformance_tests.kit.cases.ops import noise
from conformance_tests.kit.cases.outliers import massive_rows, rows_with_a_large_inner_value
from conformance_tests.kit.scripts.script import ints
from fd_backends.contract import Feature, QuantizedFormat
from fd_backends.kernels.quantized_cases import random_quantized

pytestmark = pytest.mark.size

# One in each span between two powers of two.
ROWS = (4, 7, 13, 27, 50, 100, 200, 400, 900, 1100)
# Among thousands of distinct rows, three products in bfloat16 would pass the limit by chance.
_DISTINCT_ROWS = 12
FORMATS = {
    "wint4": QuantizedFormat(codes="int4", group_size=32, short_scales=True),
    "awq": QuantizedFormat(codes="int4", group_size=128, scale_format="float16", has_zeros=True),
    "int8-rows": QuantizedFormat(codes="int8", group_size=256),
    "w8a8": QuantizedFormat(codes="int8", group_size=32, int8_activations=True),
    "fp8": QuantizedFormat(codes="fp8", group_size=128, scale_format="float32"),
}


@pytest.fixture(params=FORMATS)
def format(request, subject):
    chosen = FORMATS[request.param]
    if chosen.int8_activations:
        subject.require(Feature.INT8_ACTIVATIONS)
    return chosen


def test_quantized_linear_by_rows(subject, shadow, judge, format):
    """`quantized_linear` is right at any number of rows, with a bias and with outliers."""
    weight = shadow.load_quantized(random_quantized("linear", (128, 256), format, biased=True))
    for rows in ROWS:
        for about, x in massive_rows(rows, 256, subject.outlier_peak).items():
            judge.scenario = f"{rows} rows times [128, 256], {about}, {format}"
            shadow.quantized_linear(shadow.activations(x), weight)


def test_quantized_experts_by_rows(subject, shadow, judge, format):
    """So is `apply_quantized_experts`, with inner values that are thousands of times the others."""
    first, second = (
        random_quantized("experts", shape, format) for shape in [(4, 256, 256), (4, 256, 128)]
    )
    gate_up, down = map(shadow.load_quantized, (first, replace(second, is_down=True)))
    peak, count = subject.outlier_peak, _DISTINCT_ROWS
    x = rows_with_a_large_inner_value(count, first.dequantized().read(), peak)
    ids, weights = ints(noise(count, 4).argsort()[:, :2]), abs(noise(count, 2)) / 4
    for rows in ROWS:
        judge.scenario = f"{rows} rows to 2 of 4 experts, inner values of up to {peak:g}, {format}"
        order = np.random.default_rng(rows).integers(count, size=rows)
        routing = shadow.upload([ids[order], weights[order]])
        shadow.apply_quantized_experts(shadow.activations(x[order]), *routing, gate_up, down)
