"""Routers and experts in the configurations of published models."""

import dataclasses
from dataclasses import replace

import numpy as np
import pytest

from conformance_tests.kit.cases.mixtures import MIXTURES, biases, extreme_logits, tied_logits
from conformance_tests.kit.cases.ops import noise
from conformance_tests.kit.cases.outliers import rows_with_a_large_inner_value
from conformance_tests.kit.scripts.script import ints
from fd_backends.contract import PLAIN_EXPERTS
from fd_backends.contract.opt_in import options_set_in
from fd_backends.kernels.quantized_cases import random_quantized
from fd_backends.kernels.routing import takes_format
from fd_backends.ops.numpy import experts

each_mixture = pytest.mark.parametrize("mixture", MIXTURES.values(), ids=MIXTURES)
NARROW = 64


def router_options(shadow, mixture):
    options = mixture.router
    if mixture.has_expert_scales:
        scales = shadow.weight("parameter", 1 + noise(mixture.experts) / 4)
        options = replace(options, expert_scales=scales)
    if opted := options_set_in(options):
        shadow.require_options(*opted)
    return options


@each_mixture
def test_published_router(shadow, judge, mixture):
    """A published model's router is right at its own sizes, on one row and on over a thousand."""
    options, (about, bias), count = (
        router_options(shadow, mixture),
        next(iter(biases(mixture).items())),
        mixture.experts,
    )
    for hidden, row_counts in ((mixture.hidden, (1, 7, 67)), (NARROW, (1030,))):
        router = shadow.weight("router", 2 * hidden**-0.5 * noise(count, hidden), bias)
        for rows in row_counts:
            judge.scenario = f"{rows} rows of {hidden}, {count} experts, {about}, {mixture.router}"
            shadow.select_experts(shadow.activations(noise(rows, hidden)), router, options)


@each_mixture
def test_published_router_at_extremes(shadow, judge, mixture):
    """It is right with trained biases, with scores that saturate or underflow, and with ties."""
    options, count, top_k = router_options(shadow, mixture), mixture.experts, mixture.router.top_k

    def giving(logits, bias):
        """The router whose logits for the r-th unit vector are exactly `logits[r]`."""
        columns = np.zeros((count, mixture.hidden), np.float32)
        columns[:, : len(logits)] = np.transpose(logits)
        return shadow.weight("router", columns, bias)

    cases, units = extreme_logits(count, top_k), np.eye(16, mixture.hidden, dtype=np.float32)
    units[-1] = np.nan  # As a graph's padding row may be.
    for about, bias in biases(mixture).items():
        router = giving([*cases.values()], bias)
        for row, logits in enumerate(cases):
            judge.scenario = f"{count} experts, {logits}, {about}, {mixture.router}"
            shadow.select_experts(shadow.activations(units[row : row + 1]), router, options)
        judge.scenario = f"{count} experts, extreme rows beside NaN, {about}, {mixture.router}"
        shadow.select_experts(shadow.activations(np.tile(units, (5, 1))), router, options)

    logits, bias = tied_logits(count, top_k), np.ones(count, "f") if mixture.has_bias else None
    judge.scenario = f"{count} experts, of which more than {top_k} are equal, {mixture.router}"
    ids, _ = shadow.select_experts(shadow.activations(units[:3]), giving(logits, bias), options)
    judge.equal("the ids", shadow.host(ids), experts.select(logits, bias, mixture.router)[0])


def float_experts(shadow, mixture, shape, is_down=False):
    """Every dtype holds these weights exactly, and they are quick to make."""
    codes = np.random.default_rng(shape).integers(-127, 128, shape, np.int8)
    table = (np.arange(256).astype(np.int8) / 2 ** round(6 + np.log2(shape[2]) / 2)).astype(
        "bfloat16"
    )
    values = table[codes.view(np.uint8)]
    bias = noise(*shape[:2]) / 4 if mixture.options.expert_bias else None
    return shadow.weight("experts", values, bias), lambda: values


def quantized_experts(shadow, mixture, shape, is_down=False):
    source = random_quantized("experts", shape, mixture.format, biased=mixture.options.expert_bias)
    source = dataclasses.replace(source, is_down=is_down)
    if mixture.format.codes == "mxfp4" and not takes_format(
        shadow.ops, "mxfp4", ["apply_quantized_experts"]
    ):
        source = source.mxfp4_as_int8()  # As the runner would load it.
    return shadow.load_quantized(source), source.dequantized().read


def check_experts(subject, shadow, mixture, op, make, values_in_all):
    """A whole layer is too large, so each case keeps some of the sizes, and narrows the others."""
    count, hidden, inner = mixture.experts, mixture.hidden, mixture.inner
    top_k, given = mixture.router.top_k, [mixture.options] * (mixture.options != PLAIN_EXPERTS)
    if opted := options_set_in(mixture.options):
        shadow.require_options(*opted)
    cases = [(count, NARROW, NARROW, (1, 9, 130)), (2, hidden, NARROW, (1, 35))]
    cases.append((top_k, NARROW, inner, (1, 35)))
    if (fitting := min(count, values_in_all // (3 * hidden * inner))) > 1:
        cases.append((fitting, hidden, inner, (1, 18)))
    for number, (count, hidden, inner, row_counts) in enumerate(cases):
        gate_up, read = make(shadow, mixture, (count, 2 * inner, hidden))
        down, _ = make(shadow, mixture, (count, hidden, inner), is_down=True)
        for rows in row_counts:
            chosen = min(top_k, count)
            about = f"{rows} rows of {hidden}, each to {chosen} of {count} experts of {inner}"
            x = noise(rows, hidden)
            if number == 0 and rows == 9:
                x = rows_with_a_large_inner_value(rows, read(), subject.outlier_peak)
                about += f", with inner values of up to {subject.outlier_peak:g}"
            # A trained router has its favourites, and the last expert is one.
            favour = 2 * noise(count)
            favour[-1] = 9
            ids = np.argsort(-noise(rows, count) - favour)[:, :chosen]
            weights = np.abs(noise(rows, chosen)) / chosen
            shadow.judge.scenario = about + "".join(f", {one}" for one in given)
            routing = shadow.upload([ints(ids), weights])
            getattr(shadow, op)(shadow.activations(x), *routing, gate_up, down, *given)


@pytest.mark.size
@each_mixture
def test_published_experts(subject, shadow, mixture):
    """`apply_experts` is right with a published model's number, widths and kind of experts."""
    check_experts(
        subject, shadow, mixture, "apply_experts", float_experts, subject.sizes.expert_values
    )


@pytest.mark.size
@each_mixture
def test_published_quantized_experts(subject, shadow, mixture):
    """`apply_quantized_experts` is right with them too, in their published format."""
    op, values = "apply_quantized_experts", subject.sizes.expert_values // 4
    check_experts(subject, shadow, mixture, op, quantized_experts, values)
