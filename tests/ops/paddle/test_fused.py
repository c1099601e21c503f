"""The fused calls against stand-ins, and the self-tests that guard them at start-up."""

import logging

import paddle
import pytest

from conformance_tests.kit.judge import Judge
from conformance_tests.kit.models.recipes import RECIPES
from conformance_tests.kit.references.shadow import Shadow
from conformance_tests.kit.scripts.script import Blocks, Seq
from conformance_tests.kit.tolerances import TOLERANCES
from conformance_tests.ops import test_model_ops as checks
from fd_backends.contract import (
    AttentionOptions,
    BackendUnavailableError,
    CacheShape,
    Rank,
    RunnerOptions,
)
from fd_backends.kernels import kernels_of as kernels_of_ops
from fd_backends.ops import PaddleOps
from fd_backends.ops.paddle.emulation.tensors import to_host
from fd_backends.ops.paddle.portable import ranks
from fd_backends.ops.paddle.portable.device import PaddleDevice
from fd_backends.runner import OpsRunner
from fd_backends_gpu.paddle_ops import CudaPaddleOps
from tests.levels import CI
from tests.ops.paddle import pretended_chips, work
from tests.ops.paddle.recorded_graph import RecordedGraph
from tests.ops.paddle.stand_ins import HALF, Chip, widen_missing_kernels

FUSED = {"fused_rms_norm_quant", "swiglu", "fused_rotary_position_embedding", "flash_attn_unpadded"}
PAGED = {"gpu-paddle": {"block_multihead_attention"}, "metax": {"flash_attn_kvcache"}, "xpu": set()}


def make_ops(backend, dtype=HALF, **options):
    ops = pretended_chips.make_ops(backend, RunnerOptions(dtype=dtype, **options))
    kernels_of_ops(ops).self_test()
    return ops


@pytest.mark.parametrize("recipe", ["qwen3", "glm", "qwen2"])
@pytest.mark.parametrize("block_size", [16, 64])
@pytest.mark.parametrize("backend", PAGED)
def test_fused_calls_keep_paddles_rules_and_give_the_references_logprobs(
    monkeypatch, llm_on, models, backend, block_size, recipe
):
    """Head norms; interleaved pairs in half a head; a window in one layer. Prompts are chunked."""
    chip = Chip(monkeypatch, ignores_scale=backend == "metax")
    ops, model = make_ops(backend), models[RECIPES[recipe].but("wide-heads", head_dim=64)]
    assert ops.replaced == {}
    chip.launched.clear()
    llm = llm_on(ops, model, max_num_batched_tokens=10, block_size=block_size)
    assert work.error_of(llm, model) < TOLERANCES["float32"].logprob
    paged = PAGED[backend] if block_size == 64 else set()
    assert {kernel for kernel, _ in chip.launched} == FUSED | paged
    assert (llm.engine.runner.graph_replays > 2) == (backend != "xpu")
    llm.close()
    assert all(graph.is_reset for graph in chip.graphs)


@pytest.mark.parametrize("backend", PAGED)
@pytest.mark.parametrize("recipe", ["qwen2", "mistral"])
def test_gathers_beyond_their_budget_are_cut_and_stay_right(
    monkeypatch, llm_on, models, backend, recipe
):
    Chip(monkeypatch, ignores_scale=backend == "metax")
    ops, model = make_ops(backend), models[RECIPES[recipe].but("wide-heads", head_dim=64)]
    ops.flash_gather_bytes = ops.gather_bytes = (
        12 * 2 * 64 * 8 * model.config["num_key_value_heads"]
    )
    assert work.error_of(llm_on(ops, model, block_size=64), model) < TOLERANCES["float32"].logprob


def test_a_graph_follows_a_context_across_its_sizes(monkeypatch, llm_on, models):
    """The tables widen at 64 and 128 positions, and the gather grows past 256 slots."""
    model = models[RECIPES["qwen2"].but("wide-heads", head_dim=64)]
    Chip(monkeypatch)
    for block_size in (64, 16):
        llm = llm_on(make_ops("gpu-paddle"), model, block_size=block_size, max_num_seqs=3)
        assert work.error_of(llm, model, lengths=(60, 120, 62), tokens=12) < 2e-4
        assert llm.engine.runner.graph_replays == 11


@pytest.mark.parametrize("aligns_at_end", [False, True])
def test_flash_follows_a_prefix_only_where_its_mask_does(
    monkeypatch, llm_on, models, aligns_at_end
):
    chip, model = Chip(monkeypatch, aligns_at_end=aligns_at_end), models[RECIPES["qwen3"]]
    llm = llm_on(ops := make_ops("xpu"), model, max_num_batched_tokens=16)
    assert ("for chunks: it is off by" in ops.replaced.get("attention", "")) != aligns_at_end
    chip.launched.clear()
    llm.generate([list(range(48))], work.params(max_tokens=1))
    assert chip.launched.count(("flash_attn_unpadded", HALF)) == 2 * (3 if aligns_at_end else 1)
    assert work.error_of(llm, model) < TOLERANCES["float32"].logprob


def missing(*_):
    raise RuntimeError("(NotFound) The kernel is not registered.")


def swaps_the_styles(chip, arguments, rotary=Chip.fused_rotary_position_embedding):
    arguments.use_neox_rotary_style = not arguments.use_neox_rotary_style
    return rotary(chip, arguments)


def gives_zeros(chip, arguments, attend=Chip.block_multihead_attention):
    return [attend(chip, arguments)[0] * 0]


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
        (
            "attention",
            "block_multihead_attention",
            gives_zeros,
            "it is off by",
        ),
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
    assert caplog.messages == [f"the portable {op} replaces {ops.replaced[op]}"]
    model = models[RECIPES["qwen3"]]
    assert work.error_of(llm_on(ops, model), model) < TOLERANCES["float32"].logprob


def test_a_cpu_without_avx512_never_runs_the_kernel_that_needs_it(monkeypatch):
    chip = Chip(monkeypatch)
    monkeypatch.setattr(paddle.base.core, "supports_avx512f", lambda: False)
    cause = "fused_rms_norm: Paddle's CPU kernel needs AVX-512"
    assert make_ops("xpu").replaced == {"add_rms_norm": cause}
    assert "fused_rms_norm_quant" not in dict(chip.launched)


def test_nvidias_paged_kernel_launches_where_its_scores_nearly_fill_48_kib():
    ops = pretended_chips.make_ops("gpu-paddle", RunnerOptions(dtype="float32"), emulated=True)
    shape, blocks = CacheShape(block_size=64, num_kv_heads=1, head_dim=128), [1] * 189
    cache = ops.allocate_cache(shape, 2)
    for part in cache[:2]:
        to_host(part)[:] = 1
    layout = Blocks(64, 2).layout([Seq("A", 12_050, blocks=blocks)[12_049]])
    options = AttentionOptions(num_heads=1, num_kv_heads=1, head_dim=128, scale=0.1)
    out = ops.attention(paddle.ones([1, 384]), cache, ops.plan_attention(layout, shape), options)
    assert out.numpy() == pytest.approx(1, abs=1e-4)
    assert [one.calls for one in kernels_of_ops(ops).usage() if "block_" in one.name] == [1]


def test_a_flash_kernel_that_ignores_its_scale_is_caught(monkeypatch):
    Chip(monkeypatch, ignores_scale=True)
    given_up = [one.name for one in kernels_of_ops(make_ops("xpu")).usage() if one.given_up]
    assert given_up == [
        f"flash_attn_unpadded for {kind}" for kind in ("decoding", "prompts", "chunks")
    ]


def test_a_graph_that_freezes_its_inputs_is_given_up(monkeypatch):
    Chip(monkeypatch)
    monkeypatch.setattr(PaddleDevice, "overwrite", lambda *_: None)
    ops = make_ops("gpu-paddle")
    assert ops.replaced["make_graphs"].startswith("CUDAGraph: it is off by")
    assert ops.make_graphs(None, 1, 1) is None


def test_a_value_frozen_at_capture_is_noticed(monkeypatch):
    """The stand-in for a graph must not run the ops' Python again, which would hide this."""

    class ReadsTheHost(CudaPaddleOps):
        def attend_decode(self, heads, cache, part, options):
            return super().attend_decode(heads, cache, part, options) * int(
                part.layout.positions[0]
            )

    Chip(monkeypatch)
    ops = ReadsTheHost("cpu", RunnerOptions(dtype=HALF))
    assert ops.replaced["make_graphs"].startswith("CUDAGraph: it is off by")


@pytest.mark.parametrize("still_capturing", [False, True])
def test_a_capture_that_fails_as_it_begins(monkeypatch, still_capturing):
    Chip(monkeypatch)
    monkeypatch.setattr(RecordedGraph, "capture_begin", missing)
    monkeypatch.setattr(paddle.base.core, "is_cuda_graph_capturing", lambda: still_capturing)
    if still_capturing:
        with pytest.raises(BackendUnavailableError, match="start again with enforce_eager"):
            make_ops("metax")
    else:
        assert make_ops("gpu-paddle").replaced["make_graphs"].startswith("CUDAGraph: it raised")


@CI
def test_a_custom_device_tries_its_first_capture_in_another_process(monkeypatch):
    chip = Chip(monkeypatch, ignores_scale=True)
    monkeypatch.setattr(paddle, "CustomPlace", paddle.CPUPlace)
    cause = make_ops("metax").replaced["make_graphs"]
    assert "a trial capture ended with status 1" in cause and "only supported on" in cause
    assert chip.graphs == []


@pytest.mark.parametrize("fault", [None, "collective", "other rank"])
def test_with_ranks_a_collective_is_captured_and_all_ranks_agree(monkeypatch, fault):
    chip = Chip(monkeypatch)

    def all_reduce(x, use_calc_stream):
        if x.shape == [1, 1]:  # The ranks' failures.
            to_host(x)[:] += fault == "other rank"
        elif fault == "collective" and paddle.matmul.__name__ == "call":  # While capturing.
            raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(paddle.distributed.stream, "all_reduce", all_reduce)
    monkeypatch.setattr(ranks, "join", lambda *_: None)
    options = RunnerOptions(dtype=HALF, rank=Rank(size=2))
    ops = OpsRunner(CudaPaddleOps("cpu", options), options).ops
    cause = {None: "", "collective": "it raised", "other rank": "another rank had to give it up"}
    assert cause[fault] in ops.replaced.get("make_graphs", "")
    assert (
        ops.make_graphs(CacheShape(block_size=64, num_kv_heads=1, head_dim=64), 1, 1) is None
    ) == bool(fault)
    assert len(chip.graphs) == {None: 4, "collective": 3, "other rank": 2}[fault]


def test_on_a_device_collectives_use_the_calculation_stream(monkeypatch):
    asked, ops = [], PaddleOps("cpu", "float32")
    ops._device.is_host, x = False, paddle.ones([1, 2])
    monkeypatch.setattr(paddle.distributed.stream, "all_reduce", lambda x, **k: asked.append(k))
    monkeypatch.setattr(
        paddle.distributed.stream,
        "all_gather",
        lambda parts, x, **k: parts.append(x) or asked.append(k),
    )
    ops.all_gather(ops.all_reduce(x))
    assert asked == [{"use_calc_stream": True}] * 2


def test_enforce_eager_never_captures_even_in_a_trial(monkeypatch):
    chip = Chip(monkeypatch)
    assert make_ops("gpu-paddle", enforce_eager=True).replaced == {}
    assert chip.graphs == []


def test_a_graph_holds_only_kernels_that_can_be_captured(monkeypatch, llm_on, models, kernels_of):
    """The others copy from the host, which a replay would do from freed memory."""
    chip = Chip(monkeypatch)
    for name in ("fused_rms_norm", "swiglu", "fused_rotary_position_embedding"):
        monkeypatch.setattr(Chip, name, missing)  # The stand-ins themselves use the host.
    llm_on(make_ops("gpu-paddle", "float32"), models[RECIPES["mistral"]])
    kernels = {kernel.rstrip("_") for kernel, _ in kernels_of(chip.graphs[-1].replay)}
    assert {"scatter", "matmul", "softmax"} <= kernels
    assert not kernels & {"index_put", "take_along_axis", "put_along_axis", "arange", "set_value"}


def test_a_step_beyond_one_gather_runs_without_a_graph(monkeypatch, llm_on, model):
    Chip(monkeypatch)
    ops = make_ops("gpu-paddle")
    ops.gather_bytes = 200 * 8 * 2 * 2 * 16  # 200 slots: one row of 128, and not two.
    llm = llm_on(ops, model)
    assert work.error_of(llm, model) < TOLERANCES["float32"].logprob
    assert llm.engine.runner.graph_replays == 0


@pytest.mark.parametrize("fusing", [True, False], ids=["fused", "portable"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_real_16_bit_tensors_stay_within_the_suites_limits(
    monkeypatch, llm_on, models, dtype, fusing
):
    chip = Chip(monkeypatch)
    widen_missing_kernels(monkeypatch)
    ops, judge = pretended_chips.make_ops("xpu", RunnerOptions(dtype=dtype)), Judge()
    if not fusing:
        kernels_of_ops(ops).leave_out("add_rms_norm", "gated_silu", "rope", "attention")
    assert ops.replaced == {}
    for recipe in ("qwen3", "glm"):
        model = models[RECIPES[recipe]]
        assert 1e-4 < work.error_of(llm_on(ops, model), model) < TOLERANCES[dtype].logprob
    assert FUSED & {kernel for kernel, _ in chip.launched} == (FUSED if fusing else set())
    shadow = Shadow(ops, dtype, judge)
    for check in (checks.test_add_rms_norm, checks.test_gated_silu, checks.test_attention_long):
        check(shadow, judge)
    checks.test_rope(shadow, judge, "halves")
    for heads in ((9, 3, 64), (2, 1, 256)):
        checks.test_attention_heads(shadow, judge, *heads)
    checks.test_attention_large_scores(shadow, judge)
