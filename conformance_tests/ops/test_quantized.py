"""The ops on quantized weights. Their defaults, which dequantize while loading, pass too."""

from dataclasses import replace

import numpy as np
import pytest

from conformance_tests.kit.cases.ops import noise
from conformance_tests.kit.cases.outliers import massive_rows, rows_with_a_large_inner_value
from conformance_tests.kit.scripts.script import ints
from fd_backends.contract import GGUF_TYPES, MXFP4, Feature, QuantizedFormat
from fd_backends.kernels.implementations import is_default
from fd_backends.kernels.quantized_cases import random_quantized
from fd_backends.kernels.routing import takes_format
from fd_backends.ops import NumpyOps

FORMATS = {
    "wint4": QuantizedFormat(codes="int4", group_size=32, short_scales=True),
    "wint8": QuantizedFormat(codes="int8", group_size=32),
    "w4a8": QuantizedFormat(codes="int4", group_size=32, short_scales=True, int8_activations=True),
    "w8a8": QuantizedFormat(codes="int8", group_size=32, int8_activations=True),
    "int4-zeros": QuantizedFormat(
        codes="int4", group_size=128, scale_format="float16", has_zeros=True
    ),
    "int8-zeros": QuantizedFormat(codes="int8", group_size=96, has_zeros=True),
    "fp8": QuantizedFormat(codes="fp8", group_size=128, scale_format="float32"),
    "mxfp4": MXFP4,
    "mxfp4-a8": replace(MXFP4, int8_activations=True),
    "int4-zeros-a8": QuantizedFormat(
        codes="int4", group_size=128, scale_format="float16", has_zeros=True, int8_activations=True
    ),
} | {
    codes + "-a8" * rounds: replace(QuantizedFormat.of_gguf(codes), int8_activations=rounds)
    for codes in GGUF_TYPES
    for rounds in (False, True)
}
# Between them, these two have every part of a GGUF type. `--quick` leaves the others out.
_QUICK_GGUF = ("q4_k", "q6_k")
_READING = ("quantized_embed", "quantized_linear", "quantized_logits", "apply_quantized_experts")


@pytest.fixture(
    params=[
        pytest.param(
            name, marks=[pytest.mark.size] * (one.is_gguf and one.codes not in _QUICK_GGUF)
        )
        for name, one in FORMATS.items()
    ]
)
def format(request, subject, shadow):
    chosen = FORMATS[request.param]
    if chosen.int8_activations:
        subject.require(Feature.INT8_ACTIVATIONS)
    if chosen.codes == "mxfp4" and not takes_format(shadow.ops, "mxfp4", _READING):
        pytest.skip("mxfp4 is not honoured, so such weights get int8 codes")
    if chosen.is_gguf and not takes_format(shadow.ops, chosen.codes, _READING):
        pytest.skip(f"{chosen.codes} is not honoured, so such weights get other codes or floats")
    needs_mark = chosen.has_zeros and chosen.int8_activations
    if needs_mark and not takes_format(shadow.ops, "int8_with_zeros", _READING):
        pytest.skip("int8_with_zeros is not honoured")
    return chosen


def test_round_weights(shadow, judge):
    """`round_weights` gives the definition's codes and scales, bit for bit."""
    values = noise(37, 300) * np.exp(2 * noise(300, 37).T).clip(max=500)
    values[3], values[4, 32:64], values[5] = 0, 0, values[5] * 1e-6
    for stored in ("bfloat16", "float16", "float32"):
        for format in (
            FORMATS["wint4"],
            FORMATS["wint8"],
            replace(FORMATS["wint8"], group_size=128),
        ):
            judge.scenario = f"[37, 300] in {stored}, with outliers and zeros, to {format}"
            actual, expected = (
                ops.round_weights(values.astype(stored), format) for ops in (shadow.ops, NumpyOps())
            )
            judge.equal("the scales", actual.scales.astype(np.float32), expected.scales.astype("f"))
            judge.equal("the codes", actual.codes, expected.codes)
    values[7, 40] = np.nan
    judge.scenario = "a NaN in row 7, group 1"
    scales = shadow.ops.round_weights(values, FORMATS["wint8"]).scales.astype(np.float32)
    judge.equal("the places of NaN among the scales", np.argwhere(np.isnan(scales)), ints([[7, 1]]))


def test_quantized_linear(shadow, judge, format):
    """`quantized_linear` multiplies by `(code - zero point) * scale`. A NaN stays in its row."""
    for outputs, inputs, options in (
        (75, 300, {"biased": True}),  # The last group is partly padding.
        (33, 256, {"scattered": True}),
    ):
        weight = shadow.load_quantized(
            random_quantized("linear", (outputs, inputs), format, **options)
        )
        for rows in (1, 2, 5, 35):
            judge.scenario = f"{rows} rows times [{outputs}, {inputs}], {options}, {format}"
            x = noise(rows, inputs)
            x[3:4, 70], x[9:10, 5], x[10:11] = 60, np.nan, 0
            shadow.quantized_linear(shadow.activations(x), weight)


@pytest.mark.size
@pytest.mark.parametrize("codes", ["int4", "int8"])
def test_quantized_linear_at_size(subject, shadow, judge, codes):
    """It is right at real widths and in a large step, in the groups that kernels mostly take."""
    rounds = [False, True] if subject.declares(Feature.INT8_ACTIVATIONS) else [False]
    for rows, outputs, inputs, size in (
        (3, 64, 28_672, 128),
        (17, 128, 14_336, 14_336),
        (1, 8256, 256, 64),
        (subject.sizes.step_rows, 64, 128, 64),
    ):
        for rounded in rounds:
            format = QuantizedFormat(codes=codes, group_size=size, int8_activations=rounded)
            judge.scenario = f"{rows} rows times [{outputs}, {inputs}], {format}"
            source = random_quantized("linear", (outputs, inputs), format, biased=rows == 17)
            shadow.quantized_linear(
                shadow.activations(noise(rows, inputs)), shadow.load_quantized(source)
            )


def test_quantized_embedding_and_logits(shadow, judge, format):
    """A tied embedding gives its dequantized rows, and float32 logits."""
    for shape, scattered in (((131, 72), False), ((70, 64), True), ((128, 128), False)):
        judge.scenario = f"{list(shape)}, {'scattered' if scattered else 'in order'}, {format}"
        source = random_quantized("tied_embedding", shape, format, scattered=scattered)
        weight = shadow.load_quantized(source)
        [ids] = shadow.upload([ints([0, shape[0] - 1, 17, 17, 64])])
        shadow.quantized_embed(ids, weight)
        shadow.quantized_logits(shadow.activations(noise(3, shape[1])), weight)


@pytest.mark.parametrize("codes", GGUF_TYPES)
def test_gguf_values(subject, shadow, judge, codes):
    """A weight in a GGUF type has exactly the values that the `gguf` package gives it."""
    if not takes_format(shadow.ops, codes, _READING):
        pytest.skip(f"{codes} is not honoured, so such weights get other codes or floats")
    source = random_quantized("embedding", (70, 768), QuantizedFormat.of_gguf(codes))
    [ids] = shadow.ops.upload([ints(range(70))])
    rows = shadow.ops.quantized_embed(ids, shadow.ops.load_quantized(source))
    judge.scenario = f"every row of [70, 768] in {codes}"
    expected = source.dequantized().read().astype(subject.dtype).astype(np.float32)
    judge.equal("the rows", shadow.ops.download([rows])()[0].astype(np.float32), expected)


def test_quantized_experts(shadow, judge, format):
    """Each expert has its own codes and scales, and may order its inputs in its own way."""
    for count, hidden, inner, scattered in ((7, 136, 40, False), (3, 64, 32, True)):
        first, second = (
            random_quantized("experts", shape, format, scattered=scattered)
            for shape in ((count, 2 * inner, hidden), (count, hidden, inner))
        )
        gate_up, down = map(shadow.load_quantized, (first, replace(second, is_down=True)))
        for rows in (1, 29):
            judge.scenario = (
                f"{rows} rows of {hidden}, each to 2 of {count} experts of {inner}, "
                f"{'scattered' if scattered else 'in order'}, {format}"
            )
            routing = shadow.upload(
                [ints(noise(rows, count).argsort()[:, :2]), abs(noise(rows, 2))]
            )
            x = shadow.activations(noise(rows, hidden))
            shadow.apply_quantized_experts(x, *routing, gate_up, down)


def _times(factor, rows, format):
    if not format.is_gguf:
        scales = rows.scales.astype(np.float32) * factor
        return rows._replace(scales=scales.astype(rows.scales.dtype))
    rows = rows.of_gguf(rows.codes.copy(), format.codes)
    GGUF_TYPES[format.codes].scales(rows.codes)[:] *= factor
    return rows


def test_quantized_outliers(subject, shadow, judge, format):
    """Outliers overflow no product: neither times a bare code, nor in a block's sum."""
    peak = subject.outlier_peak
    source = random_quantized("linear", (128, 256), format)
    weight = shadow.load_quantized(source)
    head = shadow.load_quantized(replace(source, role="tied_embedding"))
    for rows in (1, 6, 70):
        for about, x in massive_rows(rows, 256, peak).items():
            judge.scenario = f"{rows} rows times [128, 256], {about}, {format}"
            shadow.quantized_linear(tensor := shadow.activations(x), weight)
            shadow.quantized_logits(tensor, head)

    larger = [_times(4096, chunk, format) for chunk in source.chunks()]
    weight = shadow.load_quantized(replace(source, chunks=larger.__iter__))
    for rows in (1, 70):
        judge.scenario = f"{rows} rows times weights of up to 1,000, {format}"
        shadow.quantized_linear(shadow.activations(noise(rows, 256) / 4), weight)


def test_quantized_experts_with_outliers(subject, shadow, judge, format):
    """An expert's inner activation may be thousands of times the others."""
    sources = [
        random_quantized("experts", shape, format) for shape in [(3, 256, 128), (3, 128, 128)]
    ]
    gate_up, down = map(shadow.load_quantized, sources)
    for rows in (1, 70):
        judge.scenario = f"{rows} rows, inner values of up to {subject.outlier_peak:g}, {format}"
        x = rows_with_a_large_inner_value(
            rows, sources[0].dequantized().read(), subject.outlier_peak
        )
        routing = shadow.upload([ints([[2, 0, 1]] * rows), abs(noise(rows, 3)) / 4])
        shadow.apply_quantized_experts(shadow.activations(x), *routing, gate_up, down)


def test_quantized_weights_move(subject, shadow, judge, format):
    """A weight comes back from the host whole, with its bias, zero points and order of inputs."""
    subject.require(Feature.WEIGHT_UPDATE)

    def moved(role, shape, **options):
        weight = shadow.load_quantized(random_quantized(role, shape, format, **options))
        on_host = shadow.ops.move_quantized_weight(weight.actual, to_host=True)
        shadow.ops.release_memory()
        return weight._replace(actual=shadow.ops.move_quantized_weight(on_host, to_host=False))

    x, [ids] = shadow.activations(noise(3, 128)), shadow.upload([ints([0, 127, 17])])
    for scattered in (False, True):
        judge.scenario = f"after `move_quantized_weight` there and back; {scattered=}, {format}"
        shadow.quantized_linear(x, moved("linear", (64, 128), scattered=scattered, biased=True))
        table = moved("tied_embedding", (128, 128), scattered=scattered)
        shadow.quantized_logits(shadow.quantized_embed(ids, table), table)
        if not is_default(shadow.ops, "load_quantized"):  # Its experts are not quantized weights.
            shapes = (3, 256, 128), (3, 128, 128)
            experts = [moved("experts", shape, scattered=scattered) for shape in shapes]
            routing = shadow.upload([ints([[2, 0], [0, 1], [1, 2]]), abs(noise(3, 2))])
            shadow.apply_quantized_experts(x, *routing, *experts)
