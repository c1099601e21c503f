"""Prints the kernel variants that Triton would compile while serving, after a runner's warm-up.

It runs as a program of its own, because it replaces Triton's driver. Nothing is compiled.
"""

import json
from pathlib import Path

import numpy as np
import triton

from conformance_tests.kit.models.recipes import MOE_RECIPES
from conformance_tests.kit.scripts import plans
from conformance_tests.kit.scripts.script import Blocks, Seq
from fd_backends.contract import (
    LogitEdits,
    ModelSpec,
    RunnerOptions,
    SamplingPlan,
    StateSlots,
    StepBatch,
)
from fd_backends.runner import OpsRunner
from fd_backends_gpu.ops import TritonOps
from tests.gpu.compiling import CONFIG, MOE_CONFIG, RECURRENT_CONFIG, Compiler


class Lister(Compiler):
    processors = 132

    def __init__(self):
        super().__init__(90)
        self.variants = set()
        triton.knobs.runtime.jit_cache_hook = self.note

    def note(self, *, key, fn, **_):
        self.variants.add((fn.name, str(key)))
        return True  # Triton then skips the compilation.

    def launch(self, kernel, grid, *args, **options):
        kernel.warmup(*args, grid=grid, enable_fp_fusion=True, **options)


def serve(runner, has_states, blocks, parts):
    layout, rows, size = blocks.layout(parts), len(parts), CONFIG["vocab_size"]
    ids = np.zeros(len(layout.positions), np.int32)
    states = StateSlots(read=layout.seq_lens * 0, write=ids - 1) if has_states else None
    batch = StepBatch(
        token_ids=ids, layout=layout, sample_rows=layout.query_starts[1:] - 1, states=states
    )
    edits = LogitEdits(
        penalties=plans.presence([{3: 1}] * rows, 1.0),
        bias=plans.sparse([{4: 1.0}] * rows),
        masks=plans.masks({0: [5]}, size),
    )
    for plan in (
        SamplingPlan(draw=plans.draw_settings(rows, size), raw_query=plans.query(rows, top_k=0)),
        SamplingPlan(
            draw=plans.draw_settings(rows, size, temperature=1, top_k=3),
            edits=edits,
            processed_query=plans.query(rows),
        ),
    ):
        runner.sample(runner.forward(batch), plan)


def late_variants(device, config, deterministic, quantization=None):
    device.variants.clear()
    ops = TritonOps(device, "bfloat16", deterministic=deterministic)
    runner = OpsRunner(ops, RunnerOptions(dtype="bfloat16", enforce_eager=True))
    bounds = {"max_num_seqs": 256, "max_num_batched_tokens": 2048, "quantization": quantization}
    info = runner.load_model(ModelSpec(folder=Path(), config=config, load_format="dummy", **bounds))
    runner.allocate_cache(1)
    if has_states := info.state_bytes > 0:
        runner.allocate_states(1)
    runner.warm_up()
    warm, blocks, long = set(device.variants), Blocks(16, 2000), Seq("long", 1200)
    serve(runner, has_states, blocks, [long[:1100]])
    serve(runner, has_states, blocks, [long[1100]])
    for rows in (1, 64, 65, 129, 256):
        serve(runner, has_states, blocks, [Seq(f"{rows}.{number}", 1)[0] for number in range(rows)])
    return {"warm": len(warm), "late": sorted(name for name, _ in device.variants - warm)}


if __name__ == "__main__":
    triton.runtime.driver.set_active(lister := Lister())
    cases = [(CONFIG, False), (CONFIG, True), (MOE_CONFIG, False), (MOE_CONFIG, False, "wint4")]
    cases.append((RECURRENT_CONFIG, False))
    cases += [(MOE_RECIPES[name].config, True) for name in ("deepseek-v3", "gemma4-moe", "gpt-oss")]
    print(json.dumps([late_variants(lister, *case) for case in cases]))
