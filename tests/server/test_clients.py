"""Real clients against a running server of a real model.

A 135M model may ramble, so "stop" must mean valid and "length" a valid start; no answer is judged.
"""

import json

import jsonschema
import numpy as np
import openai
import pydantic
import pydantic_core
import pytest
import regex

from conformance_tests.kit.references import oracle
from conformance_tests.server.running import check_server
from conformance_tests.settings import Settings
from tests.conftest import SMOL
from tests.levels import FULL_MODELS

pytestmark = pytest.mark.xdist_group("real server")

SCHEMA = {
    "type": "object",
    "properties": {"城市": {"type": "string"}, "人口": {"type": "integer"}},
    "required": ["城市", "人口"],
    "additionalProperties": False,
}
GRAMMAR = """
    root ::= html_page
    html_page ::= "<h1" style_attribute? ">" title_text "</h1>"
    style_attribute ::= " style=" dq "color: red" dq
    title_text ::= [A-Za-z0-9 ]+
    dq ::= ["]
"""


def ask(real, content, **fields):
    messages = [{"role": "user", "content": content}]
    usual = {"model": "null", "messages": messages, "temperature": 0, "max_tokens": 48}
    return real.sdk.chat.completions.create(**usual | fields)


def check_json(text, finish_reason, schema):
    if finish_reason == "length":
        assert isinstance(pydantic_core.from_json(text, allow_partial=True), dict)
    else:
        jsonschema.validate(json.loads(text), schema)


def test_a_stream_adds_up_to_the_whole_reply(real):
    asked = {"logprobs": True, "top_logprobs": 2, "max_tokens": 12}
    whole = ask(real, "你好，请介绍一下北京。", **asked)
    *chunks, last = ask(
        real, "你好，请介绍一下北京。", stream=True, stream_options={"include_usage": True}, **asked
    )
    choices, [expected] = [chunk.choices[0] for chunk in chunks], whole.choices
    assert "".join(choice.delta.content for choice in choices) == expected.message.content
    assert [item for c in choices for item in c.logprobs.content] == expected.logprobs.content
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert [model.id for model in real.sdk.models.list()] == ["tiny"]


class Place(pydantic.BaseModel):
    coastal: bool


class City(pydantic.BaseModel):
    size: int = pydantic.Field(ge=1, le=9)
    place: Place


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # The SDK's, about its own `parsed`.
def test_parse_gives_a_model_whose_message_can_be_replayed(real):
    messages = [{"role": "user", "content": "用 JSON 描述上海。"}]
    usual = {"model": "null", "temperature": 0}
    reply = real.sdk.chat.completions.parse(messages=messages, response_format=City, **usual)
    message = reply.choices[0].message
    assert message.parsed == City.model_validate_json(message.content)
    again = real.sdk.chat.completions.parse(
        messages=[*messages, message, *messages], response_format=City, **usual
    )
    assert again.usage.prompt_tokens > reply.usage.total_tokens


@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "City"}}], ids=str
)
def test_the_sdk_gathers_streamed_tool_calls(real, choice):

    with real.sdk.chat.completions.stream(
        model="null",
        messages=[{"role": "user", "content": "上海有多大？"}],
        tools=[openai.pydantic_function_tool(City)],
        tool_choice=choice,
        parallel_tool_calls=False,
        temperature=0,
    ) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert call.function.parsed_arguments == City.model_validate_json(call.function.arguments)


@pytest.mark.parametrize(
    ("fields", "schema"),
    [
        ({"response_format": {"type": "json_object"}}, {"type": "object"}),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "c", "schema": SCHEMA},
                }
            },
            SCHEMA,
        ),
        ({"extra_body": {"guided_json": json.dumps(SCHEMA)}}, SCHEMA),
    ],
    ids=["json_object", "json_schema", "guided_json"],
)
def test_json(real, fields, schema):
    [choice] = ask(real, "生成一个描述中国城市的 JSON 对象。", **fields).choices
    check_json(choice.message.content, choice.finish_reason, schema)


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"guided_choice": ["北京", "上海", "深圳"]}, "北京|上海|深圳"),
        ({"structured_outputs": {"choice": ["是", "否"]}}, "是|否"),
        (
            {"guided_regex": r"^https:\/\/www\.[a-zA-Z]+\.com\/?$\n"},
            r"https://www\.[a-zA-Z]+\.com/?\n",
        ),
        ({"guided_grammar": GRAMMAR}, '<h1( style="color: red")?>[A-Za-z0-9 ]+</h1>'),
    ],
    ids=["choice", "structured_outputs", "regex", "grammar"],
)
def test_patterns(real, extra, pattern):
    [choice] = ask(real, "请给出一个答案。", max_tokens=24, extra_body=extra).choices
    assert regex.fullmatch(
        pattern, choice.message.content, partial=choice.finish_reason == "length"
    )


def test_a_structural_tag_whose_trigger_is_forced(real):
    [trigger] = real.http.post("/tokenize", json={"prompt": "@"}).json()["tokens"]
    schema = SCHEMA | {"properties": {"城市": {"enum": ["北京"]}, "人口": {"enum": [1, 2]}}}
    tag = {"structures": [{"begin": "@f=", "schema": schema, "end": "#"}], "triggers": ["@"]}
    [choice] = ask(
        real,
        "查询北京的人口。",
        response_format={"type": "structural_tag", **tag},
        logit_bias={trigger: 100},
    ).choices
    before, *calls = choice.message.content.split("@")
    assert before == "" and "#" in calls[0]
    for call in calls:
        value, closed, _ = call.partition("#")
        assert closed or choice.finish_reason == "length"
        if closed or len(value) > 3:
            check_json(
                value.removeprefix("f=").strip() or "{", "stop" if closed else "length", schema
            )


QUESTIONS = [
    {"q": "The capital of France is", "choices": ["Paris", "a small fish", "北京"], "a": 0},
    {"q": "One, two,", "choices": ["ten", "three"], "a": 1},
]
PASSAGES = [{"text": "The river rose all night, and by morning the lower field was a lake."}]


@FULL_MODELS
def test_lm_eval_gets_transformers_log_likelihoods(real, smol, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # Or it reports each load.
    import lm_eval
    import transformers
    from lm_eval.tasks import TaskManager

    def task(name, rows, **config):
        (path := tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        files = {"data_files": {"test": str(path)}, "cache_dir": str(tmp_path)}
        return {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": files,
            "test_split": "test",
            **config,
        }

    tasks = [
        task(
            "pick",
            QUESTIONS,
            output_type="multiple_choice",
            doc_to_text="q",
            doc_to_choice="choices",
            doc_to_target="a",
        ),
        task(
            "read",
            PASSAGES,
            output_type="loglikelihood_rolling",
            doc_to_text="",
            doc_to_target="text",
        ),
    ]
    samples = lm_eval.simple_evaluate(
        model="local-completions",
        model_args={"base_url": f"{real.url}/v1/completions", "model": str(smol.folder)},
        tasks=tasks,
        batch_size=4,
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )["samples"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol.folder)

    def likelihood(context, ids):
        rows = oracle.log_softmax(smol.logits(ids))[context - 1 : -1]
        own = rows[range(len(rows)), ids[context:]]
        return pytest.approx(own.sum(), abs=1e-3), bool(np.all(own == rows.max(1)))

    for sample, row in zip(samples["pick"], QUESTIONS, strict=True):
        context = len(tokenizer.encode(row["q"]))
        expected = [
            likelihood(context, tokenizer.encode(f"{row['q']} {c}")) for c in row["choices"]
        ]
        assert [tuple(found) for found in sample["filtered_resps"]] == expected
    assert samples["pick"][1]["filtered_resps"][1][1] is True
    ids = [tokenizer.bos_token_id, *tokenizer.encode(PASSAGES[0]["text"])]
    assert samples["read"][0]["filtered_resps"] == [likelihood(1, ids)[0]]


@FULL_MODELS
def test_our_server_passes_the_black_box_checks(real):
    report = check_server(real.url, None, Settings(model=SMOL, dtypes=("float32",)))
    others = {check.name: check.outcome for check in report.checks if check.outcome != "passed"}
    # These need the suite's own checkpoints, on which test_served_checkpoints.py runs them.
    left_out = "server.lengths", "server.prefix_hits", "server.preemption", "server.repeat"
    assert others == dict.fromkeys(left_out, "skipped"), report.to_json()
    [load] = [check for check in report.checks if check.name == "server.load"]
    assert "drifted by up to 0, and 0 of 6" in load.note and load.worst_error < load.limit == 1e-3
