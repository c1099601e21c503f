"""Model families from other distributions: the SmolLM3 example, and those of the guide."""

import dataclasses
import json
import re
import shutil
import subprocess
import sys

import pytest
from safetensors.numpy import load_file, save_file

from conformance_tests.kit.models.recipes import RECIPES
from fd_backends import ModelError
from fd_backends.contract import Rank
from fd_backends.models import Attention, DecoderLayer, ModelFamily, Rotary, Section, TensorSpec
from fd_backends.plugins import discover
from tests.conftest import ROOT
from tests.levels import CI
from tests.models.comparing import assert_matches_transformers

EXAMPLE = ROOT / "examples" / "smollm3"
FAMILY, OWN_LAYER = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs" / "adding-a-model.md").read_text(), re.DOTALL
)
SMOLLM3 = RECIPES["llama"].but(
    "smollm3",
    architectures=["SmolLM3ForCausalLM"],
    model_type="smollm3",
    num_hidden_layers=4,
    no_rope_layer_interval=2,
    use_sliding_window=True,
    sliding_window=9,
    max_window_layers=28,
    attention_bias=True,
    mlp_bias=True,
    tie_word_embeddings=True,
)


@pytest.fixture(scope="module")
def smollm3_site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm3")
    source = shutil.copytree(EXAMPLE, folder / "source")
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target"]
    subprocess.run([*command, folder / "site", source], check=True, capture_output=True)
    return folder / "site"


@pytest.fixture
def smollm3(smollm3_site, monkeypatch):
    monkeypatch.syspath_prepend(smollm3_site)
    monkeypatch.setenv("PYTHONPATH", str(smollm3_site))
    return discover()


@CI
@pytest.mark.xdist_group("smollm3")
@pytest.mark.parametrize(
    "options",
    [
        {"backend": "cpu"},
        {"backend": "numpy"},
        {"backend": "torch-cpu", "tensor_parallel_size": 2},
        {"backend": "xpu", "emulate": True},
    ],
    ids=lambda options: options["backend"],
)
def test_the_smollm3_example_matches_transformers(smollm3, make_llm, models, options):
    model = models[SMOLLM3]
    llm = make_llm(model.folder, plugins=smollm3, max_num_batched_tokens=32, **options)
    assert_matches_transformers(llm, model)


@pytest.mark.xdist_group("smollm3")
def test_the_example_is_short_and_is_needed(smollm3, cli, make_llm, models):
    files = [*EXAMPLE.glob("*.py"), *EXAMPLE.glob("*.toml")]
    assert sum(len(path.read_text().splitlines()) for path in files) < 80
    assert "SmolLM3ForCausalLM" in json.loads(cli("list", "--json")[1])["models"]
    without = dataclasses.replace(smollm3, models={})
    with pytest.raises(ModelError, match="SmolLM3ForCausalLM"):
        make_llm(models[SMOLLM3].folder, plugins=without)


@CI
def test_the_guides_family_matches_transformers_when_sharded(install, make_llm, models):
    install("my_models", FAMILY)
    recipe = RECIPES["llama"].but(
        "seed", architectures=["SeedOssForCausalLM"], model_type="seed_oss", head_dim=16
    )
    model = models[recipe]
    sharded = make_llm(
        model.folder, backend="torch-cpu", tensor_parallel_size=2, plugins=discover()
    )
    assert_matches_transformers(sharded, model)


def test_the_guides_own_layer_reads_tensors_of_other_names(make_llm, model, edited, plugins):
    exec(OWN_LAYER, guide := {"__name__": __name__})

    class Renamed(ModelFamily):
        config_class = "LlamaConfig"

        def layer(self, config, index):
            mlp = guide["FeedForward"](config.hidden_size, config.intermediate_size)
            return DecoderLayer.from_config(config, Attention.from_config(config), mlp)

    folder = edited(config={"architectures": ["Renamed"]})
    weights = load_file(folder / "model.safetensors")
    for old, new in (("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")):
        weights = {name.replace(f"mlp.{old}", f"ffn.{new}"): w for name, w in weights.items()}
    save_file(weights, folder / "model.safetensors")
    offered = dataclasses.replace(plugins, models={"Renamed": Renamed()})
    assert_matches_transformers(make_llm(folder, plugins=offered), model)


def test_with_more_ranks_than_key_heads_each_gets_the_head_that_its_queries_read():
    still = Rotary(frequencies=(0.0,), scale=1, max_positions=8, limit_reason="")
    layer = Attention(
        hidden_size=6, num_heads=8, num_kv_heads=2, head_dim=10, rotary=still, fused_qkv=True
    )
    [fused] = next(iter(layer.weights())).tensors
    assert [[rows for rows, _ in fused.parts(Rank(index=index, size=4))] for index in (1, 2)] == [
        [range(20, 40), range(80, 90), range(100, 110)],
        [range(40, 60), range(90, 100), range(110, 120)],
    ]
    with pytest.raises(ValueError, match="must add up"):
        TensorSpec("fused", (9, 6), 0, (Section(4, "size"),))


ODD = """
from fd_backends.contract import hookimpl
@hookimpl
def fd_backends_get_models():
    return {"Odd": object()}
"""


def test_two_plugins_cannot_share_a_family_and_a_bad_one_harms_no_other(
    install, make_llm, model, edited
):
    install("first", ODD)
    install("second", ODD)
    plugins = discover()
    [failure] = plugins.failures
    assert "second (second): the model 'Odd' is already provided by first" in str(failure)
    assert_matches_transformers(make_llm(plugins=plugins), model)
    with pytest.raises(ModelError, match="which is no ModelFamily"):
        make_llm(edited(config={"architectures": ["Odd"]}), plugins=plugins)


def test_importing_the_layers_loads_no_framework():
    source = (
        "import sys, fd_backends.models.families; print({'torch', 'transformers'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "set()\n"
