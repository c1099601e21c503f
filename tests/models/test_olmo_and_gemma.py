"""The families that are built from the general ops, against transformers."""

import ast
import copy
import inspect
import json
import re

import numpy as np
import pytest
import torch
import transformers

from conformance_tests.kit.models.quantized import quantized_checkpoint, rounded_model
from conformance_tests.kit.models.recipes import RECIPES
from conformance_tests.runner.test_models import PASSAGE
from fd_backends import LLM, ConfigError, ModelError, SamplingParams
from fd_backends.contract import Ops, Rank
from fd_backends.models import Device
from fd_backends.models.checkpoints.config import read_config
from fd_backends.models.families import fd_backends_get_models, gemma3, olmo
from fd_backends.ops import TorchOps
from fd_backends.plugins import discover
from tests.conftest import downloaded
from tests.levels import CI, FULL_MODELS
from tests.models.comparing import assert_matches_transformers, tokens_and_logprobs
from tools.documented import shown_words

BOTH = pytest.mark.parametrize("name", ["olmo3", "gemma3"])
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize("module", [olmo, gemma3], ids=["olmo", "gemma3"])
def test_the_file_is_short_and_uses_only_documented_names(module):
    source = inspect.getsource(module)
    nodes, used = [*ast.walk(ast.parse(source))], set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fd_backends"):
            assert node.module in ("fd_backends.contract", "fd_backends.models")
            used |= {alias.name for alias in node.names}
        elif isinstance(node, ast.keyword) and node.arg not in (None, "frozen"):
            used.add(node.arg)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "config":
            used.add(node.attr)
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    assert used - own - shown_words() == set()
    assert len(source.splitlines()) < 100


@pytest.mark.parametrize(("module", "name"), [(olmo, "olmo3"), (gemma3, "gemma3")])
def test_the_file_works_as_a_plugin_and_then_replaces_the_built_in_family(
    install, make_llm, models, caplog, module, name
):
    model, family = models[RECIPES[name]], name.title()
    hook = (
        "from fd_backends.contract import hookimpl\n@hookimpl\ndef fd_backends_get_models():\n"
        f"    return {{'{family}ForCausalLM': {family}()}}\n"
    )
    make_llm(model.folder)
    assert "plugin's family" not in caplog.text
    install("outside", inspect.getsource(module) + hook)
    plugins = discover()
    assert not plugins.failures
    assert_matches_transformers(make_llm(model.folder, plugins=plugins), model)
    assert f"a plugin's family, outside.{family}, in place of the built-in one" in caplog.text


@BOTH
def test_quantized_weights_give_the_dequantized_model(make_llm, models, name):
    model = models[RECIPES[name]]
    rounded = rounded_model(model, "wint4", Ops.quantization_group_sizes)
    assert_matches_transformers(make_llm(model.folder, quantization="wint4"), rounded)
    stored = quantized_checkpoint(model, "int8")
    assert_matches_transformers(make_llm(stored.folder), stored)


@BOTH
def test_bits_on_cpu_do_not_depend_on_the_batch(make_llm, models, name):
    params = SamplingParams(max_tokens=5, seed=1, logprobs=2, prompt_logprobs=2)
    folder, prompt = models[RECIPES[name]].folder, [*range(5, 50)]
    [alone] = make_llm(folder).generate([prompt], params)
    other = make_llm(folder, max_num_batched_tokens=7, max_num_seqs=4, num_threads=3)
    _, crowded = other.generate([[1, 2, 3], prompt], params)
    assert (alone.outputs, alone.prompt_logprobs) == (crowded.outputs, crowded.prompt_logprobs)


@CI
@pytest.mark.parametrize("name", ["olmo2", "olmo3", "gemma3"])
def test_two_ranks_match_transformers(make_llm, models, name):
    """OLMo's norm spans both ranks' heads. In `olmo2`, both hold the one key head."""
    model = models[RECIPES[name]]
    llm = make_llm(model.folder, backend="torch-cpu", tensor_parallel_size=2)
    assert_matches_transformers(llm, model)


@pytest.mark.parametrize(("dtype", "factor"), [("bfloat16", 8.5), ("float32", 72**0.5)])
def test_gemmas_embedding_scale_is_rounded_to_the_dtype(dtype, factor):
    embedding = read_config(RECIPES["gemma3"].config, fd_backends_get_models()).decoder.embedding
    ops, values = TorchOps("cpu", dtype), torch.linspace(1, 2, 72)[None].to(getattr(torch, dtype))
    weights = {"embedding": type("Table", (), {"values": values})}
    embed = embedding.bind(Device(ops, Rank(), weights, dtype=dtype))
    assert torch.equal(embed(torch.tensor([0])), values * factor)


def test_gemma_reads_the_config_keys_of_its_first_release(make_llm, models, edited):
    model = models[RECIPES["gemma3"]]
    older = {
        "rope_parameters": None,
        "rope_theta": 900,
        "rope_local_base_freq": 100,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
        "layer_types": None,
        "sliding_window_pattern": 2,
        "cache_implementation": "hybrid",
    }
    assert_matches_transformers(make_llm(edited(model, config=older)), model)


@pytest.mark.parametrize(
    ("overrides", "full", "sliding"),
    [
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 900.0}, 100.0),
        ({"rope_scaling": None, "rope_theta": 70.0}, {"rope_theta": 70.0}, 100.0),
        ({"rope_parameters": {"full_attention": YARN}}, YARN | {"rope_theta": 900.0}, 100.0),
        ({"rope_parameters": {"sliding_attention": {"rope_theta": 7.0}}}, None, 7.0),
        ({"rope_local_base_freq": 7.0}, None, 7.0),
    ],
    ids=str,
)
def test_a_rope_override_reaches_its_type_of_layer(make_llm, models, overrides, full, sliding):
    recipe = RECIPES["gemma3"]
    rope = copy.deepcopy(recipe.config["rope_parameters"])
    rope["sliding_attention"]["rope_theta"] = sliding
    rope["full_attention"] = {"rope_type": "default"} | (full or rope["full_attention"])
    changed = models[recipe.but(re.sub(r"\W", "", json.dumps(rope)), rope_parameters=rope)]
    assert_matches_transformers(make_llm(models[recipe].folder, hf_overrides=overrides), changed)


@pytest.mark.parametrize(
    "overrides",
    [
        {"attn_logit_softcapping": 50.0},
        {"use_bidirectional_attention": True},
        {"hidden_activation": "gelu"},
        {"final_logit_softcapping": 0.0},
        {"query_pre_attn_scalar": 0},
    ],
    ids=str,
)
def test_gemma_refuses_an_option_that_it_would_not_honour(make_llm, models, overrides):
    with pytest.raises(ModelError, match=next(iter(overrides))):
        make_llm(models[RECIPES["gemma3"]].folder, hf_overrides=overrides)


def test_gemma_refuses_float16(make_llm, models):
    with pytest.raises(ConfigError, match="Gemma3 models overflow dtype='float16'"):
        make_llm(models[RECIPES["gemma3"]].folder, backend="torch-cpu", dtype="float16")


@FULL_MODELS
def test_the_published_olmo_2_matches_transformers():
    folder = downloaded("allenai/OLMo-2-0425-1B-Instruct")
    params = SamplingParams(max_tokens=16, temperature=0, prompt_logprobs=0, logprobs=0)
    with LLM(folder, backend="cpu", max_model_len=512) as llm:
        [result] = llm.chat([{"role": "user", "content": PASSAGE}], params)
    [output] = result.outputs
    ids, actual = tokens_and_logprobs(result)
    with torch.no_grad():
        reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
        expected = reference(torch.tensor([ids])).logits[0, :-1].log_softmax(-1).numpy()
    error = np.abs(actual - expected[range(len(actual)), ids[1:]]).max()
    print(f"The largest error of {len(actual)} logprobs is {error:.1e} nats.")
    assert error < 1e-3
    assert output.token_ids == expected[-len(output.token_ids) :].argmax(1).tolist()
