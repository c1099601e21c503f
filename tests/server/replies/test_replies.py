"""The wire format, with values from the library and from the reference model."""

import numpy as np
import pytest

from conformance_tests.kit.models.recipes import POISON, RECIPES
from conformance_tests.kit.models.tokenizer import EOS_IDS, TOKENIZER
from conformance_tests.kit.references import oracle
from fd_backends import LLM, SamplingParams
from tests.server.conftest import chunks_of, running

PROMPT = TOKENIZER.encode("the 是 and yes").ids
USER = [{"role": "user", "content": "the"}]


@pytest.fixture(scope="module")
def model(either_model):
    return either_model


@pytest.fixture(scope="module")
def tiny(model, plugins):
    with (
        LLM(model.folder, backend="cpu", plugins=plugins) as llm,
        running(llm, max_logprobs=-1) as server,
    ):
        yield server


def token(text):
    return TOKENIZER.token_to_id(text)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.7, "top_p": 0.8, "top_k": 40, "min_p": 0.02, "n": 3},
        {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": -0.5},
        {"logit_bias": {EOS_IDS[0]: 100}, "min_tokens": 5},
        {"logit_bias": {EOS_IDS[0]: 100}, "ignore_eos": True, "skip_special_tokens": False},
        {"logit_bias": {token("a"): 9}, "stop": "aa", "include_stop_str_in_output": True},
        {"logit_bias": {token("a"): 30}, "bad_words": ["aa"], "stop_token_ids": [7]},
        {"entropy": True, "logprobs": 2, "logprobs_mode": "processed_logits", "top_k": 3},
    ],
    ids=str,
)
def test_sampling_fields_give_the_librarys_result_streamed_or_not(tiny, llm, fields):
    [expected] = llm.generate([PROMPT], SamplingParams(seed=1, **fields))
    reply = tiny.complete(PROMPT, return_token_ids=True, **fields).json()
    chunks = chunks_of(tiny.complete(PROMPT, stream=True, **fields))
    for output, choice in zip(expected.outputs, reply["choices"], strict=True):
        wanted = output.text, output.finish_reason, output.stop_reason
        assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == wanted
        assert choice["token_ids"] == choice["completion_token_ids"] == output.token_ids
        assert choice.get("entropy") == output.entropy
        own = [c for chunk in chunks for c in chunk["choices"] if c["index"] == output.index]
        assert "".join(c["text"] for c in own) == output.text
        assert [c["finish_reason"] for c in own] == [None] * (len(own) - 1) + [output.finish_reason]
    assert reply["usage"]["completion_tokens"] == sum(len(o.token_ids) for o in expected.outputs)


def test_prompts_may_be_texts_ids_or_lists_of_either(tiny):
    texts = [tiny.complete(prompt, n=2).json()["choices"] for prompt in ("the 是 and yes", [5, 6])]
    ids = tiny.llm.get_tokenizer().encode("the 是 and yes")
    reply = tiny.complete([ids, [5, 6]], n=2).json()
    assert [c["text"] for c in reply["choices"]] == [c["text"] for pair in texts for c in pair]
    assert [c["index"] for c in reply["choices"]] == [0, 1, 2, 3]
    assert reply["usage"]["prompt_tokens"] == len(ids) + 2
    by_field = tiny.complete(None, prompt_token_ids=[5, 6], n=2).json()["choices"]
    assert by_field == texts[1] == tiny.complete([[5, 6]], n=2).json()["choices"]


def test_prompt_logprobs_stand_where_fastdeploy_and_vllm_put_them(tiny, model):
    reply = tiny.chat(prompt_logprobs=2, return_token_ids=True, n=2).json()
    ids, entries = reply["prompt_token_ids"], reply["prompt_logprobs"]
    assert TOKENIZER.decode(ids, False) == "<|turn|>user\nthe<|eot|><|turn|>assistant\n"
    assert [choice["prompt_logprobs"] for choice in reply["choices"]] == [entries] * 2
    assert entries[0] is None
    rows = oracle.log_softmax(model.logits(ids))
    for id_, entry, row in zip(ids[1:], entries[1:], rows, strict=False):
        order = oracle.order(row).tolist()
        assert [*entry] == [str(other) for other in dict.fromkeys([id_, *order[:2]])]
        assert entry[str(id_)] == {
            "logprob": pytest.approx(row[id_], abs=2e-4),
            "rank": order.index(id_) + 1,
            "decoded_token": TOKENIZER.decode([id_], False),
        }
    first, *later = chunks_of(
        tiny.chat(prompt_logprobs=2, stream=True, max_tokens=300, ignore_eos=True)
    )
    assert first["prompt_logprobs"] == first["choices"][0]["prompt_logprobs"] == entries
    assert first["choices"][0]["delta"]["role"] == "assistant"
    assert not any("prompt_logprobs" in {**chunk, **chunk["choices"][0]} for chunk in later)


def test_echo_lists_the_prompt_and_a_final_stop_token(tiny, model):
    choice = tiny.complete(
        PROMPT, echo=True, logprobs=1, prompt_logprobs=4, max_tokens=1, logit_bias={EOS_IDS[0]: 100}
    ).json()["choices"][0]
    found, ids = choice["logprobs"], [*PROMPT, EOS_IDS[0]]
    expected = oracle.log_softmax(model.logits(ids))[range(len(PROMPT)), ids[1:]]
    assert (choice["text"], found["token_logprobs"][0], found["top_logprobs"][0]) == (
        "the 是 and yes", None, None,
    )  # fmt: skip
    np.testing.assert_allclose(found["token_logprobs"][1:], expected, atol=2e-4)
    assert found["tokens"] == ["the", " ", "是", " ", "and", " ", "yes", "<|end|>"]
    assert found["text_offset"] == [0, 3, 4, 5, 6, 9, 10, 13]
    assert {len(top) for top in found["top_logprobs"][1:]} <= {1, 2}
    assert {len(entry) for entry in choice["prompt_logprobs"][1:]} <= {4, 5}
    only = tiny.complete(PROMPT, echo=True, logprobs=0, max_tokens=0).json()["choices"][0]
    assert only["logprobs"]["token_logprobs"] == found["token_logprobs"][:-1]


def test_banned_tokens_and_parts_of_characters_survive_json(tiny):
    part = TOKENIZER.encode("好").ids[0]
    fields = {"allowed_token_ids": [part], "logprobs_mode": "processed_logprobs", "max_tokens": 1}
    [item] = tiny.chat(logprobs=True, top_logprobs=2, **fields).json()["choices"][0]["logprobs"][
        "content"
    ]
    assert (item["token"], item["bytes"], item["logprob"]) == ("bytes:\\xe5", [0xE5], 0)
    assert [top["logprob"] for top in item["top_logprobs"]] == [0, -9999.0]


def test_of_two_top_tokens_with_one_text_the_best_survives(tiny, model):
    """The ids past the tokenizer's end all spell nothing."""
    top = tiny.complete(PROMPT, logprobs=-1, max_tokens=1).json()["choices"][0]["logprobs"]
    padded = oracle.log_softmax(model.logits(PROMPT)[-1])[TOKENIZER.get_vocab_size() :]
    assert top["top_logprobs"][0][""] == pytest.approx(padded.max(), abs=2e-4)


def test_chat_runs_to_the_contexts_end_unless_told(serve):
    server = serve(max_model_len=50)
    assert server.chat(max_tokens=None, ignore_eos=True).json()["usage"]["total_tokens"] == 50
    reply = server.chat(max_tokens=9, max_completion_tokens=2, ignore_eos=True).json()
    assert reply["usage"]["completion_tokens"] == 2


def test_usage_comes_last_or_with_every_chunk(tiny):
    asked = {"stream": True, "ignore_eos": True}
    assert not any("usage" in chunk for chunk in chunks_of(tiny.chat(**asked)))
    options = {"include_usage": True, "continuous_usage_stats": True, "include_obfuscation": False}
    *chunks, last = chunks_of(tiny.chat(stream_options=options, **asked))
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 8)
    assert chunks[-1]["usage"] == last["usage"] and last["object"] == "chat.completion.chunk"


def test_thinking_is_split_from_the_guided_answer(tiny):
    bias = {token("<think>"): 100, token("a"): 50}
    fields = {
        "logit_bias": bias,
        "bad_words_token_ids": [EOS_IDS[1]],
        "bad_words": ["<think><think>", "a<think>"],
    }
    reply = tiny.chat(guided_choice=["是"], reasoning_max_tokens=3, **fields).json()
    message = reply["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("aaa", "是")
    off = tiny.chat(guided_choice=["是"], chat_template_kwargs={"enable_thinking": False}, **fields)
    assert off.json()["choices"][0]["message"] == {"role": "assistant", "content": "是"}


def test_what_clients_send_without_effect_is_accepted(tiny):
    replayed = {"role": "assistant", "content": None, "parsed": {"a": 1}, "refusal": "no"}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {
            "role": "developer",
            "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}],
        },
        replayed | {"annotations": [{}], "tool_calls": [call], "audio": None},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    reply = tiny.chat(
        messages=messages, return_token_ids=True, model="null", user="u", store=True,
        metadata={"a": "b"}, service_tier="auto", parallel_tool_calls=False, tools=[], stop=[],
        guided_json=None, guided_choice=[], top_logprobs=None, best_of=1, use_beam_search=False,
    ).json()  # fmt: skip
    assert reply["model"] == "tiny"
    assert reply["choices"][0]["message"]["prompt_tokens"] == (
        '<|turn|>system\na\nb<|eot|><|turn|>assistant\n<tool_call>\n{"name": "f", "arguments": '
        '{"x": 1}}\n</tool_call><|eot|><|turn|>tool\n2<|eot|><|turn|>assistant\n'
    )


TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"typical_p": 0.5}, "typical_p"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"best_of": 3}, "best_of"),
        ({"reasoning_effort": 3}, "reasoning_effort"),
        ({"temperature": "hot"}, "temperature"),
        ({"n": 257}, "n"),
        ({"max_completion_tokens": -1}, "max_completion_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": -1, "n": 200, "max_tokens": 100}, "top_logprobs"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"logits_processors_args": {"x": 1}}, "logits_processors_args.x"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"guided_regex": "(", "stream": True}, "guided_regex"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "response_format"),
        (
            {"structured_outputs": {"whitespace_pattern": " "}},
            "structured_outputs.whitespace_pattern",
        ),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
        ({"tools": [TOOL, TOOL]}, "tools[1].function.name"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        ({"messages": []}, "messages"),
        ({"prompt_token_ids": "abc"}, "prompt_token_ids"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0].type",
        ),
        ({"messages": [{"role": "user", "content": "a" * 3000}]}, "messages"),
    ],
    ids=lambda value: f"{value!s:.50}",
)
def test_a_bad_field_gets_a_400_that_names_it(tiny, fields, param):
    response = tiny.chat(**fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (
        400,
        param,
        "invalid_request_error",
    )
    assert error["message"].startswith(f"{param}: ")


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"[" * 100_000],
    ids=len,
)
def test_a_malformed_body_gets_a_400(tiny, body):
    response = tiny.http.post("/v1/completions", content=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "the body")


def test_a_sample_that_fails_says_why(tiny):
    fields = {"allowed_token_ids": [5], "bad_words_token_ids": [5]}
    response = tiny.complete(**fields)
    assert response.status_code == 400 and "no token is left" in response.json()["error"]["message"]
    chunk, last = chunks_of(tiny.complete(stream=True, **fields))
    assert chunk["choices"][0]["finish_reason"] == "error" and last == response.json()
    assert chunk["choices"][0]["error_code"] == last["error"]["code"] == "all_tokens_banned"


def test_overflowing_logits_are_the_servers_fault(serve, make_llm, models):
    server = serve(make_llm(models[RECIPES["llama"].with_poison()].folder))
    response = server.complete([POISON])
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (500, "server_error")
    assert error["code"] == "logits_not_finite"


def test_the_sdks_stream_helper_counts_each_token_once(tiny):
    asked = {"model": "x", "messages": USER, "n": 2, "max_tokens": 3, "seed": 1, "logprobs": True}
    with tiny.sdk.chat.completions.stream(**asked) as stream:
        gathered = [event.snapshot for event in stream if event.type == "chunk"][-1]
    whole = tiny.sdk.chat.completions.create(**asked)
    assert [c.logprobs.content for c in gathered.choices] == [
        c.logprobs.content for c in whole.choices
    ]


def test_chat_echoes_a_final_assistant_turn(tiny):
    asked = {"messages": [*USER, {"role": "assistant", "content": "Yo"}], "allowed_token_ids": [64]}
    assert (
        tiny.chat(echo=True, **asked).json()["choices"][0]["message"]["content"] == "Yo" + "a" * 8
    )


def test_tokenizer_routes(tiny):
    post = tiny.http.post
    reply = post("/tokenize", json={"prompt": "the 是 and yes", "model": "x"}).json()
    ids = tiny.llm.get_tokenizer().encode("the 是 and yes")
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (ids, len(ids), 2048)
    assert post("/detokenize", json={"tokens": ids}).json() == {"prompt": "the 是 and yes"}
    chat = post("/tokenize", json={"messages": USER}).json()["tokens"]
    assert chat == tiny.chat(return_token_ids=True).json()["prompt_token_ids"]
    assert tiny.http.get("/tokenizer_info").json()["eos_token"] == "<|end|>"
    assert post("/detokenize", json={"tokens": [331]}).json()["error"]["param"] == "tokens"


def test_unknown_routes_and_methods_answer_in_openais_shape(tiny):
    assert tiny.http.post("/v1/embeddings").json()["error"]["code"] == "not_found"
    assert tiny.http.get("/v1/completions").json()["error"]["code"] == "method_not_allowed"


def test_the_key_guards_all_but_health_and_metrics(serve):
    server = serve(api_keys=("one", "two"))
    routes = ["/v1/models", "/tokenizer_info", "/health", "/metrics"]
    assert [server.http.get(route).status_code for route in routes] == [401, 401, 200, 200]
    for key, status in ((b"Bearer two", 200), (b"Bearer tw\xf6", 401), (b"two", 401)):
        response = server.http.post(
            "/v1/completions", json={"prompt": "a"}, headers={"authorization": key}
        )
        assert response.status_code == status


def test_a_chat_starts_a_text_and_a_completion_continues_one(tiny):
    tokenizer = tiny.llm.get_tokenizer()
    spaced = token("Ġand")
    fields = {"logit_bias": {spaced: 100}, "max_tokens": 2}
    assert tiny.chat(**fields).json()["choices"][0]["message"]["content"] == tokenizer.decode(
        [spaced] * 2
    )
    chunks = chunks_of(tiny.chat(stream=True, **fields))
    assert "".join(one["choices"][0]["delta"]["content"] for one in chunks) == tokenizer.decode(
        [spaced] * 2
    )
    for prompt in ("the yes", tokenizer.encode("the yes")):
        [choice] = tiny.complete(prompt, echo=True, logprobs=0, **fields).json()["choices"]
        assert choice["text"] == "the yes and and"
        starts = [
            start for start, _ in tokenizer("the yes", return_offsets_mapping=True).offset_mapping
        ]
        assert choice["logprobs"]["text_offset"] == [*starts, 7, 11]


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_written_off_the_loop_has_the_librarys_logprobs(tiny, llm, stream):
    prompt, top = PROMPT * 40, 300
    asked = {"max_tokens": 60, "ignore_eos": True, "logprobs": top, "prompt_logprobs": top}
    [expected] = llm.generate([prompt], SamplingParams(seed=1, **asked))
    reply = tiny.complete(
        prompt, stream=stream, echo=True, return_tokens_as_token_ids=True, **asked
    )
    choices = [one["choices"][0] for one in (chunks_of(reply) if stream else [reply.json()])]
    entries = expected.prompt_logprobs[1:] + expected.outputs[0].logprobs
    listed = [one for choice in choices for one in choice["logprobs"]["top_logprobs"]]
    assert listed == [None] + [
        {f"token_id:{i}": one.logprob for i, one in e.items()} for e in entries
    ]
    scored = choices[0]["prompt_logprobs"][1:]
    assert [{int(i): one["logprob"] for i, one in e.items()} for e in scored] == [
        {i: one.logprob for i, one in e.items()} for e in expected.prompt_logprobs[1:]
    ]
