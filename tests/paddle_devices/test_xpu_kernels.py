"""On XPU an unlisted kernel runs on the CPU, and no flag forbids that. So none may be launched."""

import json
from pathlib import Path

import pytest
from paddle.base.core import _get_phi_kernel_name

from conformance_tests.kit.recipes import RECIPES
from fd_backends.ops import PaddleOps
from fd_backends_xpu.ops import XpuOps
from tests.paddle_devices import work
from tests.paddle_devices.stand_ins import HALF, Chip

LISTED = json.loads(Path(__file__).with_name("xpu3_kernels.json").read_text())["kernels"]


def unlisted(launched, dtype):
    """Paddle looks a kernel up under its own name and under its older one."""
    known = {
        (name, kind)
        for old, kinds in LISTED.items()
        for name in (old, _get_phi_kernel_name(old))
        for kind in kinds
    }
    return {(name.rstrip("_"), dtype if kind == HALF else kind) for name, kind in launched} - known


@pytest.fixture
def launches(llm_on, models, kernels_of):
    def of(make_ops):
        def run():
            for recipe in ("qwen3", "glm", "qwen2", "glm4"):
                ops = make_ops()
                ops.gather_bytes = 20_000  # Several groups, and several runs of rows.
                llm = llm_on(ops, models[RECIPES[recipe]], max_num_batched_tokens=40)
                results = llm.generate(work.prompts(6), work.EVERYTHING)
                assert {result.outputs[0].finish_reason for result in results} == {"length"}

        return kernels_of(run)

    return of


@pytest.mark.parametrize("fusing", [True, False], ids=["fused", "all replaced"])
@pytest.mark.parametrize("dtypes", [("float32",), ("bfloat16", "float16")], ids=str)
def test_every_kernel_is_in_xpu3s_list(monkeypatch, launches, dtypes, fusing):
    chip = Chip(monkeypatch)
    if not fusing:
        monkeypatch.setattr("fd_backends.ops.FusedPaddleOps.__init__.__defaults__", ((),))
    launched = launches(lambda: XpuOps("cpu", "float32" if dtypes == ("float32",) else HALF))
    assert {"matmul", "topk", "argsort", "index_put"} <= {name.rstrip("_") for name, _ in launched}
    assert bool(chip.launched) == fusing
    for dtype in dtypes:
        assert unlisted(launched + chip.launched, dtype) == set()


def test_the_check_finds_the_portable_scatter(launches):
    assert unlisted(launches(lambda: PaddleOps("cpu", HALF)), "bfloat16") == {
        ("scatter", "bfloat16")
    }
