"""Compiles, without a GPU, every kernel that a model's steps launch, and prints what was built.

It runs as a program of its own: the interpreter leaves Triton's modules patched.
"""

import dataclasses
import json
import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from conformance_tests.kit import plans
from conformance_tests.kit.recipes import RECIPES
from fd_backends.contract import LogitEdits, ModelSpec, RunnerOptions
from fd_backends.runner import OpsRunner
from fd_backends_gpu.emulation import Interpreter
from fd_backends_gpu.ops import TritonOps

# The least shared memory that a program may have on chips that run the target's code.
SHARED_BYTES = {80: 101_376, 90: 232_448}
CONFIG = RECIPES["qwen3"].config | {"head_dim": 128, "vocab_size": 5120, "num_hidden_layers": 1}


class Compiler(Interpreter):
    """Both a device for the ops and a driver for Triton, which compiles and launches nothing."""

    def __init__(self, capability):
        super().__init__()
        self.capability, self.shared_bytes, self.built = capability, SHARED_BYTES[capability], {}

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def launch(self, kernel, grid, *args, **options):
        built = kernel.warmup(*args, grid=grid, enable_fp_fusion=True, **options)
        self.built[built.hash] = built

    def peak_memory(self, run):
        run()


def build(capability, dtype):
    triton.runtime.driver.set_active(device := Compiler(capability))
    options = RunnerOptions(dtype=dtype)
    for deterministic in (False, True):
        runner = OpsRunner(TritonOps(device, dtype, deterministic=deterministic), options)
        spec = ModelSpec(folder=Path(), config=CONFIG, load_format="dummy", max_num_seqs=2)
        runner.load_model(spec)  # Runs the largest step, which prefills, decodes and samples.
    ops = TritonOps(device, dtype, deterministic=True)
    for recipe in ("glm", "ernie4.5"):  # Biases; interleaved and partial pairs; a small vocabulary.
        config = RECIPES[recipe].config | {"num_hidden_layers": 1, "head_dim": 128}
        OpsRunner(ops, options).load_model(dataclasses.replace(spec, config=config))
    ops.edit_logits(torch.zeros(1, 9), LogitEdits(penalties=plans.presence([{3: 1}], 1.0)))
    return device.built.values()


if __name__ == "__main__":
    for dtype in sys.argv[2:]:
        for built in build(int(sys.argv[1]), dtype):
            cubin, shared = built.asm["cubin"], built.metadata.shared
            print(json.dumps([dtype, built.name, cubin[:4].hex(), shared]), flush=True)
