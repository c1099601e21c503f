"""The Triton kernels without a GPU: interpreted for their values, and compiled for real chips."""

import json
import subprocess
import sys

import pytest
from triton import JITFunction

from conformance_tests.settings import Settings
from conformance_tests.supervisor import run_suite
from fd_backends_gpu.kernels import (
    attention,
    edits,
    experts,
    layers,
    matmul,
    quantized,
    recurrent,
    sampling,
)
from tests.conformance.test_conformance_runs import assert_passed
from tests.conftest import ROOT
from tests.gpu.compiling import SHARED_BYTES
from tests.levels import CI, FULL_GPU

# The interpreter takes hours over the whole suite. So this subset runs.
INTERPRETED = {
    "float32": (
        "ops.transfers", "ops.add_rms_norm", "ops.gated_silu", "ops.attention_is_causal",
        "ops.attention_large_scores", "ops.attention_skips_slot_minus_one",
        "ops.attention_heads[2-2-80]", "ops.edit_logits", "ops.draw[greedy]", "ops.draw[filters]",
        "ops.draw[failures]", "ops.logprobs", "runner.raw_and_processed_scores",
        "ops.select_experts[DeepSeek]", "ops.select_experts_at_extremes",
        "ops.quantized_linear[wint4]", "ops.quantized_linear[fp8]",
        "ops.quantized_experts[int8-zeros]", "ops.gated_rms_norm",
        "ops.attention_options_combine", "ops.view_cache",
        "ops.quantized_linear[mxfp4]", "ops.quantized_linear[q6_k]", "ops.quantized_experts[q5_k]",
    ),
    "float16": (
        "ops.attention_heads[9-3-64]", "ops.attention_window", "ops.rope_attention",
        "ops.deterministic_ops", "runner.overlap", "ops.select_experts[ERNIE]",
        "ops.apply_experts[bfloat16]", "ops.quantized_linear[int4-zeros]",
        "ops.quantized_embedding_and_logits[wint8]", "ops.quantized_experts[wint4]",
        "ops.causal_conv", "ops.gated_delta_rule",
        "ops.option[soft_cap]", "ops.option[sinks]", "ops.option[latent_dim]",
        "ops.option[kv_cache_dtype]", "ops.narrow_cache_out_of_range", "engine.graphs[int8-cache]",
        "runner.moe_family[gpt-oss]", "ops.option[groups_by_best]", "ops.option[expert_scales]",
        "ops.option[gate_activation]",
    ),
}  # fmt: skip


@pytest.mark.parametrize(
    "dtype", [pytest.param("float32", marks=CI), pytest.param("float16", marks=FULL_GPU)]
)
def test_kernels_pass_under_the_interpreter(dtype):
    report = run_suite("gpu", Settings(emulate=True, dtypes=(dtype,), checks=INTERPRETED[dtype]))
    assert_passed(report)
    assert {check.outcome for check in report.checks} == {"passed"}
    assert report.title == "gpu (emulated)"
    assert report.implementations[dtype]["rope_attention"] == "fd_backends_gpu.ops.TritonOps"


@FULL_GPU
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_in_every_dtype(capability, plugins):
    dtypes = plugins.backends["gpu"].capabilities.dtypes
    command = [sys.executable, "-m", "tests.gpu.compiling", "model", str(capability), *dtypes]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    built = [json.loads(line) for line in run.stdout.splitlines()]
    kernels = {
        name
        for module in (attention, edits, experts, layers, matmul, quantized, recurrent, sampling)
        for name, value in vars(module).items()
        if isinstance(value, JITFunction)
        and value.fn.__module__ == module.__name__
        and not name.startswith("_")
    }
    assert {(dtype, name) for dtype, name, _, _ in built} == {
        (dtype, name) for dtype in dtypes for name in kernels
    }
    assert {magic for _, _, magic, _ in built} == {b"\x7fELF".hex()}
    assert max(shared for *_, shared in built) <= SHARED_BYTES[capability]


@FULL_GPU
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_heads_of_256_512_and_576_fit_the_shared_memory_of_sm_90(dtype):
    command = [sys.executable, "-m", "tests.gpu.compiling", "wide", "90", dtype]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    built = [json.loads(line) for line in run.stdout.splitlines()]
    shared = [size for _, name, _, size in built if name == "attend"]
    # Eight kinds of layer, each in prefill, in decode, and in the one variant for `deterministic`.
    assert len(shared) == 8 * 3
    assert max(shared) <= SHARED_BYTES[90]


@FULL_GPU
def test_no_kernel_is_compiled_after_warm_up():
    command = [sys.executable, "-m", "tests.gpu.variants"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    usual, deterministic, *_ = cases = json.loads(run.stdout)
    assert [case["late"] for case in cases] == [[]] * 8
    assert 0 < usual["warm"] < deterministic["warm"]
