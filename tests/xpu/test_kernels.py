"""On XPU an unlisted kernel runs on the CPU, and no flag forbids that. So none may be launched."""

import json
from pathlib import Path
from types import SimpleNamespace

import paddle
import pytest
from paddle.base.core import _get_phi_kernel_name

from conformance_tests.kit.models.checkpoints import Model
from conformance_tests.kit.models.quantized import quantized_checkpoint
from conformance_tests.kit.models.recipes import ALL_RECIPES, MOE_RECIPES, RECIPES
from fd_backends import BackendUnavailableError, kernels
from fd_backends.ops import PaddleOps
from fd_backends_xpu import cache_writes
from fd_backends_xpu.ops import XpuOps
from tests.models.checkpoints.quantized.test_checkpoints import CHECKPOINTS
from tests.ops.paddle import work
from tests.ops.paddle.stand_ins import HALF, Chip

LISTS = json.loads(Path(__file__).with_name("xpu3_kernels.json").read_text())
LISTED = LISTS["kernels"]
# Only the rows of a quantized embedding need one of these.
NEWER = {
    (name, kind) for name, kinds in LISTS["only_in_the_newer_version"].items() for kind in kinds
}
VIEWS = {("view_dtype", "int32")}  # It launches nothing, and every device with strides has it.
FAMILIES = (
    "qwen3", "glm", "qwen2", "glm4", "gemma3", "glm4.5", "qwen2-moe", "granite-moe", "qwen3.5",
    "gpt-oss", "deepseek-v2", "gemma4", "gemma4-moe",
)  # fmt: skip
QUANTIZED = [
    ("llama", "wint4"),
    ("gptq-asym-desc-act", None),
    ("ct-fp8", None),
    ("ct-int4-moe", None),
]


def unlisted(launched, dtype):
    """Paddle looks a kernel up under its own name and under its older one."""
    known = (
        NEWER
        | VIEWS
        | {
            (name, kind)
            for old, kinds in LISTED.items()
            for name in (old, _get_phi_kernel_name(old))
            for kind in kinds
        }
    )
    return {(name.rstrip("_"), dtype if kind == HALF else kind) for name, kind in launched} - known


@pytest.fixture
def launches(llm_on, models, kernels_of):
    def of(make_ops):
        def run():
            for recipe in FAMILIES:
                ops = make_ops()
                ops.gather_bytes = 20_000  # Several groups, and several runs of rows.
                llm = llm_on(
                    ops,
                    models[ALL_RECIPES[recipe]],
                    max_num_batched_tokens=40,
                )
                results = llm.generate(work.prompts(6), work.EVERYTHING)
                assert {result.outputs[0].error for result in results} == {None}
            for name, mode in QUANTIZED:
                model = Model(name, CHECKPOINTS / name) if mode is None else models[RECIPES[name]]
                llm = llm_on(make_ops(), model, quantization=mode, max_model_len=16)
                llm.generate([[1, 2, 3], [4] * 9], work.params())
            mxfp4 = quantized_checkpoint(models[MOE_RECIPES["gpt-oss"]], "mxfp4")
            llm_on(make_ops(), mxfp4).generate([[1, 2, 3], [4] * 9], work.params())

        return kernels_of(run)

    return of


@pytest.mark.parametrize("fusing", [True, False], ids=["fused", "all replaced"])
@pytest.mark.parametrize("dtypes", [("float32",), ("bfloat16", "float16")], ids=str)
def test_every_kernel_is_in_xpu3s_list(monkeypatch, launches, dtypes, fusing):
    """The build's own list decides at start-up which fused kernels and cache writes are used."""
    lacking = {"scatter"} if dtypes != ("float32",) else set()  # It is listed in float32 alone.
    monkeypatch.setattr(
        Chip, "xpu_types", lambda _, name, __: name not in lacking and LISTED.get(name)
    )
    chip = Chip(monkeypatch)

    def make_ops():
        ops = XpuOps("cpu", "float32" if dtypes == ("float32",) else HALF)
        if not fusing:
            kernels.kernels_of(ops).leave_out("add_rms_norm", "gated_silu", "rope", "attention")
        return ops

    launched = launches(make_ops)
    assert {"matmul", "topk", "argsort", "index_select"} <= {
        name.rstrip("_") for name, _ in launched
    }
    assert bool(chip.launched) == fusing
    for dtype in dtypes:
        assert unlisted(launched + chip.launched, dtype) == set()


def test_a_kernel_that_the_build_lacks_is_given_up_without_running(monkeypatch):
    monkeypatch.setattr(Chip, "xpu_types", lambda _, name, __: LISTED.get(name))
    chip = Chip(monkeypatch)
    cause = XpuOps("cpu", HALF).replaced["add_rms_norm"]
    assert "this build has no fused_rms_norm_quant for XPU3" in cause
    assert "fused_rms_norm_quant" not in dict(chip.launched)


@pytest.mark.parametrize("name", ["fused_rms_norm_quant", "fused_rms_norm_ext", "rms_norm"])
def test_the_best_norm_that_the_build_has_is_used(monkeypatch, llm_on, model, name):
    lists = LISTED | {name: ["float32"]}
    monkeypatch.setattr(Chip, "xpu_types", lambda _, name, __: lists.get(name))
    chip, llm = Chip(monkeypatch), llm_on(XpuOps("cpu", HALF), model)
    chip.launched.clear()
    assert work.error_of(llm, model) < 2e-4
    assert {kernel for kernel, _ in chip.launched if "norm" in kernel} == {name}


def test_the_fastest_cache_write_that_is_right_is_chosen(monkeypatch):
    """The clock is the test's own: each write says how long it took."""
    clock = SimpleNamespace(now=0)

    def taking(seconds, write):
        return lambda *args: setattr(clock, "now", clock.now + seconds) or write(*args)

    right = cache_writes.WRITES["index_put"]
    writes = {
        "wrong": taking(1, lambda cache, slots, rows: right(cache, slots, rows * 2)),
        "absent": taking(1, right),
        "slow": taking(9, right),
        "quick": taking(3, right),
        "raises": taking(1, lambda *_: 1 / 0),
    }
    monkeypatch.setattr(cache_writes, "WRITES", writes)
    monkeypatch.setattr(cache_writes, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    ops = PaddleOps("cpu", "float32")
    assert cache_writes.fastest_write(ops, "absent".__ne__, small=True) is writes["quick"]
    with pytest.raises(BackendUnavailableError, match="wrong: it wrote other values"):
        cache_writes.fastest_write(ops, "wrong".__eq__, small=True)


@pytest.mark.parametrize("name", cache_writes.WRITES)
def test_each_cache_write_launches_the_kernel_of_its_name(kernels_of, name):
    cache, slots, rows = (
        paddle.zeros([4, 2, 2]),
        paddle.to_tensor([3, 1], "int32"),
        paddle.ones([2, 2, 2]),
    )
    launched = kernels_of(lambda: cache_writes.WRITES[name](cache, slots, rows))
    assert cache.numpy()[:, 0, 0].tolist() == [0, 1, 0, 1]
    assert name in [kernel.rstrip("_") for kernel, _ in launched]


def test_the_check_finds_the_portable_scatter(launches):
    assert unlisted(launches(lambda: PaddleOps("cpu", HALF)), "bfloat16") == {
        ("scatter", "bfloat16")
    }
