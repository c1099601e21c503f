"""The fused calls against stand-ins, and the trials that guard them at start-up."""

import logging

import paddle
import pytest

from conformance_tests.kit.judge import Judge
from conformance_tests.kit.recipes import RECIPES
from conformance_tests.kit.shadow import Shadow
from conformance_tests.kit.tolerances import TOLERANCES
from conformance_tests.ops import test_model_ops as checks
from fd_backends.contract import RunnerOptions
from fd_backends.ops.paddle import fused
from fd_backends_gpu.paddle_ops import CudaPaddleOps
from fd_backends_metax.ops import MetaxOps
from fd_backends_xpu.ops import XpuOps
from tests.paddle_devices import work
from tests.paddle_devices.stand_ins import HALF, Chip, widen_missing_kernels

KERNELS = {"rms_norm", "swiglu", "fused_rotary_position_embedding", "flash_attn_unpadded"}


def make_ops(backend, dtype=HALF, **options):
    chosen = RunnerOptions(dtype=dtype, **options)
    if backend == "metax":
        return MetaxOps("cpu", chosen, simulated=True)
    return XpuOps("cpu", dtype) if backend == "xpu" else CudaPaddleOps("cpu", chosen)


@pytest.mark.parametrize("recipe", ["qwen3", "glm", "mistral"])
@pytest.mark.parametrize("backend", ["gpu-paddle", "metax", "xpu"])
def test_fused_calls_keep_paddles_rules_and_give_the_references_logprobs(
    monkeypatch, llm_on, models, backend, recipe
):
    """Head norms; interleaved pairs in half a head; a window. Prompts come in several chunks."""
    chip = Chip(monkeypatch, ignores_scale=backend == "metax")
    ops, model = make_ops(backend), models[RECIPES[recipe]]
    assert ops.replaced == {}
    chip.launched.clear()
    llm = llm_on(ops, model, max_num_batched_tokens=10)
    assert work.error_of(llm, model) < TOLERANCES["float32"].logprob
    assert {kernel for kernel, _ in chip.launched} == KERNELS
    assert any(graph.replays > 1 for graph in chip.graphs[1:]) == (backend != "xpu")
    llm.close()
    assert all(graph.is_reset for graph in chip.graphs)


@pytest.mark.parametrize("aligns_at_end", [False, True])
def test_flash_follows_a_prefix_only_where_its_mask_does(
    monkeypatch, llm_on, models, aligns_at_end
):
    chip, model = Chip(monkeypatch, aligns_at_end=aligns_at_end), models[RECIPES["qwen3"]]
    llm = llm_on(make_ops("xpu"), model, max_num_batched_tokens=16)
    chip.launched.clear()
    llm.generate([list(range(48))], work.params(max_tokens=1))
    assert chip.launched.count(("flash_attn_unpadded", HALF)) == 2 * (3 if aligns_at_end else 1)
    assert work.error_of(llm, model) < TOLERANCES["float32"].logprob


def missing(*_):
    raise RuntimeError("(NotFound) The kernel is not registered.")


def swaps_the_styles(chip, arguments, rotary=Chip.fused_rotary_position_embedding):
    arguments.use_neox_rotary_style = not arguments.use_neox_rotary_style
    return rotary(chip, arguments)


def drops_epsilon(chip, arguments, norm=Chip.fused_rms_norm):
    arguments.epsilon = 0.0
    return norm(chip, arguments)


@pytest.mark.parametrize(
    ("op", "call", "broken", "cause"),
    [
        ("add_rms_norm", "fused_rms_norm", drops_epsilon, "it is off by"),
        ("gated_silu", "swiglu", missing, "it raised RuntimeError: (NotFound)"),
        ("gated_silu", "swiglu", lambda _, a: a.x, "it gave the shape"),
        ("rope", "fused_rotary_position_embedding", swaps_the_styles, "it is off by"),
        ("attention", "flash_attn_unpadded", lambda _, a: [a.query * float("nan")], "it is off by"),
    ],
)
def test_a_bad_kernel_is_replaced_and_named(
    monkeypatch, caplog, llm_on, models, op, call, broken, cause
):
    Chip(monkeypatch)
    monkeypatch.setattr(Chip, call, broken)
    with caplog.at_level(logging.WARNING):
        ops = make_ops("gpu-paddle")
    assert [*ops.replaced] == [op] and ops.replaced[op].startswith(f"{call}: {cause}")
    assert caplog.messages == [f"on cpu, the portable {op} replaces {ops.replaced[op]}"]
    model = models[RECIPES["qwen3"]]
    assert work.error_of(llm_on(ops, model), model) < TOLERANCES["float32"].logprob


def test_a_cpu_without_avx512_never_runs_the_kernel_that_needs_it(monkeypatch):
    chip = Chip(monkeypatch)
    monkeypatch.setattr(paddle.base.core, "supports_avx512f", lambda: False)
    cause = "fused_rms_norm: Paddle's CPU kernel needs AVX-512"
    assert make_ops("xpu").replaced == {"add_rms_norm": cause}
    assert "rms_norm" not in dict(chip.launched)


def test_a_flash_kernel_that_ignores_its_scale_is_caught(monkeypatch):
    Chip(monkeypatch, ignores_scale=True)
    assert [*make_ops("gpu-paddle").replaced] == ["attention"]


def test_a_graph_that_freezes_its_inputs_is_given_up(monkeypatch):
    Chip(monkeypatch)
    monkeypatch.setattr(fused.PaddleOps, "_overwrite", lambda *_: None)
    ops = make_ops("metax")
    assert ops.replaced["make_graphs"].startswith("CUDAGraph: it is off by")
    assert ops.make_graphs(None, 1, 1) is None


def test_enforce_eager_never_captures_even_in_a_trial(monkeypatch):
    chip = Chip(monkeypatch)
    assert make_ops("gpu-paddle", enforce_eager=True).replaced == {}
    assert chip.graphs == []


def test_a_graph_holds_only_kernels_that_can_be_captured(monkeypatch, llm_on, models, kernels_of):
    """The others copy from the host, which a replay would do from freed memory."""
    chip = Chip(monkeypatch)
    for name in ("fused_rms_norm", "swiglu", "fused_rotary_position_embedding"):
        monkeypatch.setattr(Chip, name, missing)  # The stand-ins themselves use the host.
    llm_on(make_ops("gpu-paddle"), models[RECIPES["mistral"]])
    monkeypatch.setattr(paddle, "to_tensor", missing)
    kernels = {kernel.rstrip("_") for kernel, _ in kernels_of(chip.graphs[-1].rerun)}
    assert {"scatter", "matmul", "softmax"} <= kernels
    assert not kernels & {"index_put", "take_along_axis", "put_along_axis", "arange", "set_value"}


def test_a_step_beyond_one_gather_runs_without_a_graph(monkeypatch, llm_on, model):
    chip, ops = Chip(monkeypatch), make_ops("gpu-paddle")
    ops.gather_bytes = 200 * 8 * 2 * 2 * 16  # 200 slots: one row of 128, and not two.
    llm = llm_on(ops, model)
    replays = [graph.replays for graph in chip.graphs]
    assert work.error_of(llm, model) < TOLERANCES["float32"].logprob
    assert [graph.replays for graph in chip.graphs] == replays == [3, 1]


@pytest.mark.parametrize("fusing", [True, False], ids=["fused", "portable"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_real_16_bit_tensors_stay_within_the_suites_limits(
    monkeypatch, llm_on, models, dtype, fusing
):
    Chip(monkeypatch)
    widen_missing_kernels(monkeypatch)
    if not fusing:
        monkeypatch.setattr(fused.FusedPaddleOps.__init__, "__defaults__", ((),))
    ops, judge = make_ops("xpu", dtype), Judge()
    assert ops.replaced == {}
    for recipe in ("qwen3", "glm"):
        model = models[RECIPES[recipe]]
        assert 1e-4 < work.error_of(llm_on(ops, model), model) < TOLERANCES[dtype].logprob
    shadow = Shadow(ops, dtype, judge)
    for check in (checks.test_add_rms_norm, checks.test_gated_silu, checks.test_attention_long):
        check(shadow, judge)
    checks.test_rope(shadow, judge, "halves")
    for heads in ((9, 3, 64), (2, 1, 256)):
        checks.test_attention_heads(shadow, judge, *heads)
    checks.test_attention_large_scores(shadow, judge)
