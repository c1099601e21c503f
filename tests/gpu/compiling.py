"""Compiles kernels for real chips without a GPU, and prints what was built as lines of JSON.

`python -m tests.gpu.compiling model|suite|wide CAPABILITY DTYPE...` builds every kernel that a
model's steps launch, attention at each head and block size of the conformance suite, or attention
with the widest heads.

It runs as a program of its own: the interpreter leaves Triton's modules patched.
"""

import dataclasses
import itertools
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from conformance_tests.kit.cases.sizes import ODD_HEAD_DIMS, SHAPES
from conformance_tests.kit.models.recipes import MOE_RECIPES, RECIPES, RECURRENT_RECIPES
from conformance_tests.kit.scripts.script import Blocks, Seq
from conformance_tests.ops import test_model_ops
from conformance_tests.ops.test_quantized import FORMATS
from conformance_tests.runner import test_schedules
from fd_backends.contract import AttentionOptions, CacheShape, ModelSpec, RunnerOptions
from fd_backends.kernels import Limits
from fd_backends.kernels.case_inputs import CaseInputs
from fd_backends.kernels.op_table import OPS, OPS_BY_OPTION
from fd_backends.kernels.quantized_cases import random_quantized
from fd_backends.runner import OpsRunner
from fd_backends_gpu.device import TritonDevice
from fd_backends_gpu.emulation import Interpreter
from fd_backends_gpu.ops import TritonOps
from fd_backends_gpu.ptxas import use_sound_ptxas

# The least shared memory that a program may have on chips that run the target's code.
SHARED_BYTES = {80: 101_376, 90: 232_448}
CONFIG = RECIPES["qwen3"].config | {"head_dim": 128, "vocab_size": 5120, "num_hidden_layers": 1}
MOE_CONFIG = MOE_RECIPES["glm4.5"].with_one_sparse_layer().config | {
    "n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 32,
    "head_dim": 128, "vocab_size": 5120,
}  # fmt: skip
# Qwen3.5-35B-A3B's delta nets.
RECURRENT_CONFIG = RECURRENT_RECIPES["qwen3.5"].config | {
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "head_dim": 256, "vocab_size": 5120,
}  # fmt: skip
ROUTING = [np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32)]


class Compiler(Interpreter):
    """Both a device for the ops and a driver for Triton, which compiles and launches nothing."""

    def __init__(self, capability):
        super().__init__()
        self.capability, self.shared_bytes, self.built = capability, SHARED_BYTES[capability], {}
        self.ptxas_options = use_sound_ptxas(divmod(capability, 10))

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def launch(self, kernel, grid, *args, **options):
        options |= self.ptxas_options
        built = kernel.warmup(*args, grid=grid, enable_fp_fusion=True, **options)
        self.built[built.hash] = built

    compile = TritonDevice.compile

    def peak_memory(self, run):
        run()


def build_model(capability, dtype):
    triton.runtime.driver.set_active(device := Compiler(capability))
    options = RunnerOptions(dtype=dtype)
    for deterministic in (False, True):
        runner = OpsRunner(TritonOps(device, dtype, deterministic=deterministic), options)
        spec = ModelSpec(folder=Path(), config=CONFIG, load_format="dummy", max_num_seqs=2)
        runner.load_model(spec)  # Runs the largest step, which prefills, decodes and samples.
        if not deterministic:
            runner.ops.warm_up()
    ops = TritonOps(device, dtype, deterministic=True)
    # Biases; interleaved and partial pairs; a small vocabulary; norms of groups.
    for recipe in ("glm", "ernie4.5", "olmo2"):
        config = RECIPES[recipe].config | {"num_hidden_layers": 1, "head_dim": 128}
        OpsRunner(ops, options).load_model(dataclasses.replace(spec, config=config))
    with mock.patch.object(device, "processors", 132):  # That sets the columns of a program.
        runner = OpsRunner(TritonOps(device, dtype), options)
        runner.load_model(dataclasses.replace(spec, config=RECURRENT_CONFIG))
    ops = TritonOps(device, dtype)
    OpsRunner(ops, options).load_model(dataclasses.replace(spec, config=MOE_CONFIG))
    ops.warm_up()
    ops, small = TritonOps(device, dtype), MOE_CONFIG | {"moe_intermediate_size": 64}
    # In turn: 4 and 8 bits with a bias; FP8; zero points with scattered inputs; GGUF's planes.
    OpsRunner(ops, options).load_model(
        dataclasses.replace(spec, config=small, quantization="wint4")
    )
    x, [ids, weights] = torch.zeros(1, 64, dtype=ops.dtype), ops.upload(ROUTING)
    for name in ("fp8", "int4-zeros", "q5_k", "q6_k"):
        format, scattered, shapes = FORMATS[name], name == "int4-zeros", ((2, 128, 64), (2, 64, 64))
        sources = (random_quantized("experts", one, format, scattered=scattered) for one in shapes)
        ops.apply_quantized_experts(x, ids, weights, *map(ops.load_quantized, sources))
    build_expert_options(ops)
    return device.built.values()


def build_expert_options(ops):
    """Every option of a router, gpt-oss's experts in floats and in MXFP4, and GELU experts."""
    make = CaseInputs.within(ops, Limits(codes=("mxfp4",)), OPS_BY_OPTION)
    for op, cases in OPS.items():
        if op.endswith("_experts") and cases.cases:
            own = [option for option in make.options if op in OPS_BY_OPTION[option]]
            cases.run_cases(dataclasses.replace(make, options=own))


def parameters(check):
    [mark] = check.pytestmark
    return mark.args[1]


def suite_shapes():
    """The pairs of head size and block size that the conformance suite runs attention with."""
    of_models = [recipe.heads[2] for recipe in RECIPES.values()]
    of_models += [*ODD_HEAD_DIMS, *(shape.head_dim for shape in SHAPES.values())]
    of_ops = [dim for *_, dim in parameters(test_model_ops.test_attention_heads)]
    usual = {(dim, ModelSpec(folder=Path(), config={}).block_size) for dim in of_models + of_ops}
    # The checks of other block sizes use the first model.
    return sorted(usual | {(of_models[0], n) for n in parameters(test_schedules.test_block_size)})


def build_suite(capability, dtype):
    triton.runtime.driver.set_active(device := Compiler(capability))
    for (dim, block_size), deterministic in itertools.product(suite_shapes(), (False, True)):
        ops = TritonOps(device, dtype, deterministic=deterministic)
        shape = CacheShape(block_size=block_size, num_kv_heads=1, head_dim=dim)
        options = AttentionOptions(num_heads=2, num_kv_heads=1, head_dim=dim, scale=1.0)
        plan = ops.plan_attention(Blocks(block_size, 4).layout([Seq("A", 1)[0]]), shape)
        qkv = torch.zeros(1, 4 * dim, dtype=ops.dtype)
        ops.attention(qkv, ops.allocate_cache(shape, 4), plan, options)
        ops.warm_up()  # Adds prefill and the merge.
    return device.built.values()


def build_wide_heads(capability, dtype):
    """Gemma 4's two sizes of head, DeepSeek's latent, sinks with a cap, and narrow caches."""
    triton.runtime.driver.set_active(device := Compiler(capability))
    for deterministic in (False, True):
        ops = TritonOps(device, dtype, deterministic=deterministic)
        sinks = CaseInputs.within(ops, Limits()).weight("parameter", 16)
        for dim, opted in (
            (256, {}),
            (512, {}),
            (64, {"latent_dim": 512}),
            (64, {"sinks": sinks, "soft_cap": 30.0}),
            *((128, {"kv_cache_dtype": narrow}) for narrow in ("float16", "bfloat16", "int8")),
            (64, {"latent_dim": 512, "kv_cache_dtype": "int8"}),
        ):
            sizes = {"num_kv_heads": 1, "head_dim": dim}
            options = AttentionOptions(num_heads=16, **sizes, scale=1.0, **opted)
            shape = CacheShape(
                block_size=16,
                **sizes,
                latent_dim=options.latent_dim,
                kv_cache_dtype=options.kv_cache_dtype,
            )
            plan = ops.plan_attention(Blocks(16, 4).layout([Seq("A", 1)[0]]), shape)
            qkv = torch.zeros(1, sum(options.qkv_widths), dtype=ops.dtype)
            ops.attention(qkv, ops.allocate_cache(shape, 4), plan, options)
        ops.warm_up()
    return device.built.values()


def main(what, capability, *dtypes):
    builders = {"model": build_model, "suite": build_suite, "wide": build_wide_heads}
    for dtype in dtypes:
        for built in builders[what](int(capability), dtype):
            cubin, shared = built.asm["cubin"], built.metadata.shared
            print(json.dumps([dtype, built.name, cubin[:4].hex(), shared]), flush=True)
            if shared > SHARED_BYTES[int(capability)]:
                sys.exit(f"{built.name} in {dtype} needs {shared} bytes of shared memory")


if __name__ == "__main__":
    main(*sys.argv[1:])
