"""What a script that was written for vLLM relies on."""

import asyncio
import dataclasses
import itertools
import json
import logging
import pickle

import msgspec
import pytest
import torch
import transformers
import typer.main
import yaml

from conformance_tests.kit.models.recipes import RECIPES
from conformance_tests.kit.models.tokenizer import TOKENIZER, TOKENIZER_SIZE
from conformance_tests.kit.references import oracle
from fd_backends import (
    AsyncLLM,
    ConfigError,
    EngineOptions,
    GuidedDecodingParams,
    InvalidRequestError,
    ModelError,
    SamplingParams,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
    UnsupportedError,
)
from fd_backends.cli.app import app
from fd_backends.engine.entrypoints.foreign_options import FOREIGN_OPTIONS
from tests.scripted import say
from tests.server.conftest import running

SEEDED = SamplingParams(max_tokens=12, seed=1, logprobs=1)
HELLO = [{"role": "user", "content": "hi"}]
PARAMETERS = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
LAMP = {"type": "function", "function": {"name": "lamp", "parameters": PARAMETERS}}
CALL = '<tool_call>\n{"name": "lamp", "arguments": {"on": true}}\n</tool_call>'


def test_the_usual_keywords_change_no_result(make_llm, model, llm, caplog):
    silent = make_llm(
        tokenizer=model.folder,
        tokenizer_mode="auto",
        load_format="auto",
        dtype=torch.float32,
        kv_cache_dtype="auto",
        enable_chunked_prefill=True,
        enable_prefix_caching=None,
        enable_lora=False,
        pipeline_parallel_size=1,
        disable_log_stats=True,
        gpu_memory_utilization=0.9,
        num_gpu_blocks_override=40,
        task="generate",
        language_model_only=True,
        mamba_ssm_cache_dtype="float32",
    )
    assert not caplog.records and silent.engine.stats().num_blocks == 40
    warned = make_llm(trust_remote_code=True, swap_space=4, hf_token="secret", dtype="float")
    assert [record.message.split()[0] for record in caplog.records] == [
        "trust_remote_code",
        "swap_space",
        "hf_token",
    ]
    assert "secret" not in caplog.text
    expected = llm.generate("the", SEEDED)[0].outputs
    assert [one.generate("the", SEEDED)[0].outputs for one in (silent, warned)] == [expected] * 2


@pytest.mark.parametrize(
    ("keyword", "value", "cause"),
    [
        ("kv_cache_dtype", "fp8", "kv_cache_dtype: must be one of"),
        ("mamba_ssm_cache_dtype", "float16", "always float32"),
        ("enable_lora", True, "lora_adapter"),
        ("distributed_executor_backend", "external_launcher", "device=LOCAL_RANK"),
        ("task", "embed", "only generates"),
        ("load_format", "bitsandbytes", "must be one of"),
        ("quantization", "awq", "this one is not quantized; round it with wint8"),
        ("quantization", "bitsandbytes", "must be one of"),
        ("dtype", "half", r"computes in float32; backend='torch-cpu' has it"),
        ("dtype", "int3", "no installed backend has it"),
        ("chat_template", "absent.jinja", "neither a template nor a file"),
        ("swap_spaec", 4, "there is no option swap_spaec"),
    ],
)
def test_what_would_change_results_is_refused(make_llm, keyword, value, cause):
    with pytest.raises((ConfigError, UnsupportedError), match=cause):
        make_llm(**{keyword: value})


def test_serve_has_a_flag_for_each_keyword():
    flags = [
        flag for one in typer.main.get_command(app).commands["serve"].params for flag in one.opts
    ]
    names = [*FOREIGN_OPTIONS, *(field.name for field in dataclasses.fields(EngineOptions))]
    assert {f"--{name.replace('_', '-')}" for name in names} <= set(flags)


def test_a_flag_is_judged_as_its_keyword_is(cli, model):
    status, _, err = cli("serve", model.folder, "--mamba-cache-dtype", "fp8")
    assert status == 1 and "--mamba-cache-dtype='fp8' is not supported" in err


def test_another_tokenizer_and_template_may_be_named(make_llm, models, tmp_path):
    other = models[RECIPES["llama"].with_sentencepiece()].folder
    (tmp_path / "own.jinja").write_text("{{ messages[0].content }}\n!", "utf-8-sig", newline="\r\n")
    [result] = make_llm(tokenizer=other, chat_template=tmp_path / "own.jinja").chat(HELLO)
    reference = transformers.AutoTokenizer.from_pretrained(other)
    assert result.prompt_token_ids == reference.encode("hi\n!", add_special_tokens=False)
    with pytest.raises(ModelError, match="has no tokenizer files"):
        make_llm(tokenizer=tmp_path)


def test_the_engines_logprobs_mode_holds_unless_a_request_chooses(make_llm, model):
    llm, ids = make_llm(logprobs_mode="raw_logits"), [5, 6, 7]
    logits = model.logits(ids)[-1]
    for asked, expected in (
        ({}, logits),
        ({"logprobs_mode": "raw_logprobs"}, oracle.log_softmax(logits)),
    ):
        params = pickle.loads(pickle.dumps(SamplingParams(temperature=0, logprobs=0, **asked)))
        [output] = llm.generate(ids, params)[0].outputs
        assert output.logprobs[0][logits.argmax()].logprob == pytest.approx(
            expected.max(), abs=1e-4
        )
    with running(llm) as server:
        reply = server.complete(ids, temperature=0, logprobs=0).json()["choices"][0]
    assert reply["logprobs"]["token_logprobs"][0] == pytest.approx(logits.max(), abs=1e-4)


def test_parameters_can_be_cloned_and_assigned(make_llm, edited):
    llm = make_llm(edited(generation_config={"temperature": 0.25, "max_new_tokens": 3}))
    params = llm.get_default_sampling_params()
    assert (params.temperature, params.max_tokens) == (0.25, 3)
    params.logit_bias, params.ignore_eos = {5: 1}, True
    longer = params.clone()
    longer.max_tokens, longer.logit_bias[5] = 7, 2
    assert params.logit_bias == {5: 1}
    stream = llm.stream("a", longer)
    longer.max_tokens = 1
    assert sum(len(delta.outputs[0].token_ids) for delta in stream) == 7
    with pytest.raises(InvalidRequestError, match="top_p"):
        params.top_p = 2
    with pytest.raises(AttributeError, match="max_token"):
        params.max_token = 2
    params.min_tokens = 4
    with pytest.raises(InvalidRequestError, match="exceeds max_tokens"):
        llm.generate("a", params)


def test_parameters_can_be_hashed_and_subclassed(llm):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Labelled(SamplingParams):
        label: str = ""

    assert len({SamplingParams(seed=1), SamplingParams(seed=1)}) == 1
    assert Labelled(label="a").clone().label == "a"
    assert len(llm.generate("a", Labelled(max_tokens=2, min_tokens=2))[0].outputs[0].token_ids) == 2


@pytest.mark.parametrize("made", [SamplingParams(), EngineOptions()], ids=["params", "options"])
def test_defaults_are_plain_values_that_any_library_can_store(made):
    assert msgspec.json.decode(msgspec.json.encode(made))
    assert yaml.safe_load(yaml.safe_dump(dataclasses.asdict(made)))


def test_arguments_that_ask_for_nothing_are_accepted(make_llm):
    llm = make_llm(backend="auto", device="cpu", block_size=None, max_model_len=-1)
    prompt = {"prompt_token_ids": [1, 2], "multi_modal_data": None}
    assert llm.generate(prompt, lora_request=None)[0].prompt_token_ids == [1, 2]
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
    assert llm.chat(HELLO, scoring, tools=[LAMP], chat_template_content_format="auto")[
        0
    ].prompt_logprobs
    with pytest.raises(ConfigError, match="lora_adapter"):
        llm.generate("a", lora_request="adapter")
    with pytest.raises(TypeError, match="use_tdqm"):
        llm.generate("a", use_tdqm=False)


def test_prompts_in_dicts(llm):
    ids = TOKENIZER.encode("the and").ids
    prompts = [
        TextPrompt(prompt="the and"),
        TokensPrompt(prompt_token_ids=ids),
        TokensPrompt(prompt_token_ids=ids, prompt="shown"),
    ]
    results = llm.generate(prompts, SEEDED)
    assert [result.prompt for result in results] == ["the and", None, "shown"]
    assert [result.outputs for result in results] == [llm.generate(ids, SEEDED)[0].outputs] * 3


def test_structured_outputs_constrain_a_reply(llm):
    asked = StructuredOutputsParams(choice=["yes", "no"])
    [result] = llm.generate(
        "a", SamplingParams(structured_outputs=asked, n=20, enable_thinking=False)
    )
    assert {output.text for output in result.outputs} <= {"yes", "no"}
    compact = StructuredOutputsParams(json_object=True, disable_any_whitespace=True)
    [result] = llm.generate("a", say('{    "a":1}', structured_outputs=compact, max_tokens=4))
    assert "  " not in result.outputs[0].text
    with pytest.raises(InvalidRequestError, match="cannot be combined"):
        SamplingParams(structured_outputs=asked, guided_decoding=asked)


def test_only_allowed_tokens_are_drawn(llm, model):
    allowed, prompt = [9, 40, 41], [5, 6]
    params = SamplingParams(
        allowed_token_ids=allowed, n=8, seed=1, logprobs=0, logprobs_mode="processed_logprobs"
    )
    expected = dict(
        zip(allowed, oracle.log_softmax(model.logits(prompt)[-1][allowed]), strict=True)
    )
    for output in llm.generate(prompt, params)[0].outputs:
        first = output.token_ids[0]
        assert set(output.token_ids) <= set(allowed)
        assert output.logprobs[0][first].logprob == pytest.approx(expected[first], abs=1e-4)
    for bad in [], [TOKENIZER_SIZE]:
        with pytest.raises(InvalidRequestError, match="allowed_token_ids"):
            llm.generate(prompt, SamplingParams(allowed_token_ids=bad))


def test_without_detokenizing_a_reply_has_the_same_tokens_and_no_text(llm):
    params = SamplingParams(guided_decoding=GuidedDecodingParams(regex="[qr]{5}"), seed=1)
    params.enable_thinking = False
    [[plain], [bare]] = (
        llm.generate("a", dataclasses.replace(params, detokenize=on))[0].outputs
        for on in (True, False)
    )
    assert (bare.text, bare.token_ids, bare.finish_reason) == ("", plain.token_ids, "stop")
    with pytest.raises(InvalidRequestError, match="detokenize=True"):
        SamplingParams(detokenize=False, stop="a")


@pytest.mark.parametrize("repeats", [1, 20, 50_000])
def test_a_truncated_prompt_is_what_transformers_would_keep(make_llm, either_model, repeats):
    llm, text = make_llm(either_model.folder, max_model_len=40), "the 是 and, " * repeats
    reference = transformers.AutoTokenizer.from_pretrained(
        either_model.folder, truncation_side="left"
    )
    for asked, kept in (9, 9), (-1, 30):
        params = SamplingParams(truncate_prompt_tokens=asked, max_tokens=10)
        expected = reference.encode(text, truncation=True, max_length=kept)
        assert llm.generate(text, params)[0].prompt_token_ids == expected
        assert llm.generate([*range(50)], params)[0].prompt_token_ids == [*range(50 - kept, 50)]


def test_tokenization_kwargs_act_as_they_do_in_transformers(make_llm, either_model):
    llm, text, params = make_llm(either_model.folder), "the 是 and, " * 5, SamplingParams()
    reference = transformers.AutoTokenizer.from_pretrained(
        either_model.folder, truncation_side="left"
    )
    for special, kept in itertools.product((True, False), (None, 9)):
        asked = {"add_special_tokens": special, "truncate_prompt_tokens": kept}
        [result] = llm.generate(text, params, tokenization_kwargs=asked)
        assert result.prompt_token_ids == reference.encode(
            text, add_special_tokens=special, truncation=bool(kept), max_length=kept
        )
    [cut] = llm.chat(HELLO, params, tokenization_kwargs={"truncate_prompt_tokens": 5})
    assert cut.prompt_token_ids == llm.chat(HELLO, params)[0].prompt_token_ids[-5:]
    assert params == SamplingParams()


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"padding": "max_length"}, "not .'padding'"),
        ({"add_special_tokens": "no"}, "add_special_tokens"),
        ({"add_special_tokens": True}, "the template writes them"),
        ({"truncate_prompt_tokens": 4}, "differs"),
        (["truncate_prompt_tokens"], "a dict"),
    ],
)
def test_tokenization_kwargs_that_cannot_be_followed_are_refused(llm, asked, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        llm.chat(HELLO, SamplingParams(truncate_prompt_tokens=3), tokenization_kwargs=asked)


def test_a_seed_of_minus_one_is_no_seed():
    assert SamplingParams(seed=-1) == SamplingParams() != SamplingParams(seed=0)


def test_the_prefix_cache_can_be_reset(llm, model):
    def cached():
        return llm.generate([*range(40)])[0].num_cached_tokens

    assert [cached(), cached(), llm.reset_prefix_cache(), cached()] == [0, 32, True, 0]

    async def main():
        async with AsyncLLM(model.folder, backend="cpu") as other:
            await other.generate([*range(40)])
            await other.reset_prefix_cache()
            return (await other.generate([*range(40)]))[0].num_cached_tokens

    assert asyncio.run(main()) == 0


@pytest.mark.parametrize("choice", ["auto", "required", {"function": {"name": "lamp"}}], ids=str)
def test_a_tool_loop_is_the_servers(llm, choice):
    params = say(CALL, enable_thinking=False, max_tokens=200)
    [first] = llm.chat(HELLO, params, tools=[LAMP], tool_choice=choice)
    [call] = first.outputs[0].tool_calls
    assert call["function"]["name"] == "lamp"
    assert isinstance(json.loads(call["function"]["arguments"])["on"], bool)
    *_, last = llm.stream_chat(HELLO, params, tools=[LAMP], tool_choice=choice)
    assert last.outputs[0].tool_calls == [call]
    turns = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "lit"},
    ]
    [second] = llm.chat(turns, SEEDED, tools=[LAMP], tool_choice=choice)
    with running(llm) as server:
        fields = {"tools": [LAMP], "tool_choice": choice, "max_tokens": 12}
        served = server.chat(messages=turns, return_token_ids=True, **fields).json()
    assert second.prompt_token_ids == served["prompt_token_ids"]
    assert second.outputs[0].token_ids == served["choices"][0]["token_ids"]


def test_a_function_is_a_tool_and_a_call_may_bring_its_template(llm):
    def lamp(on: bool):
        """Switch the lamp.

        Args:
            on: Its new state.
        """

    template = "{{ tools | tojson }}<tool_call>{{ messages[0].content }}"
    [result] = llm.chat(HELLO, tools=[lamp], chat_template=template)
    assert result.prompt == llm.get_tokenizer().apply_chat_template(
        HELLO, tools=[lamp], chat_template=template, tokenize=False
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\]: must be"),
        ({"tools": [LAMP, LAMP]}, "defined twice"),
        ({"tools": [lambda: 0]}, "docstring"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": [LAMP], "tool_choice": "any"}, "tool_choice"),
        ({"chat_template": "file.jinja"}, "a Jinja template's text"),
        (
            {"tools": [LAMP], "messages": [{"role": "assistant", "tool_calls": [1]}]},
            "name a function",
        ),
        (
            {
                "tools": [LAMP],
                "sampling_params": say("", guided_decoding=GuidedDecodingParams(regex="a")),
            },
            "cannot be combined with tools",
        ),
    ],
)
def test_a_bad_chat_is_refused_by_name(llm, arguments, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        llm.chat(**{"messages": HELLO} | arguments)


def test_start_up_logs_one_summary_and_no_advice_on_absent_chips(make_llm, model, caplog):
    caplog.set_level(logging.INFO, "fd_backends")
    make_llm(backend="auto", num_blocks=100)
    [chosen], config = caplog.messages, model.config
    assert chosen.startswith(f"{model.folder} runs on the backend cpu (")
    make_llm(backend="numpy", num_blocks=100)
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    size = 1600 * config["num_hidden_layers"] * 2 * config["num_key_value_heads"] * head * 4
    assert caplog.messages[1].endswith(f"a cache of 1,600 tokens ({size / 1e3:.1f} kB)")
