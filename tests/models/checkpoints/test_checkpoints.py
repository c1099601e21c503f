"""Each family's values are checked by the conformance suite. Here: files, options and errors."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from conformance_tests.kit.models.recipes import RECIPES
from conformance_tests.kit.models.tokenizer import EOS_IDS
from conformance_tests.kit.references.replies import own_logprobs, reference_logprobs
from fd_backends import ConfigError, InvalidRequestError, ModelError, SamplingParams

PROMPT = list(range(30, 70))
SCORE = SamplingParams(max_tokens=0, prompt_logprobs=0)


def scores(llm):
    return own_logprobs(llm.generate([PROMPT], SCORE)[0].prompt_logprobs[1:], PROMPT[1:])


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "dynamic", "factor": 2.0},
        {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 512,
            "beta_fast": 8,
            "attention_factor": 1.3,
        },
        {
            "rope_type": "longrope",
            "factor": 4.0,
            "original_max_position_embeddings": 512,
            "short_factor": [1.5] * 8,
            "long_factor": [3.0] * 8,
        },
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_rope_scaling_matches_transformers(models, make_llm, scaling):
    model = models[RECIPES["llama"].but(scaling["rope_type"], rope_scaling=scaling)]
    expected = reference_logprobs(model, PROMPT)
    np.testing.assert_allclose(scores(make_llm(model.folder)), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": None}, "architectures"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method=.hqq.; supported"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"is_causal": False}, "is_causal"),
        ({"output_multiplier_scale": 0.5}, "output_multiplier_scale"),
        ({"rope_theta": 0}, "rope_theta"),
        ({"rms_norm_eps": -1.0}, "rms_norm_eps"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"rope_scaling": {"rope_type": "mrope"}}, "mrope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 3}, "lacks the weights model.layers.2"),
        ({"num_hidden_layers": 1}, "no place for the weights model.layers.1"),
        ({"intermediate_size": 96}, r"gate_proj.weight has the shape \[104, 64\]"),
        ({"attention_bias": True}, "q_proj.bias"),
        ({"tie_word_embeddings": True}, "lm_head.weight"),
    ],
)
def test_config_that_would_not_be_honoured_is_named(make_llm, edited, changes, named):
    with pytest.raises(ModelError, match=named):
        make_llm(edited(config=changes))


def test_older_rope_keys_apply_on_top_of_the_newer_spelling(models, make_llm):
    recipe = RECIPES["ernie4.5"]
    for name, overrides, parameters in (
        (
            "scaled",
            {"rope_scaling": {"type": "linear", "factor": 2.0}},
            {"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0},
        ),
        ("theta", {"rope_theta": 9e4}, {"rope_type": "default", "rope_theta": 9e4}),
    ):
        written = models[recipe.but(name, rope_parameters=parameters)]
        assert scores(make_llm(models[recipe].folder, hf_overrides=overrides)) == scores(
            make_llm(written.folder)
        )


def test_byte_order_mark_never_reaches_a_prompt(make_llm, edited):
    folder = edited()
    (folder / "chat_template.jinja").write_text(
        "[{{ messages[0].content }}]\n", "utf-8-sig", newline="\r\n"
    )
    assert make_llm(folder).chat([{"role": "user", "content": "a"}])[0].prompt == "[a]"
    (folder / "tokenizer_config.json").write_text("{}", "utf-8-sig")
    with pytest.raises(ModelError, match=r"save tokenizer_config\.json without a byte order mark"):
        make_llm(folder)


def test_override_removes_an_option(make_llm, edited, llm):
    assert scores(
        make_llm(edited(config={"odd_scale": 2}), hf_overrides={"odd_scale": None})
    ) == scores(llm)


def test_integer_weight_is_refused_as_quantized(make_llm, edited):
    path = edited() / "model.safetensors"
    save_file(load_file(path) | {"lm_head.weight": np.zeros((331, 64), np.int8)}, path)
    with pytest.raises(ModelError, match=r"lm_head\.weight is stored as I8; it must be"):
        make_llm(path.parent)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json"]
)
def test_truncated_file_is_named(make_llm, edited, name):
    path = edited() / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ModelError, match=name.partition(".")[0]):
        make_llm(path.parent)


def test_missing_shard_is_named(models, make_llm, edited):
    folder = edited(models[RECIPES["llama3"]])
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(ModelError, match="model-00002-of-00003"):
        make_llm(folder)


def test_files_saved_on_windows_give_the_same_result(models, make_llm, edited):
    source = models[RECIPES["llama3"]]
    folder = edited(source)
    for name in ("config.json", "generation_config.json", "model.safetensors.index.json"):
        text = json.dumps(json.loads((folder / name).read_text()), indent=1)
        (folder / name).write_text(f"\n{text}\n\n", encoding="utf-8-sig", newline="\r\n")
    assert scores(make_llm(folder)) == scores(make_llm(source.folder))


def test_generation_config_supplies_defaults_that_a_request_overrides(make_llm, edited, llm):
    defaults = {"temperature": 0.5, "top_k": 7, "top_p": 0.8, "repetition_penalty": 1.5}
    tuned = make_llm(edited(generation_config=defaults | {"max_new_tokens": 9}))

    def reply(engine, **params):
        return (
            engine.generate([PROMPT], SamplingParams(seed=1, ignore_eos=True, **params))[0]
            .outputs[0]
            .token_ids
        )

    assert (
        reply(tuned, max_tokens=None, **dict.fromkeys(defaults))
        == reply(llm, max_tokens=9, **defaults)
        != reply(llm, max_tokens=9)
    )
    assert reply(tuned, temperature=1, top_k=0, top_p=1, repetition_penalty=1) == reply(llm)


def test_do_sample_false_is_greedy_and_unapplied_options_are_named(make_llm, edited, model, caplog):
    llm = make_llm(edited(generation_config={"do_sample": False, "num_beams": 4}))
    [token] = (
        llm.generate([PROMPT], SamplingParams(max_tokens=1, temperature=None))[0]
        .outputs[0]
        .token_ids
    )
    assert token == model.logits(PROMPT)[-1, :280].argmax()
    assert "num_beams" in caplog.text


@pytest.mark.parametrize("eos", EOS_IDS)
def test_each_stop_id_of_the_generation_config_stops(llm, eos):
    output = llm.generate("hi", SamplingParams(logit_bias={eos: 100}))[0].outputs[0]
    assert (output.token_ids, output.text, output.finish_reason) == ([eos], "", "stop")


def test_model_without_a_tokenizer_takes_only_ids(make_llm, model, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(model.config))
    llm = make_llm(tmp_path, load_format="dummy")
    assert -12 < np.mean(scores(llm)) < -4  # Near the uniform log(1 / 331) = -5.8.
    with pytest.raises(InvalidRequestError, match="prompt: needs a tokenizer"):
        llm.generate("text")


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_seqs": 0},
        {"block_size": "16"},
        {"load_format": "pt"},
        {"max_model_len": 9999},
        {"num_blocks": 2**30},
        {"device": 1},
        {"revision": "main"},
        {"tensor_parallel": 2},
        {"reasoning_end": " "},
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_option_is_named(make_llm, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        make_llm(**options)


LEFTOVERS = {
    "model.layers.0.self_attn.rotary_emb.cos_cached": np.full((4, 8), np.inf, np.float32),
    "model.layers.0.self_attn.rotary_emb.sin_cached": np.zeros((4, 8), np.float16),
    "model.rotary_emb.inv_freq": np.zeros(8, np.float64),
    "model.position_ids": np.arange(8),
}


@pytest.mark.parametrize("as_update", [None, "folder", "tensors"])
def test_leftovers_and_a_tied_head_alone_load(models, make_llm, edited, as_update):
    tied = models[RECIPES["qwen2"]]
    tensors = load_file(path := edited(tied) / "model.safetensors") | LEFTOVERS
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, path)
    llm = make_llm(path.parent, load_format="dummy" if as_update else "safetensors")
    if as_update:
        llm.update_weights(path.parent if as_update == "folder" else tensors)
    expected = reference_logprobs(tied, PROMPT)
    np.testing.assert_allclose(scores(llm), expected, atol=1e-4)


def test_an_untied_head_does_not_stand_in_for_the_embedding(make_llm, edited):
    tensors = load_file(path := edited() / "model.safetensors")
    del tensors["model.embed_tokens.weight"]
    save_file(tensors, path)
    with pytest.raises(ModelError, match=r"lacks the weights model\.embed_tokens"):
        make_llm(path.parent)
