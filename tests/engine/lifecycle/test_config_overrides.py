"""An override changes what it names, in any spelling, and nothing else."""

import itertools
import json

import pytest

from conformance_tests.kit.models.recipes import MOE_RECIPES
from fd_backends.engine.lifecycle.config_overrides import with_overrides
from tests.models.checkpoints.test_checkpoints import scores

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("is_newer_file", [True, False])
@pytest.mark.parametrize(
    ("own", "override", "expected"),
    [
        ({"rope_type": "default"}, YARN, YARN),
        (YARN, {"factor": 2.0}, YARN | {"factor": 2.0}),
        (YARN, {"type": "linear", "factor": 2.0}, {"rope_type": "linear", "factor": 2.0}),
        (YARN, {"rope_theta": 50.0}, YARN | {"rope_theta": 50.0}),
        (YARN | {"beta_fast": 2}, {"beta_fast": None}, YARN),
        (YARN, None, {"rope_type": "default"}),
    ],
)
def test_a_rope_override_keeps_the_models_other_values(
    make_llm, edited, key, is_newer_file, own, override, expected
):
    older = {"rope_parameters": None, "rope_scaling": own, "rope_theta": 1e6}
    newer = {"rope_parameters": own | {"rope_theta": 1e6}, "rope_scaling": None, "rope_theta": None}
    folder = edited(config=newer if is_newer_file else older)
    actual = scores(make_llm(folder, hf_overrides={key: override}))
    config = json.loads((path := folder / "config.json").read_text())
    config = {name: value for name, value in config.items() if not name.startswith("rope")}
    path.write_text(json.dumps(config | {"rope_parameters": {"rope_theta": 1e6} | expected}))
    assert actual == scores(make_llm(folder))


@pytest.mark.parametrize(
    ("stored", "given"), [*itertools.permutations(["num_experts", "num_local_experts"])]
)
def test_an_override_wins_over_the_options_other_name(make_llm, models, edited, stored, given):
    model = models[MOE_RECIPES["qwen3-moe"]]
    count = model.config.get(stored) or model.config[given]
    folder = edited(model, config={stored: count + 1, given: None})
    assert scores(make_llm(folder, hf_overrides={given: count})) == scores(make_llm(model.folder))


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        ({"q": {"bits": 4, "sym": True}}, {"q": {"sym": False}}, {"q": {"bits": 4, "sym": False}}),
        ({"dtype": "float32"}, {"torch_dtype": "float16"}, {"dtype": "float16"}),
        ({"compression_config": {"format": "x"}}, {"quantization_config": None}, {}),
        ({"layer_types": ["full_attention"]}, {"max_window_layers": 0}, {"max_window_layers": 0}),
        (
            {"layer_types": ["a", "b", "a"]},
            {"num_hidden_layers": 2},
            {"num_hidden_layers": 2, "layer_types": ["a", "b"]},
        ),
    ],
)
def test_nested_older_and_derived_keys_follow_an_override(config, overrides, expected):
    assert with_overrides(config, overrides) == expected


def test_max_model_len_may_stand_beside_a_rope_override(make_llm):
    llm = make_llm(hf_overrides={"rope_parameters": YARN, "max_model_len": 200})
    assert llm.engine.options.max_model_len == 200
    assert scores(llm) == scores(make_llm(hf_overrides={"rope_parameters": YARN}))
