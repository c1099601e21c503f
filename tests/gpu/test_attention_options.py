"""Latent attention, sinks and the soft cap in Triton's attention, under the interpreter."""

import pytest
import torch

from conformance_tests.kit.models.recipes import MOE_RECIPES, RECIPES
from conformance_tests.kit.scripts.script import Blocks, Seq
from fd_backends import SamplingParams
from fd_backends.contract import AttentionOptions, CacheShape
from fd_backends.kernels import Limits
from fd_backends.kernels.case_inputs import CaseInputs
from fd_backends_gpu.emulation import Interpreter
from fd_backends_gpu.ops import TritonOps
from tests.levels import CI, FULL_GPU

BLOCKS = [*range(33)]


@CI
def test_deterministic_decoding_in_parts_gives_the_bits_of_a_prefill():
    """Past 512 keys a decoding row is merged by another kernel, where its sink joins.

    The row is the first of its tile both times, since the interpreter multiplies with NumPy, whose
    bits may depend on a row's place.
    """
    ops, a = TritonOps(Interpreter(), "float32", deterministic=True), Seq("A", 521, blocks=BLOCKS)
    make, sizes = CaseInputs.within(ops, Limits()), {"num_kv_heads": 1, "head_dim": 16}
    opted = {"soft_cap": 4.0, "sinks": make.weight("parameter", 1), "latent_dim": 40}
    options = AttentionOptions(num_heads=1, **sizes, scale=0.2, **opted)
    shape = CacheShape(block_size=16, **sizes, latent_dim=40)
    cache, rows = ops.allocate_cache(shape, 34).normal_(generator=torch.Generator()), []
    for part in (a[519:521], a[519]):
        layout = Blocks(16, 34).layout([part])
        qkv = make.embedded(layout.positions, sum(options.qkv_widths))
        rows.append(
            ops.attention(qkv, cache, plan := ops.plan_attention(layout, shape), options)[0]
        )
    assert plan.merging and torch.equal(*rows)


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
