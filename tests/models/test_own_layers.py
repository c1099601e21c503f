"""What a family may bring: a decoder layer of its own, and a transform of a weight at load."""

import dataclasses
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from conformance_tests.kit.models.checkpoints import Model
from conformance_tests.kit.models.quantized import quantized_checkpoint, rounded_model
from conformance_tests.kit.models.recipes import MOE_RECIPES, RECIPES
from fd_backends import LoraAdapter, ModelError, SamplingParams
from fd_backends.contract import Ops, Rank
from fd_backends.models import (
    Attention,
    DecoderLayer,
    Layer,
    Location,
    Section,
    TensorSpec,
    WeightSpec,
)
from fd_backends.models.checkpoints.config import read_config
from fd_backends.models.checkpoints.opening import open_checkpoint
from fd_backends.models.checkpoints.sources import describe_weights
from fd_backends.models.families.llama import Llama
from fd_backends.models.families.qwen3_moe import Qwen3Moe
from tests.models.comparing import assert_matches_transformers

LLAMA = "LlamaForCausalLM"
RECIPE = RECIPES["llama"].but("in-bfloat16", torch_dtype="bfloat16")
RECIPE = dataclasses.replace(RECIPE, stored="bfloat16")


@pytest.fixture
def llm_of(make_llm, plugins):
    def make(family, folder, architecture=LLAMA, **options):
        offered = dataclasses.replace(plugins, models={architecture: family})
        return make_llm(folder, plugins=offered, **options)

    return make


@dataclass(frozen=True)
class Block(Layer):
    """The usual arithmetic, with no field that has a name of `DecoderLayer`'s."""

    first_norm: Layer
    mixer: Layer
    second_norm: Layer
    feed_forward: Layer

    def bind(self, device):
        first_norm, mixer, second_norm, feed_forward = (p.bind(device) for p in self.sublayers())

        def forward(x, residual, cache, step):
            x, residual = first_norm(x, residual)
            x, residual = second_norm(mixer(x, cache, step), residual)
            return feed_forward(x), residual

        return forward


class OwnBlocks(Qwen3Moe):
    def layer(self, config, index):
        usual = super().layer(config, index)
        return Block(usual.attention_norm, usual.attention, usual.mlp_norm, usual.mlp)


def test_an_own_layer_has_its_parts_caches_rotations_and_routers(llm_of, make_llm, models):
    recipe = MOE_RECIPES["qwen3-moe"]
    model, params = models[recipe], SamplingParams(max_tokens=3, return_routed_experts=True, seed=0)
    own = llm_of(OwnBlocks(), model.folder, recipe.architecture)
    assert_matches_transformers(own, model)
    [actual], [usual] = (
        llm.generate("a", params)[0].outputs for llm in (own, make_llm(model.folder))
    )
    np.testing.assert_array_equal(actual.routed_experts, usual.routed_experts)
    with pytest.raises(ValueError, match="2048 positions"):
        llm_of(OwnBlocks(), model.folder, recipe.architecture, max_model_len=2049)


def test_a_layer_with_two_caches_is_refused(llm_of, model):
    class Twice(Llama):
        def layer(self, config, index):
            usual = super().layer(config, index)
            return Block(usual.attention_norm, usual.attention, usual.mlp_norm, usual.attention)

    with pytest.raises(ModelError, match="Block has 2 parts that keep a cache"):
        llm_of(Twice(), model.folder)


def halves_apart(rows):
    return np.concatenate([rows[0::2], rows[1::2]])


def interleaved(rows):
    return np.stack(np.split(rows, 2), axis=1).reshape(rows.shape)


class Scrambled(Llama):
    """Its checkpoints interleave the rows of `up_proj`, and keep a norm's weight as a logarithm."""

    regroup = staticmethod(halves_apart)

    def relocate(self, weights, names):
        for weight in weights:
            yield dataclasses.replace(weight, tensors=tuple(map(self.placed, weight.tensors)))

    def placed(self, tensor):
        name, shape = f"{tensor.module}.weight", tensor.shape
        if tensor.module.endswith("up_proj"):
            at = Location(name, shape, transform=self.regroup, keeps_type=True)
        elif tensor.module == "model.norm":
            at = Location("model.norm.log", shape, transform=np.exp)
        else:
            return tensor
        return dataclasses.replace(tensor, stored_at=(at,))


def scramble(weights):
    weights = {n: interleaved(w) if "up_proj.w" in n else w for n, w in weights.items()}
    weights["model.norm.log"] = np.log(weights.pop("model.norm.weight").astype(np.float32))
    return weights


def scrambled(model, folder):
    shutil.copytree(model.folder, folder)
    save_file(scramble(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def test_a_transform_applies_at_the_start_and_in_updates(llm_of, models, tmp_path):
    old, new = models[RECIPE], models[RECIPE.retrained()]
    llm = llm_of(Scrambled(), first := scrambled(old, tmp_path / "old"))
    assert_matches_transformers(llm, old)
    llm.update_weights(scramble(load_file(new.folder / "model.safetensors")))
    assert_matches_transformers(llm, new)
    llm.update_weights(first)
    assert_matches_transformers(llm, old)


def test_a_transform_follows_an_adapters_merge(llm_of, make_llm, models, tmp_path):
    model, random = models[RECIPE], np.random.default_rng(0)
    down, up = (random.normal(0, 0.3, shape).astype(np.float32) for shape in ((2, 64), (104, 2)))
    module, config = "base_model.model.model.layers.0.mlp.up_proj", {"r": 2, "lora_alpha": 2}
    plain, stored = (
        LoraAdapter({f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": rows}, config)
        for rows in (up, interleaved(up))
    )
    base, expected, actual = (
        llm.generate("a", SamplingParams(temperature=0, logprobs=0))[0].outputs[0]
        for llm in (
            make_llm(model.folder),
            make_llm(model.folder, lora_adapter=plain),
            llm_of(Scrambled(), scrambled(model, tmp_path / "base"), lora_adapter=stored),
        )
    )
    assert actual.token_ids == expected.token_ids != base.token_ids
    assert actual.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)


def sources_of(family, model, folder, rank):
    config = read_config(model.config, {LLAMA: family})
    sources = describe_weights(config.decoder, open_checkpoint(config, folder), rank)
    return {source.name: source for source in sources}


def test_ranks_share_the_transformed_tensor_and_moved_values_keep_their_type(models, tmp_path):
    model, rank = models[RECIPE], Rank(index=1, size=2)
    actual = sources_of(Scrambled(), model, scrambled(model, tmp_path / "model"), rank)
    expected = sources_of(Llama(), model, model.folder, rank)
    name = "layers.1.gate_up"
    assert (actual[name].format, actual["final_norm"].format) == ("bfloat16", "float32")
    np.testing.assert_array_equal(actual[name].read(), expected[name].read())


def test_weights_are_rounded_after_a_transform_and_stored_codes_are_refused(
    llm_of, models, tmp_path
):
    model = models[RECIPE]
    folder = scrambled(model, tmp_path / "model")
    rounded = rounded_model(model, "wint8", Ops.quantization_group_sizes)
    assert_matches_transformers(llm_of(Scrambled(), folder, quantization="wint8"), rounded)
    stored = quantized_checkpoint(Model("scrambled", folder), "int8")
    with pytest.raises(ModelError, match=r"up_proj\.weight is quantized, and this family transf"):
        llm_of(Scrambled(), stored.folder)


@pytest.mark.parametrize(
    ("regroup", "cause"),
    [
        (np.transpose, r"gave bfloat16 \[64, 104\], but .* is declared as bfloat16 \[104, 64\]"),
        (lambda rows: rows.astype(np.float32), "gave float32"),
        (lambda rows: np.full_like(rows, np.inf), "NaN or infinity after its transform"),
    ],
    ids=["shape", "type", "not finite"],
)
def test_a_transform_with_a_wrong_result_is_named(llm_of, models, tmp_path, regroup, cause):
    (family := Scrambled()).regroup = regroup
    with pytest.raises(ModelError, match=cause):
        llm_of(family, scrambled(models[RECIPE], tmp_path / "model"))


@dataclass(frozen=True)
class HeadMixer(Layer):
    """Multiplies each value head by a matrix, which checkpoints store transposed."""

    heads: int
    dim: int

    def weights(self):
        rows = Section(self.heads, "num_key_value_heads", self.dim)
        stored = Location(
            "mixer",
            (self.heads, self.dim, self.dim),
            transform=lambda stack: stack.swapaxes(1, 2).reshape(rows.size, -1),
        )
        tensor = TensorSpec("mixer", (rows.size, self.dim), 0, (rows,), (stored,))
        return [WeightSpec("mixer", "parameter", (tensor,), head_rows=self.dim)]

    def bind(self, device):
        weight = device.weight("mixer")
        return lambda x: device.ops.linear_per_head(x, weight)


class MixedValues(Llama):
    def layer(self, config, index):
        mixer = HeadMixer(config.num_key_value_heads, config.head_dim)
        attention = Attention.from_config(config, value_norm=mixer)
        return DecoderLayer.from_config(config, attention, super().layer(config, index).mlp)


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_a_product_per_head_undoes_a_rotation_of_each_value_head(llm_of, model, edited, backend):
    weights = load_file((folder := edited()) / "model.safetensors")
    for layer in ("model.layers.0", "model.layers.1"):
        turns = np.linalg.qr(np.random.default_rng(0).normal(size=(2, 16, 16)))[0]
        values = weights[name := f"{layer}.self_attn.v_proj.weight"].reshape(2, 16, 64)
        weights[name] = (turns @ values).reshape(32, 64).astype(np.float32)
        weights[f"{layer}.mixer"] = np.ascontiguousarray(turns, np.float32)
    save_file(weights, folder / "model.safetensors")
    assert_matches_transformers(llm_of(MixedValues(), folder, backend=backend), model)


def test_dummy_weights_need_no_transform(llm_of, model):
    llm = llm_of(MixedValues(), model.folder, load_format="dummy")
    [output] = llm.generate("a", SamplingParams(max_tokens=2, ignore_eos=True))[0].outputs
    assert (output.finish_reason, output.error) == ("length", None)
