"""Latent attention, sinks and the soft cap in Triton's attention, under the interpreter."""

import numpy as np
import pytest

from conformance_tests.kit.models.recipes import MOE_RECIPES, RECIPES
from conformance_tests.kit.scripts.script import Blocks, Seq
from fd_backends import SamplingParams
from fd_backends.contract import AttentionOptions, CacheShape
from fd_backends.kernels import Limits
from fd_backends.kernels.case_inputs import CaseInputs
from fd_backends.ops import NumpyOps
from fd_backends_gpu.emulation import Interpreter
from fd_backends_gpu.ops import TritonOps
from tests.levels import FULL_GPU


def last_rows(ops, script):
    """The result of each step's last row, with every opt-in option set."""
    make, blocks = CaseInputs.within(ops, Limits()), Blocks(16, 40)
    sizes = {"num_kv_heads": 1, "head_dim": 16, "latent_dim": 40}
    sinks, shape = make.weight("parameter", 2), CacheShape(block_size=16, **sizes)
    options = AttentionOptions(num_heads=2, **sizes, scale=0.2, soft_cap=4.0, sinks=sinks)
    cache, rows = ops.allocate_cache(shape, 40), []
    for part in script:
        layout = blocks.layout([part])
        qkv = make.embedded(layout.positions, sum(options.qkv_widths))
        out = ops.attention(qkv, cache, ops.plan_attention(layout, shape), options)
        rows.append(ops.download([out])()[0][-1])
    return rows


@FULL_GPU
def test_deterministic_decoding_in_parts_gives_the_bits_of_a_prefill():
    """Past 512 keys the decoding row is merged by another kernel, where its sink joins."""
    a = Seq("A", 520, blocks=[*range(33)])
    script = [a[:], a[519]]
    prefilled, decoded = last_rows(TritonOps(Interpreter(), "float32", deterministic=True), script)
    assert prefilled.tobytes() == decoded.tobytes()
    np.testing.assert_allclose(decoded, last_rows(NumpyOps(), script)[1], atol=2e-5)


@FULL_GPU
@pytest.mark.parametrize(
    "recipe",
    [MOE_RECIPES["deepseek-v3"].with_one_sparse_layer(), RECIPES["gemma4"]],
    ids=["deepseek-v3", "gemma4"],
)
def test_decode_is_replayed_from_graphs(make_llm, models, recipe):
    params = SamplingParams(max_tokens=3, temperature=0, logprobs=0, ignore_eos=True)
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "max_model_len": 64}
    folder, prompt = models[recipe].folder, [*range(5, 20)]
    gpu = make_llm(folder, backend="gpu", emulate=True, dtype="float32", **sizes)
    [[replayed], [expected]] = (
        llm.generate([prompt], params)[0].outputs for llm in (gpu, make_llm(folder))
    )
    assert gpu.engine.runner.graph_replays >= 2 and replayed.token_ids == expected.token_ids
    assert replayed.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-4)
