"""The ops that only some models need. A backend that lacks one skips its checks."""

import itertools

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np
import pytest

from conformance_tests.kit.cases.ops import noise
from conformance_tests.kit.scripts.script import ints
from fd_backends.contract import ClampedSwiglu, ExpertOptions, RouterOptions

GROUPED = {"scoring": "sigmoid", "num_groups": 8, "renormalize": True, "scale": 2.5}
# Each option of a router, at odd sizes too: experts, hidden size, whether it has a bias, options.
ROUTERS = {
    "Mixtral": (8, 4096, False, RouterOptions(top_k=2, renormalize=True)),
    "Qwen2": (60, 2048, False, RouterOptions(top_k=4)),
    "Qwen2-shared": (1, 37, False, RouterOptions(scoring="sigmoid", top_k=1)),
    "Qwen3-Next": (512, 72, False, RouterOptions(top_k=10, renormalize=True)),
    "ERNIE": (64, 200, True, RouterOptions(top_k=6, renormalize=True, least_sum=0.5)),
    "GLM": (160, 72, True, RouterOptions(top_k=8, top_groups=8, **GROUPED)),
    "DeepSeek": (256, 72, True, RouterOptions(top_k=8, top_groups=4, **GROUPED)),
}


def experts(shadow, count, hidden, inner, stored="bfloat16", unused=()):
    """Both projections. Those of the unused experts are NaN."""
    made = []
    for outputs, inputs in ((2 * inner, hidden), (hidden, inner)):
        values = noise(count, outputs, inputs) * inputs**-0.5
        values[[*unused]] = np.nan
        made.append(shadow.weight("experts", values.astype(stored)))
    return made


def apply(shadow, x, ids, projections):
    weights = np.abs(noise(*ids.shape)) / ids.shape[1]
    shadow.apply_experts(shadow.activations(x), *shadow.upload([ints(ids), weights]), *projections)


def random_ids(rows, top_k, candidates):
    return np.array(candidates)[noise(rows, len(candidates)).argsort()[:, :top_k]]


@pytest.mark.parametrize("name", ROUTERS)
def test_select_experts(shadow, judge, name):
    """`select_experts` ranks by score plus bias, and weighs by the score alone, in float32."""
    count, hidden, biased, options = ROUTERS[name]
    bias = noise(count) / (count if options.scoring == "softmax" else 20) if biased else None
    router = shadow.weight("router", 2 * hidden**-0.5 * noise(count, hidden), bias)
    for rows in (1, 19):
        judge.scenario = f"{rows} rows of {hidden}, {count} experts, {options}"
        shadow.select_experts(shadow.activations(noise(rows, hidden)), router, options)


def test_select_experts_at_extremes(shadow, judge):
    """Ties go to the lowest id, large logits stay finite, and a row of NaN gets valid ids."""
    logits = np.zeros((160, 8), np.float32)  # Column r holds row r's logits, which are exact.
    logits[[31, 64, 127, 129], 1], logits[:, 2] = 1, np.arange(160) * 3 - 200
    x = np.eye(8, dtype=np.float32)[:4]
    x[3] = np.nan
    router = shadow.weight("router", logits)
    grouped = RouterOptions(scoring="sigmoid", num_groups=4, top_groups=2, top_k=3)
    for options, expected in (
        (RouterOptions(top_k=3, renormalize=True), [[0, 1, 2], [31, 64, 127]]),
        (grouped, [[0, 1, 2], [31, 127, 129]]),
    ):
        judge.scenario = f"160 equal logits; 4 equal ones on top; -200 to 277; NaN. {options}"
        ids, _ = shadow.select_experts(shadow.activations(x), router, options)
        judge.equal("the ids of the first two rows", shadow.host(ids)[:2], ints(expected))


@pytest.mark.parametrize("stored", ["float32", "bfloat16", "float16"])
def test_apply_experts(shadow, judge, stored):
    """`apply_experts` sums each row's experts by their weights. A row of NaN harms no other."""
    for count, top_k, hidden, inner in ((5, 2, 37, 11), (3, 3, 64, 72)):
        projections = experts(shadow, count, hidden, inner, stored)
        for rows in (1, 2, 29):
            judge.scenario = (
                f"{rows} rows of {hidden}, each to {top_k} of {count} {stored} experts of {inner}"
            )
            x = noise(rows, hidden)
            x[9:10] = np.nan
            apply(shadow, x, random_ids(rows, top_k, range(count)), projections)


def test_experts_with_biases_and_a_clamp(shadow, judge):
    """gpt-oss's experts are right at odd sizes, and without `down`'s bias, as on a second rank."""
    shadow.require_options("clamped_swiglu", "expert_bias")
    options = ExpertOptions(clamped_swiglu=ClampedSwiglu(limit=1.25, alpha=1.702), expert_bias=True)
    gate_up = shadow.weight("experts", noise(5, 22, 37) / 6, noise(5, 22))
    for rows, bias in itertools.product((1, 29), (noise(5, 37), None)):
        judge.scenario = f"{rows} rows of 37, one of NaN; `down` has a bias: {bias is not None}"
        down, x = shadow.weight("experts", noise(5, 37, 11) / 3, bias), noise(rows, 37)
        x[9:10] = np.nan
        apply(shadow, x, random_ids(rows, 2, range(5)), (gate_up, down, options))


def test_uneven_experts(shadow, judge):
    """Of 300 experts, some may get all rows, and those that get none are not computed."""
    unused = [0, *range(40, 60), 299]
    projections = experts(shadow, 300, 32, 16, unused=unused)
    others = [expert for expert in range(300) if expert not in (*unused, 277)]
    for rows in (1, 17, 600):
        judge.scenario = f"{rows} rows, each to expert 277 and 7 others; 22 unused experts hold NaN"
        ids = np.insert(random_ids(rows, 7, others), 3, 277, axis=1)
        apply(shadow, noise(rows, 32), ids, projections)


@pytest.mark.size
def test_experts_at_size(subject, shadow, judge):
    """`apply_experts` is right, and sums in float32, at real widths and in a large step."""
    for count, hidden, inner, rows in ((3, 2048, 768, 5), (4, 16, 8, subject.sizes.step_rows)):
        judge.scenario = f"{rows} rows of {hidden}, each to 2 of {count} experts of {inner}"
        ids = random_ids(rows, 2, range(count))
        apply(shadow, noise(rows, hidden), ids, experts(shadow, count, hidden, inner))


@pytest.mark.size
def test_select_experts_in_a_large_step(subject, shadow, judge):
    """Every row of a step of over 8,192 is routed rightly."""
    for name in ("Mixtral", "DeepSeek"):
        (count, _, biased, options), rows = ROUTERS[name], subject.sizes.step_rows
        router = shadow.weight(
            "router", noise(count, 32) / 4, noise(count) / 20 if biased else None
        )
        judge.scenario = f"{rows:,} rows of 32, {count} experts, {options}"
        shadow.select_experts(shadow.activations(noise(rows, 32)), router, options)


def test_join_columns(shadow, judge):
    """`join_columns` puts int32 tensors side by side, in their order."""
    for count, rows in ((1, 1), (94, 5)):
        judge.scenario = f"{count} tensors of [{rows}, 8]"
        parts = np.arange(count * rows * 8, dtype=np.int32).reshape(count, rows, 8)
        joined = shadow.join_columns(shadow.upload([*parts]))
        judge.equal("the result", shadow.host(joined), np.concatenate(parts, axis=1))
