"""The three backends under `emulate`, each in a new process."""

import json
import os
import subprocess
import sys

import psutil
import pytest
from paddle.base.core import supports_avx512f

from conformance_tests.reports.markdown import to_markdown
from conformance_tests.settings import Settings
from conformance_tests.supervisor import run_suite
from fd_backends import GuidedDecodingParams, SamplingParams
from tests.conformance.test_conformance_runs import assert_passed
from tests.conftest import downloaded
from tests.levels import CI, FULL_PADDLE

pytestmark = CI

FLASH = {f"flash_attn_unpadded for {kind}" for kind in ("decoding", "prompts", "chunks")}
ATTENTION_KERNELS = {
    "xpu": FLASH,
    "gpu-paddle": {*FLASH, "block_multihead_attention"},
    "metax": {*FLASH, "flash_attn_kvcache"},
}


@pytest.fixture(autouse=True)
def on_one_core():
    """Paddle starts and joins a thread for each copy to a custom device: slow across cores."""
    process = psutil.Process()
    if not hasattr(process, "cpu_affinity"):
        yield
        return
    cores, worker = process.cpu_affinity(), int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
    process.cpu_affinity([cores[worker % len(cores)]])
    yield
    process.cpu_affinity(cores)


def python(source, *arguments):
    source = f"import gc; gc.disable()\n{source}"  # The imports take a quarter less.
    command = [sys.executable, "-c", source, *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    return json.loads(run.stdout.splitlines()[-1])


@FULL_PADDLE
@pytest.mark.parametrize(
    ("backend", "device", "name"),
    [
        ("xpu", 0, "Paddle's CPU"),
        ("gpu-paddle", 0, "Paddle's CPU"),
        ("metax", 1, "Simulated MetaX device"),
    ],
)
def test_the_whole_suite_passes(backend, device, name):
    report = run_suite(backend, Settings(emulate=True, device=device))
    assert_passed(report)
    assert (report.complete, report.title, report.device) == (True, f"{backend} (emulated)", name)
    # Paddle's CPU has SwiGLU and, with AVX-512, the norm. It lacks the rotary kernel.
    owners = report.implementations["float32"]
    assert owners["gated_silu"].endswith(".FusedPaddleOps")
    assert owners["add_rms_norm"].endswith(".FusedPaddleOps" if supports_avx512f() else "AVX-512")
    assert ".PaddleOps, in place of fused_rotary_position_embedding: it raised" in owners["rope"]
    ran = {kernel.name for kernel in report.kernels if kernel.op == "attention" and kernel.calls}
    assert ran == ATTENTION_KERNELS[backend]
    if backend != "xpu":
        [graphs] = [check for check in report.checks if "[graphs]" in check.name]
        assert graphs.outcome == "skipped" and "graphs" in report.given_up
        assert report.block_size == 64 and "graphs (not checked)" in to_markdown([report])


@pytest.mark.parametrize("backend", ATTENTION_KERNELS)
def test_the_quick_suite_passes_in_bfloat16_on_stand_ins_for_the_chips_kernels(install, backend):
    install("pretended", module="tests.ops.paddle.pretended_chips")
    report = run_suite(f"pretended-{backend}", Settings(dtypes=("bfloat16",), quick=True))
    assert_passed(report)
    assert {kernel.name for kernel in report.kernels if kernel.calls} >= ATTENTION_KERNELS[backend]


@pytest.mark.parametrize("backend", ["gpu-paddle", "metax"])
def test_a_paged_kernel_passes_at_the_sizes_of_attention(install, backend):
    install("pretended", module="tests.ops.paddle.pretended_chips")
    checks = ("ops.long_context", "ops.large_step_in_attention", "ops.large_cache")
    report = run_suite(f"pretended-{backend}", Settings(dtypes=("bfloat16",), checks=checks))
    assert_passed(report)
    [paged] = ATTENTION_KERNELS[backend] - FLASH
    assert paged in {kernel.name for kernel in report.kernels if kernel.calls}


@FULL_PADDLE
@pytest.mark.parametrize("backend", ATTENTION_KERNELS)
def test_the_whole_16_bit_suite_passes_on_stand_ins_for_the_chips_kernels(install, backend):
    install("pretended", module="tests.ops.paddle.pretended_chips")
    report = run_suite(f"pretended-{backend}", Settings())
    assert_passed(report)
    idle = {(kernel.name, kernel.dtype) for kernel in report.kernels if not kernel.calls}
    assert not report.given_up and idle <= {("batched_gemm", "float16")}
    for dtype in ("bfloat16", "float16"):
        declared = {kernel.name for kernel in report.kernels if kernel.dtype == dtype}
        assert declared >= ATTENTION_KERNELS[backend]


def test_metaxs_ops_pass_on_its_first_device():
    """Only here does CI use the simulated device. The whole suite runs on its second one."""
    settings = Settings(emulate=True, checks=("ops", "runner.pause"), quick=True)
    assert_passed(run_suite("metax", settings))


GENERATE = """
import json, sys
from fd_backends import LLM, GuidedDecodingParams, SamplingParams
from fd_backends.kernels import kernels_of
with LLM(sys.argv[1], backend=sys.argv[2], emulate=True, num_blocks=8, max_model_len=128,
         max_num_seqs=1) as llm:
    params = SamplingParams(max_tokens=60, temperature=0, logprobs=0, prompt_logprobs=0,
                            guided_decoding=GuidedDecodingParams(json=sys.argv[4]))
    [result] = llm.generate(sys.argv[3], params)
    usage = kernels_of(llm.engine.runner.ops).usage()
entries = result.prompt_logprobs[1:] + result.outputs[0].logprobs
logprobs = [[*entry.values()][0].logprob for entry in entries]
fallbacks = {one.name: one.fallbacks for one in usage if one.op == "attention" and one.calls}
print(json.dumps([result.outputs[0].text, logprobs, fallbacks]))
"""
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Rome", "Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    "backend", ["xpu", *(pytest.param(one, marks=FULL_PADDLE) for one in ("gpu-paddle", "metax"))]
)
def test_a_real_model_answers_under_a_schema(smol, make_llm, backend):
    """It agrees with `cpu`, and every call of attention goes to one of the chip's kernels."""
    prompt, guided = "The capital of France, as JSON: ", GuidedDecodingParams(json=SCHEMA)
    params = SamplingParams(
        max_tokens=60, temperature=0, logprobs=0, prompt_logprobs=0, guided_decoding=guided
    )
    [result] = make_llm(smol.folder).generate(prompt, params)
    entries = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    text, logprobs, fallbacks = python(GENERATE, smol.folder, backend, prompt, json.dumps(SCHEMA))
    assert text == result.outputs[0].text and json.loads(text) == {"city": "Paris"}
    assert logprobs == pytest.approx([next(iter(e.values())).logprob for e in entries], abs=1e-3)
    [decode] = ATTENTION_KERNELS[backend] - FLASH or {"flash_attn_unpadded for decoding"}
    assert fallbacks == {"flash_attn_unpadded for prompts": 0, decode: 0}


PLACES = """
import json, sys
from fd_backends import LLM, SamplingParams
def make(device):
    return LLM(sys.argv[1], backend="metax", emulate=True, device=device)
def reply(llm):
    return llm.generate([[1, 2, 3]], SamplingParams(max_tokens=4, seed=1))[0].outputs[0].token_ids
replies = [reply(second := make(1))]
import paddle
peaks = [paddle.device.max_memory_allocated(index) for index in (0, 1)]
replies += [reply(first := make(0)), reply(second)]
[cache, _] = second.engine._started.runner._caches
print(json.dumps([peaks, replies, str(cache.keys.place), second.engine.options.num_blocks]))
"""


def test_metax_keeps_to_its_device_beside_an_engine_on_another(model):
    peaks, replies, place, blocks = python(PLACES, model.folder)
    assert peaks[0] == 0 < peaks[1] and place == "Place(metax_gpu:1)" and blocks == 8192 // 64
    assert len(replies[0]) == 4 and replies == [replies[0]] * 3


GROWING = """
import json
from fd_backends_metax.simulation import load_simulated_device
load_simulated_device()
import numpy as np, paddle
from fd_backends.contract import AttentionOptions, BatchLayout, CacheShape
from fd_backends.ops import PaddleOps
ops, trims, empty_cache = PaddleOps("metax_gpu:0", "float32"), [], paddle.device.empty_cache
ops.gather_bytes = 1 << 20  # 512 slots.
paddle.device.empty_cache = lambda: trims.append(empty_cache())
shape = CacheShape(block_size=16, num_kv_heads=2, head_dim=128)
options = AttentionOptions(num_heads=2, num_kv_heads=2, head_dim=128, scale=0.1)
cache, [qkv] = ops.allocate_cache(shape, 32), ops.upload([np.ones((1, 768), np.float32)])
paddle.device.reset_max_memory_reserved(0)
before, blocks = paddle.device.memory_reserved(0), np.arange(32, dtype=np.int32)[None]
for last in np.arange(32, 512, 4, dtype=np.int32)[:, None]:
    layout = BatchLayout(positions=last, slot_mapping=last, seq_lens=last + 1, block_tables=blocks,
                         query_starts=np.array([0, 1], np.int32))
    ops.download([ops.attention(qkv, cache, ops.plan_attention(layout, shape), options)])()
print(json.dumps([(paddle.device.max_memory_reserved(0) - before) / ops.gather_bytes, len(trims)]))
"""


@FULL_PADDLE
def test_a_growing_context_stays_within_the_memory_set_aside_for_gathers():
    gathers, trims = python(GROWING)
    assert gathers < 12 and 0 < trims < 4


ISOLATED = """
import json, sys
touched = []
def audit(event, args):
    if event == "ctypes.dlopen" and "libcuda" in str(args[0]):
        touched.append(args[0])
sys.addaudithook(audit)
from fd_backends import LLM, GuidedDecodingParams, SamplingParams
from fd_backends.plugins import discover
from fd_backends.plugins.selection import choose_backend
def choose():
    choose_backend(discover(), sys.argv[2], emulate=True)  # It imports Paddle.
if sys.argv[3] == "paddle first":
    choose()
import torch, triton
torch.cuda._lazy_init = lambda: touched.append("CUDA")
sys.modules["triton.runtime.driver"]._create_driver = lambda: touched.append("Triton")
choose()
llm = LLM(sys.argv[1], backend=sys.argv[2], emulate=True, num_blocks=8)
params = SamplingParams(guided_decoding=GuidedDecodingParams(choice=["yes"]), enable_thinking=False)
text = llm.generate("a", params)[0].outputs[0].text
before = [*touched]
triton.runtime.driver.active, torch.cuda.init()
print(json.dumps([text, before, touched]))
"""


@FULL_PADDLE
@pytest.mark.parametrize("order", ["paddle first", "torch first"])
@pytest.mark.parametrize("backend", ["xpu", "metax"])
def test_neither_cuda_nor_a_triton_driver_is_initialised(model, backend, order):
    """The last item shows that the traps work."""
    assert python(ISOLATED, model.folder, backend, order) == ["yes", [], ["Triton", "CUDA"]]


GRANITE = """
import json, sys
from fd_backends import LLM, GuidedDecodingParams, SamplingParams
from fd_backends.kernels import kernels_of
with LLM(sys.argv[1], backend=sys.argv[2], emulate=True, quantization="wint8", num_blocks=4,
         max_model_len=64, max_num_seqs=1, max_num_batched_tokens=64) as llm:
    guided = GuidedDecodingParams(json=sys.argv[3])
    params = SamplingParams(max_tokens=30, temperature=0, guided_decoding=guided)
    [result] = llm.generate("The capital of France, as JSON: ", params)
    runner = llm.engine.runner
    [usage] = [one for one in kernels_of(runner.ops).usage_so_far() if one.name.endswith("int8")]
    handles = runner._weights.handles
    kinds = {type(handle).__name__ for name, handle in handles.items() if ".experts_" in name}
print(json.dumps([result.outputs[0].text, [*kinds], usage.calls, usage.fallbacks]))
"""


@FULL_PADDLE
@pytest.mark.xdist_group("granite")
@pytest.mark.parametrize("backend", ATTENTION_KERNELS)
def test_a_real_model_with_experts_answers_under_a_schema_in_wint8(backend):
    """Every product, those of the experts included, goes to the chip's int8 kernel."""
    folder = downloaded("ibm-granite/granite-3.1-1b-a400m-instruct")
    text, kinds, calls, fallbacks = python(GRANITE, folder, backend, json.dumps(SCHEMA))
    assert json.loads(text) == {"city": "Paris"}
    assert kinds == ["KernelWeight"] and calls > 24 * 4 and fallbacks == 0
