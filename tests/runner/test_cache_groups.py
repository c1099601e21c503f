"""What the cache of a model takes, where its layers differ or share."""

import pytest

from conformance_tests.kit.models.recipes import MOE_RECIPES, RECIPES
from conformance_tests.kit.scripts.script import Seq
from fd_backends import SamplingParams
from fd_backends.contract import ModelSpec, RunnerOptions
from fd_backends.ops import TorchOps
from fd_backends.runner import OpsRunner
from tests.engine.cache.watching import Watch

# Gemma-4-26B's attention. Nothing else has a part in its cache, so the rest stays tiny.
GEMMA_26B = RECIPES["gemma4"].but(
    "26B",
    num_hidden_layers=30,
    layer_types=(5 * ["sliding_attention"] + ["full_attention"]) * 5,
    sliding_window=1024,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=256,
    attention_k_eq_v=True,
    num_global_key_value_heads=2,
    global_head_dim=512,
    num_kv_shared_layers=0,
    hidden_size_per_layer_input=0,
    hidden_size=8,
    max_position_embeddings=262_144,
)


def block_bytes(config, folder, ops):
    spec = ModelSpec(folder=folder, config=config, load_format="dummy", max_cache_groups=10)
    return OpsRunner(ops, RunnerOptions(dtype="bfloat16")).load_model(spec).block_bytes


@pytest.mark.parametrize("block_size", [16, 64])
def test_gemma_26b_runs_32768_tokens_in_a_cache_of_1_gib(make_llm, models, monkeypatch, block_size):
    """The engine schedules the whole prompt. Only the arithmetic is left out."""
    llm = make_llm(
        models[RECIPES["gemma4"]].folder,
        hf_overrides=GEMMA_26B.config,
        load_format="dummy",
        backend="torch-cpu",
        dtype="bfloat16",
        block_size=block_size,
        max_model_len=32_768,
        kv_cache_memory_bytes=1 << 30,
    )
    runner, cache, held = llm.engine.runner, llm.engine._scheduler.cache, [0]

    def counting(ids, positions, caches, plans):
        held.append(sum(map(bool, cache.pool._holders)))
        return ids.new_zeros((len(ids), 8), dtype=runner.ops.dtype)

    monkeypatch.setattr(runner, "_model", runner._model._replace(forward=counting))
    monkeypatch.setattr(runner.ops, "plan_attention", lambda layout, shape: None)
    [result] = llm.generate([[5] * 32_766], SamplingParams(max_tokens=2, ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 2 and llm.engine.stats().num_preemptions == 0
    last, most = (count * runner._info.block_bytes / 2**30 for count in (held[-1], max(held)))
    print(f"The last token holds {last:.3f} GiB, and the prefill at most {most:.3f}.")
    assert 0.82 < last <= most <= 1  # With no room unused, it would be 0.82.


def test_a_latent_cache_holds_only_the_latent_and_the_rotated_key(tmp_path):
    config = MOE_RECIPES["deepseek-v3"].config | {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
    assert block_bytes(config, tmp_path, TorchOps("cpu", "bfloat16")) == 3 * 16 * 576 * 2


def test_layers_that_reuse_keys_and_values_take_no_cache(tmp_path):
    shared = RECIPES["gemma4"].config
    fewer = {"num_hidden_layers": 3, "layer_types": shared["layer_types"][:3]}
    alone = shared | fewer | {"num_kv_shared_layers": 0}
    sizes = [block_bytes(one, tmp_path, TorchOps("cpu", "bfloat16")) for one in (shared, alone)]
    assert sizes[0] == sizes[1]


def test_a_cache_of_a_vendors_own_layout_is_never_viewed(tmp_path):
    class Own(TorchOps):
        def allocate_cache(self, shape, num_blocks):
            return super().allocate_cache(shape, num_blocks)

    ours, own = (
        block_bytes(GEMMA_26B.config, tmp_path, kind("cpu", "bfloat16")) for kind in (TorchOps, Own)
    )
    assert (ours, own) == (16 * 3 * 8192, 16 * 5 * (8192 + 4096))


def test_layers_that_share_memory_keep_their_bits_as_blocks_change_hands(
    make_llm, models, monkeypatch
):
    """Two windowed layers lie in the room of a full one. Free blocks are filled with NaN."""
    folder, prompts = models[RECIPES["gemma4"]].folder, [Seq(name, 70).tokens for name in "ABC"]
    params = SamplingParams(max_tokens=20, seed=1, logprobs=1, prompt_logprobs=0, ignore_eos=True)
    tight = make_llm(folder, block_size=16, num_blocks=6, max_num_batched_tokens=24, max_num_seqs=3)
    assert {plan.parts for plan in tight.engine.runner._grouping.plans} == {1, 2}
    Watch(tight.engine)
    monkeypatch.setattr("fd_backends.runner.shared.views_caches", lambda ops: False)
    results = [llm.generate(prompts, params) for llm in (tight, make_llm(folder))]
    shared, apart = ([(one.outputs, one.prompt_logprobs) for one in each] for each in results)
    assert shared == apart
