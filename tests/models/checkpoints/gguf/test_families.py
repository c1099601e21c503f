"""Each family, as llama.cpp's converter lays it out, against transformers on the same values."""

import logging

import numpy as np
import pytest

from conformance_tests.kit.models.gguf_files import gguf_twin, with_whole_groups
from conformance_tests.kit.models.recipes import ALL_RECIPES, RECIPES
from fd_backends.contract import ModelSpec, RunnerOptions
from fd_backends.ops import NumpyOps
from fd_backends.runner import OpsRunner
from tests.levels import CI, FULL_MODELS
from tests.models.checkpoints.test_checkpoints import scores
from tests.models.comparing import assert_matches_transformers

YARN = {"type": "yarn", "factor": 32, "original_max_position_embeddings": 64}
# No key holds these options, so a file always has the published models' values.
AS_PUBLISHED = {
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False, "sliding_window": None},
    "qwen3-moe": {"mlp_only_layers": []},
    "olmo3": {"rope_theta": 500_000.0},
    "gemma3": {"query_pre_attn_scalar": 32},
    "gpt-oss": {"swiglu_limit": 7.0},
    "qwen3-next": {"norm_topk_prob": True, "mlp_only_layers": []},
    "deepseek-v2": {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
}
QUICK = ("llama3", "qwen3.5", "deepseek-v3")


def published(name):
    return ALL_RECIPES[name].but("published", **AS_PUBLISHED.get(name, {}))


@pytest.fixture(scope="module")
def mixed(models):
    """Every type is in it, and the queries, keys and values of a layer differ in theirs."""
    return gguf_twin(models[with_whole_groups(RECIPES["llama3"])])


@pytest.mark.parametrize(
    "name",
    # The converter writes Granite 4.0 as Granite 3.
    [
        pytest.param(name, marks=() if name in QUICK else CI)
        for name in ALL_RECIPES
        if name != "granite4"
    ],
)
def test_family_matches_transformers(models, make_llm, name):
    model = gguf_twin(models[published(name)], ["Q5_1", "Q8_0"])
    assert_matches_transformers(make_llm(model.folder, backend="numpy"), model)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_float_file_matches_transformers(model, make_llm, kind):
    twin = gguf_twin(model, [kind])
    assert_matches_transformers(make_llm(twin.folder, backend="cpu"), twin)


@pytest.mark.parametrize("backend", ["numpy", "cpu", "torch-cpu"])
def test_mixed_types_match_transformers(make_llm, mixed, backend, caplog):
    floats = {"quantization": "wint8"} if backend == "cpu" else {}
    assert_matches_transformers(make_llm(mixed.folder, backend=backend, **floats), mixed)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_cpu_rounds_activations_by_default(make_llm, mixed):
    default, asked, floats = (
        np.array(scores(make_llm(mixed.folder, backend="cpu", quantization=mode)))
        for mode in (None, "w4a8", "wint4")
    )
    assert np.array_equal(default, asked)
    assert 1e-3 < abs(default - floats).mean() < 0.1


@pytest.mark.parametrize("quantization", [None, "wint8"])
def test_bits_on_cpu_do_not_depend_on_the_batch(make_llm, mixed, quantization):
    whole, *chunked = (
        scores(
            make_llm(mixed.folder, backend="cpu", quantization=quantization, max_num_seqs=1,
                     max_num_batched_tokens=rows)
        )
        for rows in (64, 1, 2, 7)
    )  # fmt: skip
    assert chunked == [whole] * 3


def test_ops_that_predate_the_types_get_the_same_values(plugins, mixed, caplog):
    seen = set()

    class Older(NumpyOps):
        def load_quantized(self, source):
            seen.add(source.format.codes)
            return super().load_quantized(source)

    def matrices(ops):
        runner = OpsRunner(ops, RunnerOptions(dtype="float32", models=plugins.models))
        runner.load_model(ModelSpec(folder=mixed.folder, config=mixed.config))
        x, weights = np.eye(256, dtype=np.float32), runner._weights
        return {
            name: (ops.quantized_linear if name in weights.quantized else ops.linear)(x, handle)
            for name, handle in weights.handles.items()
            if "norm" not in name
        }

    older, newer = matrices(Older()), matrices(NumpyOps())
    assert seen == {"int4", "int8"}
    assert "Older does not honour q4_k, so those weights are dequantized" in caplog.text
    assert all(np.array_equal(older[name], newer[name]) for name in newer)


@pytest.mark.parametrize(
    "name", [pytest.param("llama3", marks=CI), pytest.param("qwen3.5-moe", marks=FULL_MODELS)]
)
def test_two_ranks_cut_through_the_groups(models, make_llm, name):
    model = gguf_twin(models[with_whole_groups(ALL_RECIPES[name])])
    llm = make_llm(model.folder, backend="torch-cpu", tensor_parallel_size=2)
    assert_matches_transformers(llm, model)
