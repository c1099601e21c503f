"""`Attention`'s soft cap and sinks, in a Llama that uses transformers' own code for each."""

import dataclasses
import functools
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import LlamaForCausalLM
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.llama import modeling_llama

from fd_backends import ModelError, SamplingParams
from fd_backends.contract import MissingOpsError, ModelSpec, Rank, RunnerOptions
from fd_backends.models.families.llama import Llama
from fd_backends.runner import OpsRunner
from tests.kernels.paged_vendor import Paged, Vendor
from tests.kernels.test_routing import HeadsFirst
from tests.models.comparing import scored_by_transformers, tokens_and_logprobs
from tests.models.test_own_layers import sources_of

CAP = 0.5
FIELDS = {"soft_cap": {"soft_cap": CAP}, "sinks": {"sinks": True}}
REFERENCES = {
    "soft_cap": functools.partial(modeling_gemma2.eager_attention_forward, softcap=CAP),
    "sinks": modeling_gpt_oss.eager_attention_forward,
}


class Varied(Llama):
    def __init__(self, **fields):
        self.fields = fields

    def layer(self, config, index):
        usual = super().layer(config, index)
        attention = dataclasses.replace(usual.attention, **self.fields)
        return dataclasses.replace(usual, attention=attention)


@pytest.fixture(params=FIELDS)
def option(request):
    return request.param


@pytest.fixture
def varied(option, model, tmp_path, monkeypatch):
    """A checkpoint's folder, and transformers' model of it."""
    folder = shutil.copytree(model.folder, tmp_path / "varied")
    reference = LlamaForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", REFERENCES[option])
    if option == "sinks":
        path = next(folder.glob("*.safetensors"))
        weights = load_file(path)
        for index, layer in enumerate(reference.model.layers):
            sinks = torch.linspace(-1, 3, reference.config.num_attention_heads) + index
            weights[f"model.layers.{index}.self_attn.sinks"] = layer.self_attn.sinks = sinks
        save_file(weights, path)
    return folder, reference


@pytest.fixture
def start(make_llm, plugins):
    def make(folder, family, backend):
        backends = {**plugins.backends, "paged": Vendor("paged", Paged)}
        offered = dataclasses.replace(
            plugins, backends=backends, models={"LlamaForCausalLM": family}
        )
        return make_llm(folder, backend=backend, plugins=offered, dtype="float32")

    return make


def error_of(llm, reference):
    asked = SamplingParams(
        temperature=0, max_tokens=4, logprobs=0, prompt_logprobs=0, ignore_eos=True
    )
    tokens, actual = tokens_and_logprobs(*llm.generate([[*range(5, 35)]], asked))
    return np.abs(actual - scored_by_transformers(reference, tokens)).max()


@pytest.mark.parametrize("backend", ["cpu", "numpy", "torch-cpu", "paged"])
def test_logprobs_match_transformers(start, varied, option, backend):
    folder, reference = varied
    assert error_of(start(folder, Varied(**FIELDS[option]), backend), reference) < 2e-4


@pytest.mark.parametrize("option", ["sinks"], indirect=True)
def test_each_rank_has_the_sinks_of_its_own_heads(varied, model):
    folder, reference = varied
    whole = reference.model.layers[1].self_attn.sinks
    source = sources_of(Varied(sinks=True), model, folder, Rank(index=1, size=2))["layers.1.sinks"]
    np.testing.assert_array_equal(source.read(), whole.chunk(2)[1])


def test_the_option_matters_to_this_model(start, varied, model):
    assert error_of(start(model.folder, Varied(), "cpu"), varied[1]) > 0.02


def test_a_layer_that_does_not_name_its_options_is_routed_all_the_same(
    start, varied, option, monkeypatch
):
    monkeypatch.setattr("fd_backends.models.Attention.needed_ops", lambda self: ())
    llm = start(varied[0], Varied(**FIELDS[option]), "paged")
    assert llm.engine.runner.ops.replaced == {
        "attention": f"paged_decode: this model sets {option}"
    }


def test_a_backend_that_cannot_take_the_option_refuses_before_any_download(model, option, tmp_path):
    families = {"LlamaForCausalLM": Varied(**FIELDS[option])}
    runner = OpsRunner(
        HeadsFirst("cpu", "float32"), RunnerOptions(dtype="float32", models=families)
    )
    with pytest.raises(MissingOpsError, match=f"the option {option} of attention"):
        runner.check_before_download(ModelSpec(folder=tmp_path, config=model.config))


@pytest.mark.parametrize("cap", [0, -1.0, float("nan"), float("inf")])
def test_a_cap_must_be_a_positive_number(start, model, cap):
    with pytest.raises(ModelError, match=f"soft cap is {cap}"):
        start(model.folder, Varied(soft_cap=cap), "cpu")
