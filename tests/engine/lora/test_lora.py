"""Merged LoRA adapters, against transformers with the model that PEFT has merged."""

import copy
import json
import os

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from conformance_tests.kit.models.recipes import MOE_RECIPES, RECIPES
from fd_backends import ConfigError, EngineOptions, LoraAdapter, ModelError, SamplingParams
from fd_backends.engine import Engine
from tests.server.conftest import running

IDS = [*range(20, 44)]
KINDS = {
    "DoRA on the embedding": {"use_dora": True, "target_modules": ["q_proj", "embed_tokens"]},
    "plain": {},
    "rank-stabilized, with patterns": {
        "use_rslora": True,
        "rank_pattern": {"q_proj": 2, "layers.1.mlp.up_proj": 6},
        "alpha_pattern": {r"layers\.0\..*v_proj": 3},
    },
    "some layers": {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": 1},
    "patterns for modules": {"target_modules": r".*mlp\..*_proj", "exclude_modules": ["up_proj"]},
    "DoRA": {"use_dora": True},
    "whole modules": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "norm"]},
    "embedding and head": {"target_modules": ["embed_tokens", "lm_head"]},
}


def trained(model, seed=0, vocab_size=None, step=0.05, **config):
    """A PEFT model whose trainable tensors have all moved."""
    base = transformers.AutoModelForCausalLM.from_pretrained(model.folder, dtype="float32")
    torch.manual_seed(seed)
    if vocab_size:
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
    usual = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
    adapted = peft.get_peft_model(base, peft.LoraConfig(**usual | config))
    with torch.no_grad():
        for tensor in filter(lambda one: one.requires_grad, adapted.parameters()):
            tensor += step * torch.randn_like(tensor)
    return adapted


def expected(adapted):
    with torch.no_grad():
        logits = copy.deepcopy(adapted).merge_and_unload().double()(torch.tensor([IDS])).logits[0]
    return pytest.approx(logits.log_softmax(-1)[range(len(IDS) - 1), IDS[1:]].tolist(), abs=2e-4)


def unmerged(adapted):
    """What PEFT's own forward pass gives. Its merge would add to both ends of a tied model."""
    with torch.no_grad():
        logits = adapted.eval()(torch.tensor([IDS])).logits[0]
    return pytest.approx(logits.log_softmax(-1)[range(len(IDS) - 1), IDS[1:]].tolist(), abs=2e-4)


def scores(llm):
    [result] = llm.generate(IDS, SamplingParams(max_tokens=0, prompt_logprobs=0))
    return [
        entry[id_].logprob for entry, id_ in zip(result.prompt_logprobs[1:], IDS[1:], strict=True)
    ]


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kind", KINDS)
def test_each_way_of_giving_an_adapter_gives_the_merged_model(make_llm, model, tmp_path, kind):
    adapted = trained(model, **KINDS[kind])
    adapted.save_pretrained(tmp_path)
    config, right = adapted.peft_config["default"], expected(adapted)
    saved = LoraAdapter(peft.get_peft_model_state_dict(adapted), config)
    live = {name: one for name, one in adapted.named_parameters() if one.requires_grad}
    assert scores(make_llm(model.folder)) != right
    for adapter in tmp_path, saved:
        assert scores(make_llm(model.folder, lora_adapter=adapter)) == right
    for update in (
        tmp_path,
        saved,
        LoraAdapter(live, config),
        LoraAdapter(adapted.state_dict(), config),
    ):
        (llm := make_llm(model.folder)).update_weights(update)
        assert scores(llm) == right


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen2", {"target_modules": ["q_proj", "v_proj"], "lora_bias": True}),
        ("qwen2", {"target_modules": ["q_proj"], "bias": "all"}),
        ("phi3", {}),
        ("olmo3", {}),
        ("gemma3", {}),
        ("granite", {"target_modules": ["q_proj", "o_proj"]}),
    ],
    ids=str,
)
def test_other_families(make_llm, models, tmp_path, family, config):
    (adapted := trained(model := models[RECIPES[family]], **config)).save_pretrained(tmp_path)
    assert scores(make_llm(model.folder, lora_adapter=tmp_path)) == expected(adapted)


def test_each_step_sends_only_the_adapter_and_leaves_nothing_of_the_last(make_llm, model, tmp_path):
    trained(model).save_pretrained(tmp_path)
    llm = make_llm(lora_adapter=tmp_path)
    for step in 1, 2:
        adapted = trained(model, step, target_modules=["q_proj" if step == 1 else "up_proj"])
        llm.sleep(step)
        with llm.begin_weight_update(lora_config=adapted.peft_config["default"]) as update:
            for name, tensor in peft.get_peft_model_state_dict(adapted).items():
                update.add(f"module.{name}", tensor)
        llm.wake_up()
        assert scores(llm) == expected(adapted)


def test_the_base_is_the_last_folder_as_it_was_loaded(llm, models, edited, tmp_path):
    other = models[RECIPES["llama"].retrained()]
    (adapted := trained(other)).save_pretrained(adapter := tmp_path / "adapter")
    llm.update_weights(folder := edited(other))
    llm.update_weights(adapter)
    assert scores(llm) == expected(adapted)
    os.utime(folder / "model.safetensors", (0, 0))
    with pytest.raises(ModelError, match="have changed since"):
        llm.update_weights(adapter)
    assert scores(llm) == expected(adapted)
    for _ in range(2):
        llm.update_weights(load_file(folder / "model.safetensors"))
    with pytest.raises(ModelError, match="came from no folder"):
        llm.update_weights(adapter)


def test_a_base_as_tensors_is_followed_by_adapters_alone(make_llm, models, tmp_path, monkeypatch):
    """As verl sends them: to dummy weights, and under the names of PEFT's wrapped layers."""
    other, llm = models[RECIPES["llama"].reseeded()], make_llm(load_format="dummy")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    for _ in range(2):
        base = load_file(other.folder / "model.safetensors")
        llm.update_weights({n.replace("_proj.", "_proj.base_layer."): t for n, t in base.items()})
        for tensor in base.values():
            tensor.zero_()
        for seed in 1, 2:
            adapted = trained(other, seed)
            tensors = peft.get_peft_model_state_dict(adapted)
            llm.update_weights(LoraAdapter(tensors, adapted.peft_config["default"]))
            assert scores(llm) == expected(adapted)
        assert len([*tmp_path.glob("fd-backends-base-*")]) == 1
    llm.update_weights(other.folder)
    assert not [*tmp_path.glob("fd-backends-base-*")]


def test_rounding_follows_the_merge(make_llm, model, tmp_path):
    (adapted := trained(model)).save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = make_llm(tmp_path / "merged", quantization="wint8")
    own = make_llm(lora_adapter=tmp_path / "adapter", quantization="wint8")
    assert scores(own) == pytest.approx(scores(merged), abs=2e-4)


def test_the_server_takes_an_adapters_folder_and_an_integer_version(llm, model, tmp_path):
    (adapted := trained(model)).save_pretrained(tmp_path / "12")
    with running(llm, weights_dir=tmp_path, api_keys=("k",)) as server:
        server.http.headers["authorization"] = "Bearer k"
        state = server.http.post("/v1/update_weights", json={"version": 12}).json()
    assert (state["weight_version"], scores(llm)) == ("12", expected(adapted))


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("config", "change", "cause"),
    [
        ({"r": 8}, None, r"has the shape \[4, \d+\], but .* imply \[8, "),
        ({"peft_type": "IA3"}, None, "peft_type=IA3"),
        ({"init_lora_weights": "pissa"}, None, "init_lora_weights='pissa'"),
        ({"target_parameters": ["norm.weight"]}, None, "names model.norm.weight, whose"),
        ({"lora_alpha": None}, None, "lora_alpha: must be a number"),
        ({"rank_pattern": {"(": 2}}, None, "is no pattern"),
        ({"use_dora": True}, None, "lacks the tensor .*lora_magnitude_vector"),
        ({}, lambda t: t.pop(f"{Q}.lora_B.weight"), "lacks the tensor .*q_proj.lora_B"),
        ({}, lambda t: t[f"{Q}.lora_B.weight"].fill_(torch.nan), "q_proj.weight holds NaN"),
        ({}, lambda t: t.update({"x.lora_A.weight": torch.ones(1)}), "the model lacks: x.weight"),
        ({}, lambda t: t.update({f"{Q}.lora_A.b.weight": torch.ones(1)}), "only one adapter"),
        ({}, lambda t: [t.pop(f"{Q}.lora_{x}.weight") for x in "AB"], "names .*q_proj, whose"),
        ({"modules_to_save": ["lm_head"]}, None, "names lm_head, whose tensors it lacks"),
        ({}, dict.clear, "no LoRA tensors"),
    ],
)
def test_a_bad_adapter_is_refused_and_changes_nothing(llm, model, config, change, cause):
    adapted, before = trained(model), scores(llm)
    tensors = peft.get_peft_model_state_dict(adapted)
    (change or len)(tensors)
    with pytest.raises(ModelError, match=cause):
        llm.update_weights(LoraAdapter(tensors, adapted.peft_config["default"].to_dict() | config))
    assert (scores(llm), llm.weight_version) == (before, "0")


ENDS = [
    {"modules_to_save": ["embed_tokens", "lm_head"]},
    {"modules_to_save": ["embed_tokens"]},
    {"modules_to_save": ["lm_head"]},
    {"modules_to_save": ["lm_head"], "ensure_weight_tying": True},
    {"target_modules": ["embed_tokens"]},
    {"target_modules": ["lm_head"]},
    {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    {"trainable_token_indices": [21, 25]},
    {"trainable_token_indices": {"embed_tokens": [21], "lm_head": [25]}},
]
TIED = RECIPES["llama"].but("tied", tie_word_embeddings=True)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("config", ENDS, ids=str)
def test_an_adapter_may_part_a_tied_head_from_its_embedding(make_llm, models, tmp_path, config):
    (adapted := trained(model := models[TIED], **config)).save_pretrained(tmp_path)
    plain = make_llm(model.folder)
    before, right = scores(plain), unmerged(adapted)
    started = make_llm(model.folder, lora_adapter=tmp_path)
    assert scores(started) == right
    started.update_weights(model.folder)
    assert scores(started) == before
    for update in tmp_path, LoraAdapter(adapted.state_dict(), adapted.peft_config["default"]):
        plain.update_weights(update)
        plain.sleep()
        plain.wake_up()
        assert scores(plain) == right


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("recipe", "size", "config"),
    [
        *((TIED, 340, config) for config in [{}, *ENDS[:5], ENDS[7]]),
        (RECIPES["llama"], 340, ENDS[0]),
        (RECIPES["llama"], 330, {}),
    ],
)
def test_an_adapter_may_change_the_vocabulary(make_llm, models, tmp_path, recipe, size, config):
    (adapted := trained(model := models[recipe], 0, size, **config)).save_pretrained(tmp_path)
    llm = make_llm(model.folder, lora_adapter=tmp_path)
    assert (llm.engine.vocab_size, scores(llm)) == (size, unmerged(adapted))
    llm.update_weights(tmp_path)
    assert scores(llm) == unmerged(adapted)
    with pytest.raises(ModelError, match="start a new engine with it as lora_adapter"):
        make_llm(model.folder).update_weights(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_tokens_that_were_added_for_an_adapter_are_known(make_llm, model, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.folder)
    tokenizer.add_tokens(["<added>"])
    tokenizer.save_pretrained(tmp_path)
    trained(model, vocab_size=340).save_pretrained(tmp_path)
    [result] = make_llm(lora_adapter=tmp_path).generate("<added>")
    assert result.prompt_token_ids[-1] == len(tokenizer) - 1


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("family", MOE_RECIPES)
@pytest.mark.parametrize(
    "config",
    [{}, {"target_modules": [], "target_parameters": ["down_proj", "gate_up_proj"], "r": 3}],
    ids=["all-linear", "parameters"],
)
def test_an_adapter_on_experts(make_llm, models, tmp_path, family, config):
    (adapted := trained(model := models[MOE_RECIPES[family]], **config)).save_pretrained(tmp_path)
    llm, right = make_llm(model.folder, lora_adapter=tmp_path), unmerged(adapted)
    assert scores(llm) == right
    for _ in "before", "after merge_adapter":
        llm.update_weights(LoraAdapter(adapted.state_dict(), adapted.peft_config["default"]))
        assert scores(llm) == right
        adapted.merge_adapter()


def test_an_adapter_that_lacks_some_experts_is_refused(make_llm, models):
    adapted = trained(model := models[MOE_RECIPES["mixtral"]])
    tensors = peft.get_peft_model_state_dict(adapted)
    tensors = {name: one for name, one in tensors.items() if "1.mlp.experts.lora" not in name}
    with pytest.raises(ModelError, match=r"names model\.layers\.1\.mlp\.experts\.down_proj"):
        make_llm(model.folder, lora_adapter=LoraAdapter(tensors, adapted.peft_config["default"]))


@pytest.mark.parametrize("config", [{}, {"step": 1e-3}, {"use_dora": True}], ids=str)
def test_a_state_dict_that_was_merged_already_counts_once(llm, model, config):
    right = expected(adapted := trained(model, **config))
    for change in adapted.merge_adapter, adapted.unmerge_adapter, adapted.merge_adapter:
        change()
        llm.update_weights(LoraAdapter(adapted.state_dict(), adapted.peft_config["default"]))
        assert scores(llm) == right


def test_without_a_base_to_compare_with_the_user_must_say_if_it_was_merged(make_llm, models):
    right = expected(adapted := trained(models[RECIPES["llama"].retrained()], step=1e-3))
    adapted.merge_adapter()
    llm, arguments = make_llm(), (adapted.state_dict(), adapted.peft_config["default"])
    with pytest.raises(ModelError, match="cannot tell whether merge_adapter"):
        llm.update_weights(LoraAdapter(*arguments))
    llm.update_weights(LoraAdapter(*arguments, merged=True))
    assert scores(llm) == right


def test_an_adapter_is_not_added_to_the_model_that_it_was_merged_into(make_llm, model, tmp_path):
    (adapted := trained(model)).save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    with pytest.raises(ModelError, match="would count twice"):
        make_llm(tmp_path / "merged", lora_adapter=tmp_path / "adapter")


def test_mistakes_at_load(make_llm, model, tmp_path):
    trained(model).to(torch.bfloat16).save_pretrained(tmp_path)
    clean, path = scores(make_llm(lora_adapter=tmp_path)), tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    assert scores(make_llm(lora_adapter=tmp_path)) == clean
    with pytest.raises(ModelError, match="give an adapter as lora_adapter"):
        make_llm(tmp_path)
    with pytest.raises(ModelError, match=r"lacks adapter_config\.json"):
        make_llm(lora_adapter=model.folder)
    with pytest.raises(ConfigError, match="needs real weights"):
        make_llm(lora_adapter=tmp_path, load_format="dummy")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_tied_embedding_may_be_trained_whole_if_it_stays_tied(make_llm, models, tmp_path):
    model = models[TIED]
    adapted = trained(model, modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    adapted.save_pretrained(tmp_path)
    assert scores(make_llm(model.folder, lora_adapter=tmp_path)) == expected(adapted)


def test_an_adapter_beside_a_models_weights_is_warned_of(make_llm, model, edited, caplog):
    trained(model).save_pretrained(folder := edited())
    make_llm(folder).update_weights(folder)
    assert caplog.text.count("also holds an adapter") == 2


def test_merging_at_start_up_shows_progress_before_the_load_does(model, plugins, tmp_path):
    trained(model).save_pretrained(tmp_path)
    options, seen = EngineOptions(backend="cpu", lora_adapter=tmp_path), []
    Engine(model.folder, options, plugins=plugins, on_progress=lambda *at: seen.append(at)).close()
    merged, loaded = seen[0][1], seen[-1][1]
    assert seen == [(done + 1, total) for total in (merged, loaded) for done in range(total)]
