"""`conform --model`: any registered family, from only a config."""

import json

import pytest
import transformers

from conformance_tests.kit.models.given import GivenModel
from conformance_tests.kit.models.recipes import RECIPES, VOCAB_SIZE
from conformance_tests.settings import Settings
from conformance_tests.supervisor import run_suite
from fd_backends import ModelError
from tests.levels import CI, FULL_SUITES
from tests.models.comparing import assert_matches_transformers
from tests.models.test_model_plugins import EXAMPLE

PLUGIN = (EXAMPLE / "fd_backends_smollm3.py").read_text()
LARGE = {
    "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "vocab_size": 128256,
    "num_attention_heads": 16, "num_key_value_heads": 4, "pad_token_id": 128004,
}  # fmt: skip
SMOLLM3 = LARGE | {
    "architectures": ["SmolLM3ForCausalLM"],
    "model_type": "smollm3",
    "no_rope_layers": [1, 1, 1, 0] * 9,
}
WRAPPED_EXPERTS = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "model_type": "qwen3_5_moe",
    "quantization_config": {"quant_method": "fp8"},
    "text_config": {key: value for key, value in LARGE.items() if key != "intermediate_size"} | {
        "model_type": "qwen3_5_moe_text", "head_dim": 64, "full_attention_interval": 3,
        "linear_num_key_heads": 16, "linear_num_value_heads": 48, "num_experts": 256,
        "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
}  # fmt: skip
WINDOWS = LARGE | {
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "head_dim": 32,
    "sliding_window": 4096,
}


def written(folder, config):
    (path := folder / "any-name.json").write_text(json.dumps(config))
    return str(path)


@pytest.mark.parametrize(
    ("config", "kept"),
    [
        (WRAPPED_EXPERTS, {"num_hidden_layers": 3, "linear_num_value_heads": 6, "num_experts": 16}),
        (WINDOWS, {"num_hidden_layers": 6, "sliding_window": 13, "head_dim": 32}),
        (RECIPES["qwen2"].config, {"hidden_size": 64, "sliding_window": 9, "max_window_layers": 1}),
    ],
    ids=["wrapped experts", "windows", "tiny already"],
)
def test_a_shrunk_config_keeps_each_kind_of_layer(tmp_path, plugins, make_llm, config, kept):
    model = GivenModel(written(tmp_path, config), plugins.models, tmp_path).tiny()
    assert {key: model.config[key] for key in kept} == kept
    assert model.config["vocab_size"] == VOCAB_SIZE
    assert_matches_transformers(make_llm(model.folder, max_num_batched_tokens=32), model)


def test_in_16_bits_no_row_is_lost_to_a_near_tie(tmp_path, plugins):
    given = GivenModel(written(tmp_path, WRAPPED_EXPERTS), plugins.models, tmp_path)
    clear = [
        given.tiny(dtype).routing(range(60)).clear_rows("bfloat16").all()
        for dtype in ("float32", "bfloat16")
    ]
    assert clear == [False, True]


@pytest.mark.parametrize(
    ("config", "said"),
    [({}, "must name its family"), ({"architectures": ["A"], "model_type": "a"}, "cannot read")],
)
def test_a_config_without_a_reference_is_refused(tmp_path, plugins, config, said):
    with pytest.raises(ModelError, match=said):
        assert GivenModel(written(tmp_path, config), plugins.models, tmp_path).tiny()


def outcomes(backend, model, *checks):
    report = run_suite(backend, Settings(model=model, checks=checks, dtypes=("float32",)))
    assert not report.problem
    return {check.name: check for check in report.checks}


@pytest.mark.parametrize(
    "backend", [pytest.param("cpu", marks=CI), pytest.param("torch-cpu", marks=FULL_SUITES)]
)
def test_a_plugins_family_passes_from_its_config_alone(tmp_path, install, backend):
    install("smol", PLUGIN)
    tiers = "runner.real_model", "runner.given_model", "engine.given_model"
    found = outcomes(backend, written(tmp_path, SMOLLM3), *tiers)
    assert "has no weights" in found.pop("runner.real_model").note
    assert all(check.ok for check in found.values()), found
    assert sum(check.outcome == "passed" for check in found.values()) >= 14


@FULL_SUITES
def test_a_family_with_experts_and_state_passes_every_schedule(tmp_path):
    found = outcomes("cpu", written(tmp_path, WRAPPED_EXPERTS), "runner.given_model")
    assert {check.outcome for check in found.values()} == {"passed"}, found


@FULL_SUITES
@pytest.mark.parametrize(
    ("plugin", "subject"),
    [(PLUGIN.replace("rotary.switched_off()", "rotary"), "span"), ("", "architecture of --model")],
    ids=["rope in every layer", "no family"],
)
def test_a_wrong_or_missing_family_fails(tmp_path, install, plugin, subject):
    install("smol", plugin)
    model = written(tmp_path, SMOLLM3)
    [check] = outcomes("cpu", model, "runner.given_model[split]").values()
    assert check.outcome == "failed" and subject in check.failure.subject
    assert f"--model={model}" in check.failure.rerun


@FULL_SUITES
def test_a_plugins_checkpoint_needs_no_tokenizer(tmp_path, install):
    install("smol", PLUGIN)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "vocab_size": 50}
    config = transformers.SmolLM3Config(**LARGE | sizes | {"pad_token_id": 0})
    transformers.SmolLM3ForCausalLM(config).save_pretrained(tmp_path / "model")
    found = outcomes("numpy", str(tmp_path / "model"), "runner.real_model")
    assert found["runner.real_model"].outcome == "passed", found
