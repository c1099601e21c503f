"""gpt-oss with MXFP4 experts. The suite has its float model, and where features meet."""

import dataclasses
import logging

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from conformance_tests.kit.models.checkpoints import Model
from conformance_tests.kit.models.quantized import quantized_checkpoint
from conformance_tests.kit.models.recipes import MOE_RECIPES
from fd_backends import ModelError, SamplingParams
from fd_backends.contract import MXFP4, ModelSpec, RunnerOptions, honours
from fd_backends.kernels import Limits, kernel
from fd_backends.kernels.quantized_cases import random_quantized
from fd_backends.kernels.routing import takes_format
from fd_backends.ops import NumpyOps
from fd_backends.runner import OpsRunner
from tests.engine.lora import test_lora
from tests.levels import CI
from tests.models.comparing import assert_matches_transformers

GPT_OSS = MOE_RECIPES["gpt-oss"]
STACK = "model.layers.1.mlp.experts.gate_up_proj"


@pytest.fixture(scope="module")
def mxfp4(models):
    return quantized_checkpoint(models[GPT_OSS], "mxfp4")


def scores(llm, prompts=([*range(5, 50)],)):
    params = SamplingParams(max_tokens=4, seed=1, logprobs=0, prompt_logprobs=0)
    result = llm.generate([*prompts], params)[-1]
    entries = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    return np.array([one.logprob for entry in entries for one in entry.values()])


def test_the_suites_checkpoint_has_the_layout_that_transformers_reads(mxfp4):
    stored = load_file(mxfp4.folder / "model.safetensors")
    theirs = convert_moe_packed_tensors(stored[f"{STACK}_blocks"], stored[f"{STACK}_scales"])
    assert torch.equal(theirs.double(), mxfp4._reference.state_dict()[STACK])


@pytest.mark.parametrize("backend", ["numpy", "cpu", "torch-cpu"])
def test_mxfp4_matches_transformers(make_llm, mxfp4, backend, caplog):
    assert_matches_transformers(make_llm(mxfp4.folder, backend=backend), mxfp4)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@CI
def test_four_ranks_cut_through_mxfp4s_groups(make_llm, mxfp4):
    llm = make_llm(mxfp4.folder, backend="torch-cpu", tensor_parallel_size=4)
    assert_matches_transformers(llm, mxfp4)


@pytest.mark.parametrize("quantization", [None, "w4a8"])
def test_bits_on_cpu_do_not_depend_on_the_batch(make_llm, mxfp4, quantization):
    alone = scores(make_llm(mxfp4.folder, quantization=quantization))
    small = {"max_num_batched_tokens": 7, "max_num_seqs": 4, "num_threads": 3}
    crowded = make_llm(mxfp4.folder, quantization=quantization, **small)
    assert np.array_equal(alone, scores(crowded, [[1, 2, 3], [*range(5, 50)]]))


class Recording(NumpyOps):
    """It was written before MXFP4, so it has no mark."""

    def __init__(self):
        self.formats = {}

    def load_quantized(self, source):
        self.formats[source.name] = source.format
        return super().load_quantized(source)


def loaded(ops, model, **options):
    spec = ModelSpec(folder=model.folder, config=model.config, max_model_len=32, **options)
    OpsRunner(ops, RunnerOptions(dtype="float32")).load_model(spec)
    return ops


def test_ops_that_do_not_honour_mxfp4_get_the_same_values_in_int8(mxfp4, caplog):
    assert {format.codes for format in loaded(Recording(), mxfp4).formats.values()} == {"int8"}
    assert caplog.text.count("does not honour mxfp4") == 1
    source = random_quantized("experts", (2, 8, 70), MXFP4, scattered=True)
    assert np.array_equal(source.mxfp4_as_int8().dequantized().read(), source.dequantized().read())
    assert source.num_bytes == 2 * 8 * 4 * 17


@pytest.mark.parametrize(("codes", "takes"), [(None, False), (("int4",), True)])
def test_an_unmarked_kernel_keeps_mxfp4_away_unless_it_states_its_codes(codes, takes):
    class Declared(NumpyOps):
        @kernel("product", Limits(codes=codes))
        def quantized_linear(self, x, weight):
            return NotImplemented

    assert takes_format(Declared(), "mxfp4", ["quantized_linear"]) == takes


@pytest.mark.parametrize("load_format", ["safetensors", "dummy"])
def test_a_mode_rounds_the_float_weights_and_keeps_the_experts_codes(mxfp4, load_format):
    class Honouring(Recording):
        @honours("mxfp4")
        def load_quantized(self, source):
            return super().load_quantized(source)

    assert len(loaded(Honouring(), mxfp4, load_format=load_format).formats) == 4
    formats = loaded(Honouring(), mxfp4, load_format=load_format, quantization="w4a8").formats
    assert formats["layers.0.experts_down"] == dataclasses.replace(MXFP4, int8_activations=True)
    assert (formats["layers.0.qkv"].codes, formats["head"].codes) == ("int4", "int8")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda scales: torch.full_like(scales, 255), "NaN"),
        (lambda scales: scales[:, :-1].clone(), "gate_up_proj_scales has the shape"),
        (torch.Tensor.float, "gate_up_proj_scales is stored as float32"),
    ],
)
def test_bad_scales_are_refused(make_llm, mxfp4, edited, change, words):
    path = edited(mxfp4) / "model.safetensors"
    tensors = {name: one.clone() for name, one in load_file(path).items()}
    save_file(tensors | {f"{STACK}_scales": change(tensors[f"{STACK}_scales"])}, path)
    with pytest.raises(ModelError, match=words):
        make_llm(path.parent)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_on_square_experts_is_not_transposed(make_llm, models, tmp_path):
    """The published models' inner width is their hidden size, so shapes cannot tell."""
    model = models[GPT_OSS.but("square", intermediate_size=64)]
    adapted = test_lora.trained(model, target_modules=[], target_parameters=["down_proj"], r=3)
    adapted.save_pretrained(tmp_path)
    llm = make_llm(model.folder, lora_adapter=tmp_path)
    assert test_lora.scores(llm) == test_lora.unmerged(adapted)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_changes_the_float_weights_beside_mxfp4_experts(make_llm, mxfp4, tmp_path):
    """gpt-oss is published only so, and a trainer dequantizes it while loading."""
    floats = Model("dequantized", mxfp4._reference_folder)
    first, second = (test_lora.trained(floats, seed, target_modules=["v_proj"]) for seed in (0, 1))
    first.save_pretrained(tmp_path)
    llm = make_llm(mxfp4.folder, lora_adapter=tmp_path)
    assert test_lora.scores(llm) == test_lora.unmerged(first)
    second.save_pretrained(tmp_path)
    llm.update_weights(tmp_path)
    assert test_lora.scores(llm) == test_lora.unmerged(second)
    on_experts = test_lora.trained(floats, target_modules=[], target_parameters=["down_proj"])
    on_experts.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="experts, which are stored in MXFP4"):
        llm.update_weights(tmp_path)


def test_a_limit_that_is_not_positive_is_refused(make_llm, models):
    with pytest.raises(ModelError, match=r"swiglu_limit=0\.0"):
        make_llm(models[GPT_OSS].folder, hf_overrides={"swiglu_limit": 0.0})
