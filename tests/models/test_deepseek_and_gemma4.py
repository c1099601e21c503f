"""DeepSeek's and Gemma 4's published layouts and options. The suite has their arithmetic."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from conformance_tests.kit.models.checkpoints import Model
from conformance_tests.kit.models.quantized import quantized_checkpoint, rounded_model
from conformance_tests.kit.models.recipes import MOE_RECIPES, RECIPES
from fd_backends import ModelError, SamplingParams
from fd_backends.contract import MissingOpsError, ModelSpec, Ops, RunnerOptions
from fd_backends.models.checkpoints.config import read_config
from fd_backends.models.families import fd_backends_get_models
from fd_backends.runner import OpsRunner
from tests.engine.lora import test_lora
from tests.kernels.paged_vendor import Paged
from tests.kernels.test_routing import HeadsFirst
from tests.levels import CI
from tests.models.comparing import assert_matches_transformers

ALL = RECIPES | MOE_RECIPES
NAMES = ["deepseek-v2", "deepseek-v3", "gemma4", "gemma4-moe"]
ONES = np.ones((2, 2), np.float32)


def rewritten(model, folder, config, change):
    """A copy of a model with another config, and with the weights that `change` returns."""
    shutil.copytree(model.folder, folder)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_bits_on_cpu_depend_on_no_batch_chunk_or_thread(make_llm, models, name):
    """The prompt passes one span of 256 positions, and scoring the reply repeats its logprobs."""
    params = SamplingParams(max_tokens=5, seed=1, logprobs=0, prompt_logprobs=0, ignore_eos=True)
    folder, prompt = models[ALL[name]].folder, [*range(5, 275)]
    first = make_llm(folder, num_threads=1, enable_prefix_caching=False)
    [alone] = first.generate([prompt], params)
    other = make_llm(folder, max_num_batched_tokens=23, max_num_seqs=4, num_threads=3, block_size=4)
    _, crowded = other.generate([[1, 2, 3], prompt], params)
    assert (alone.outputs, alone.prompt_logprobs) == (crowded.outputs, crowded.prompt_logprobs)
    [reply] = alone.outputs
    [scored] = first.generate([prompt + reply.token_ids], params)
    assert scored.prompt_logprobs[len(prompt) :] == reply.logprobs


@pytest.mark.parametrize("name", NAMES)
def test_the_option_quantization_gives_the_dequantized_model(make_llm, models, name):
    model = models[ALL[name]]
    rounded = rounded_model(model, "wint4", Ops.quantization_group_sizes)
    assert_matches_transformers(make_llm(model.folder, quantization="wint4"), rounded)


@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_a_quantized_kv_b_proj_is_dequantized(make_llm, models, format):
    stored = quantized_checkpoint(models[ALL["deepseek-v3"]], format)
    assert_matches_transformers(make_llm(stored.folder), stored)


def test_deepseek_v3_skips_its_layer_for_multi_token_prediction(make_llm, models, tmp_path):
    model = models[ALL["deepseek-v3"]]
    config = model.config | {"num_nextn_predict_layers": 1, "topk_method": "noaux_tc", "ep_size": 1}
    extra = {"model.layers.3.eh_proj.weight": ONES}
    folder = rewritten(model, tmp_path / "mtp", config, lambda weights: weights | extra)
    assert_matches_transformers(make_llm(folder), model)


def test_kimi_k25_loads_with_its_int4_experts_and_without_its_tower(make_llm, models, tmp_path):
    plain = models[ALL["deepseek-v3"].but("groups-of-32", moe_intermediate_size=32)]
    random, dequantized = np.random.default_rng(0), {}

    def as_published(weights):
        stored = {}
        for name, weight in weights.items():
            dequantized[name] = weight.astype(np.float32)
            if ".experts." not in name:
                stored[name] = weight
                continue
            codes = random.integers(16, size=weight.shape).astype(np.uint32)
            scales = random.uniform(0.02, 0.04, (len(codes), codes.shape[1] // 32))
            scales = scales.astype("bfloat16")
            dequantized[name] = (codes.astype(np.float32) - 8) * scales.astype("f").repeat(32, 1)
            words = codes.reshape(len(codes), -1, 8) << np.arange(0, 32, 4, dtype=np.uint32)
            stored[f"{name}_packed"] = words.sum(2, dtype=np.uint32).view(np.int32)
            stored[f"{name}_scale"] = scales
            stored[f"{name}_shape"] = np.array(weight.shape, np.int32)
        towers = {"vision_tower.patch_embed.proj.weight": ONES, "mm_projector.proj.0.weight": ONES}
        return {f"language_model.{name}": one for name, one in stored.items()} | towers

    int4 = {"group_size": 32, "num_bits": 4, "strategy": "group", "symmetric": True, "type": "int"}
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": int4}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"],
    }
    config = {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "model_type": "kimi_k25",
        "text_config": plain.config
        | {"model_type": "kimi_k2", "quantization_config": quantization},
    }
    folder = rewritten(plain, tmp_path / "kimi", config, as_published)
    reference = rewritten(plain, tmp_path / "floats", plain.config, lambda _: dequantized)
    assert_matches_transformers(make_llm(folder), Model("kimi", reference))


def test_gemma_4_loads_from_its_multimodal_checkpoint(make_llm, models, tmp_path):
    """Such a file may also hold keys' and values' weights for the layers that share a cache."""
    model = models[ALL["gemma4"]]
    unused = [
        "model.audio_tower.output_proj.weight",
        "model.embed_vision.embedding_projection.weight",
        "model.language_model.layers.3.self_attn.k_proj.weight",
    ]

    def as_published(weights):
        renamed = {k.replace("model.", "model.language_model.", 1): v for k, v in weights.items()}
        return renamed | dict.fromkeys(unused, ONES)

    text = model.config | {"use_bidirectional_attention": "vision"}
    config = {"architectures": ["Gemma4ForConditionalGeneration"], "text_config": text}
    folder = rewritten(model, tmp_path / "whole", config, as_published)
    assert_matches_transformers(make_llm(folder), model)


@pytest.mark.skipif(not hasattr(transformers, "Gemma4UnifiedTextConfig"), reason="too old for it")
def test_gemma_4s_unified_model_loads(make_llm, models, tmp_path):
    """The 12B has a class of its own in transformers, and other towers."""
    options = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    plain = models[ALL["gemma4"].but("12b", hidden_size_per_layer_input=0, **options)]
    text = plain.config | {"model_type": "gemma4_unified_text", "enable_moe_block": False}
    reference = Model("unified", rewritten(plain, tmp_path / "text", text, lambda same: same))
    towers = [
        "model.vision_embedder.pos_embedding",
        "model.embed_audio.embedding_projection.weight",
    ]

    def as_published(weights):
        renamed = {k.replace("model.", "model.language_model.", 1): v for k, v in weights.items()}
        return renamed | dict.fromkeys(towers, ONES)

    config = {"architectures": ["Gemma4UnifiedForConditionalGeneration"], "text_config": text}
    folder = rewritten(plain, tmp_path / "whole", config, as_published)
    assert_matches_transformers(make_llm(folder), reference)
    with pytest.raises(ModelError, match="enable_moe_block"):
        make_llm(folder, hf_overrides={"enable_moe_block": True})


@pytest.mark.parametrize("name", ["deepseek-v2", "deepseek-v3", "gemma4-moe"])
def test_a_checkpoint_that_transformers_saved_loads(make_llm, models, tmp_path, name):
    """Its config has derived keys, such as `per_layer_config` and `qk_head_dim`."""
    model = models[ALL[name]]
    saved = transformers.AutoModelForCausalLM.from_pretrained(model.folder, dtype=torch.float32)
    saved.save_pretrained(folder := shutil.copytree(model.folder, tmp_path / "saved"))
    assert_matches_transformers(make_llm(folder), model)


def test_deepseek_v3_may_rotate_halves(make_llm, models):
    model = models[ALL["deepseek-v3"].but("halves", rope_interleave=False)]
    assert_matches_transformers(make_llm(model.folder), model)


@CI
@pytest.mark.parametrize("name", ["deepseek-v3", "gemma4"])
def test_an_adapter_is_merged_into_every_product(make_llm, models, tmp_path, name):
    """`kv_b_proj` gets its change before it is cut into each head's two matrices."""
    model, random, adapter = models[ALL[name]], np.random.default_rng(0), {}

    def merged(weights):
        for key, weight in weights.items():
            weights[key] = weight = weight.astype(np.float32)
            if weight.ndim == 2 and ("self_attn" in key or "per_layer_input_gate" in key):
                a, b = (random.normal(0, 0.1, (2, size)).astype("f") for size in weight.shape[::-1])
                module = f"base_model.model.{key.removesuffix('.weight')}"
                adapter.update(
                    {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b.T.copy()}
                )
                weights[key] = weight + b.T @ a
        return weights

    reference = Model("merged", rewritten(model, tmp_path / "merged", model.config, merged))
    (folder := tmp_path / "adapter").mkdir()
    save_file(adapter, folder / "adapter_model.safetensors")
    targets = sorted({key.split(".")[-3] for key in adapter})
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    assert_matches_transformers(make_llm(model.folder, lora_adapter=str(folder)), reference)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_need_not_cover_the_stored_keys_of_a_shared_cache(make_llm, models, tmp_path):
    """transformers builds no such module, so PEFT adapts none."""
    model, unused = models[ALL["gemma4"]], {"model.layers.3.self_attn.k_proj.weight": ONES}
    folder = rewritten(model, tmp_path / "base", model.config, lambda weights: weights | unused)
    adapted = test_lora.trained(model, target_modules=["q_proj", "k_proj"])
    adapted.save_pretrained(tmp_path / "adapter")
    llm = make_llm(folder, lora_adapter=tmp_path / "adapter")
    assert test_lora.scores(llm) == test_lora.unmerged(adapted)


@pytest.mark.parametrize(
    ("rope", "scale"),
    [((40, 0.707), 0.11472), ((40, 1.0), 0.13523), ((64, 1.0), 0.14468)],
    ids=["DeepSeek-V2-Lite", "DeepSeek-V3", "Kimi-K2"],
)
def test_yarn_gives_the_published_softmax_scale(rope, scale):
    yarn = {"type": "yarn", "factor": rope[0], "mscale": rope[1], "mscale_all_dim": rope[1]}
    yarn["original_max_position_embeddings"] = 4096
    config = ALL["deepseek-v3"].config | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    decoder = read_config(config | {"rope_scaling": yarn}, fd_backends_get_models()).decoder
    attention = decoder.layers[0].attention
    assert (attention.scale, attention.rotary.scale) == (pytest.approx(scale, abs=1e-5), 1)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("deepseek-v2", {"norm_topk_prob": True}),
        ("deepseek-v2", {"topk_method": "noaux_tc"}),
        ("deepseek-v2", {"mlp_bias": True}),
        ("deepseek-v3", {"scoring_func": "softmax"}),
        ("deepseek-v3", {"moe_layer_freq": 2}),
        ("deepseek-v3", {"num_key_value_heads": 2}),
        ("deepseek-v3", {"kv_lora_rank": 0}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"hidden_activation": "gelu"}),
        ("gemma4", {"num_kv_shared_layers": 3}),
        ("gemma4", {"vocab_size_per_layer_input": 300}),
        ("gemma4", {"per_layer_config": {"0": {"intermediate_size": 8}}}),
    ],
    ids=str,
)
def test_an_option_that_would_not_be_honoured_is_refused(name, overrides):
    with pytest.raises(ModelError, match=next(iter(overrides))):
        read_config(ALL[name].config | overrides, fd_backends_get_models())


@pytest.mark.parametrize(
    "make_ops", [Paged, lambda: HeadsFirst("cpu", "float32")], ids=["own-kernel", "own-layout"]
)
def test_a_vendor_runs_latent_attention_on_the_inherited_cache(
    make_llm, models, monkeypatch, make_ops
):
    model = models[ALL["deepseek-v3"]]
    monkeypatch.setattr(
        "fd_backends.ops.plugin.NumpyBackend.create_runner",
        lambda self, options: OpsRunner(make_ops(), options),
    )
    llm = make_llm(model.folder, backend="numpy")
    assert_matches_transformers(llm, model)
    assert llm.engine.runner.ops.replaced["attention"].endswith("this model sets latent_dim")


def test_ops_with_nothing_to_inherit_refuse_latent_attention_by_name(tmp_path):
    class Own(Ops):
        """It has every op of NumPy's, but none that is marked as honouring an option."""

    for name, method in vars(Paged.__base__).items():
        if callable(method):
            setattr(Own, name, lambda self, *args, method=method: method(self, *args))
    Own.__abstractmethods__ = frozenset()
    runner = OpsRunner(Own(), RunnerOptions(dtype="float32"))
    with pytest.raises(MissingOpsError, match="the option latent_dim of attention"):
        runner.check_before_download(ModelSpec(folder=tmp_path, config=ALL["deepseek-v3"].config))
