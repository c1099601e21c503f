"""`/v1/responses`, against the chat route and the types of OpenAI's SDK."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from conformance_tests.kit.models.tokenizer import TOKENIZER
from fd_backends.sampling import Processor
from tests.server.conftest import PROCESSORS_FOR, chunks_of

PARAMETERS = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
LAMP = {"name": "lamp", "description": "Switches it.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", **LAMP}, {"type": "function", "name": "bell"}]
CALL = '<tool_call>\n{"name": "lamp", "arguments": {"on": true}}\n</tool_call>'


def post(server, **fields):
    return server.http.post("/v1/responses", json={"input": "the", "seed": 1} | fields)


def events_of(response):
    *blocks, end = response.text.split("\n\n")
    events = [json.loads(block.partition("\ndata: ")[2]) for block in blocks]
    assert [block.partition("\n")[0] for block in blocks] == [f"event: {e['type']}" for e in events]
    assert (end, [event["sequence_number"] for event in events]) == ("", [*range(len(events))])
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    return events


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]


def test_a_reply_is_the_chat_routes(tiny):
    fields = {"temperature": 0.9, "top_k": 50, "top_logprobs": 2, "seed": 4}
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "the"}]
    chat = tiny.chat(messages=turns, logprobs=True, **fields).json()
    body = post(tiny, instructions="Be brief.", max_output_tokens=8, metadata={"a": "b"}, **fields)
    reply, [choice] = Response.model_validate(body.json()), chat["choices"]
    assert reply.output_text == choice["message"]["content"]
    assert body.json()["output"][0]["content"][0]["logprobs"] == choice["logprobs"]["content"]
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (
        chat["usage"]["prompt_tokens"],
        8,
    )
    assert (reply.instructions, reply.metadata, reply.temperature) == ("Be brief.", {"a": "b"}, 0.9)


def test_items_become_the_conversation_that_a_chat_would_send(serve, prompts):
    template = "{% for m in messages %}{{ m | tojson }}{% endfor %}{{ tools | tojson }}<tool_call>"
    server = serve(chat_template=template + "{# tool_calls 'tool' #}{{ reasoning_effort }}")
    call = {"name": "lamp", "arguments": "{}"}
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "a"}]},
        {
            "type": "reasoning",
            "id": "r",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "b"}],
        },
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "c"}]},
        *({"type": "function_call", "call_id": id_, **call} for id_ in "12"),
        {"type": "function_call_output", "call_id": "1", "output": "d"},
        {
            "type": "function_call_output",
            "call_id": "2",
            "output": [{"type": "input_text", "text": "e"}],
        },
    ]
    calls = [{"id": id_, "function": call} for id_ in "12"]
    turns = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": "c", "reasoning_content": "b", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "d"},
        {"role": "tool", "tool_call_id": "2", "content": "e"},
    ]
    post(server, input=items, tools=TOOLS[:1], reasoning={"effort": "low"}, max_output_tokens=1)
    server.chat(
        messages=turns, tools=[{"type": "function", "function": LAMP}], reasoning_effort="low"
    )
    assert prompts[0] == prompts[1] and TOKENIZER.decode(prompts[0]).endswith("<tool_call>low")


def test_thinking_text_and_calls_are_items_streamed_or_not(tiny, says):
    thinking = "<think>hm 是</think>"
    says(*[f"{thinking}So 是.{CALL}{CALL}"] * 3)
    whole = post(tiny, tools=TOOLS).json()
    thought, message, *calls = Response.model_validate(whole).output
    assert (thought.content[0].text, message.content[0].text) == ("hm 是", "So 是.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [
        ("lamp", {"on": True})
    ] * 2
    assert whole["status"] == "completed" and calls[0].call_id != calls[1].call_id
    counted = whole["usage"]["output_tokens_details"]["reasoning_tokens"]
    assert counted == len(TOKENIZER.encode(thinking).ids)

    first, second, *events, last = events_of(post(tiny, tools=TOOLS, stream=True))
    assert [one["type"][9:] for one in (first, second, last)] == [
        "created",
        "in_progress",
        "completed",
    ]
    output = last["response"]["output"]
    assert without_ids(output) == without_ids(whole["output"])
    for index, item in enumerate(output):
        own = [event for event in events if event["output_index"] == index]
        assert (own[0]["type"], own[-1]["item"]) == ("response.output_item.added", item)
        text = "".join(event.get("delta", "") for event in own)
        assert text == (item.get("arguments") or item["content"][0]["text"])
    with tiny.sdk.responses.stream(model="any", input="the", tools=TOOLS) as stream:
        assert stream.get_final_response().output_text == "So 是."


def test_an_empty_reply_is_an_empty_message(tiny, says):
    says("")
    assert post(tiny).json()["output"][0]["content"][0]["text"] == ""


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "bell"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "bell"}],
        },
    ],
)
def test_a_tool_may_be_forced(tiny, choice):
    fields = {"chat_template_kwargs": {"enable_thinking": False}, "parallel_tool_calls": False}
    *_, last = events_of(post(tiny, tools=TOOLS, tool_choice=choice, stream=True, **fields))
    [call] = last["response"]["output"]
    assert (call["name"], json.loads(call["arguments"])) == ("bell", {})


def test_the_sdk_parses_structured_text(tiny):
    class Lamp(pydantic.BaseModel):
        on: bool

    extra = {"seed": 1, "chat_template_kwargs": {"enable_thinking": False}}
    reply = tiny.sdk.responses.parse(model="any", input="the", text_format=Lamp, extra_body=extra)
    assert reply.output_parsed == Lamp.model_validate_json(reply.output_text)


def test_a_failure_in_a_stream_is_its_last_event(tiny, monkeypatch):
    class Fails(Processor):
        def edits(self, sequence):
            assert len(sequence.output_token_ids) < 3

    monkeypatch.setattr(PROCESSORS_FOR, lambda *_: [Fails()])
    *_, last = events_of(post(tiny, stream=True))
    assert last["type"] == "response.failed" and "Fails" in last["response"]["error"]["message"]
    assert post(tiny).json()["error"]["code"] == "hook_failed"


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"conversation": {"id": "c"}}, "conversation", "stores nothing"),
        ({"background": True}, "background", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type", "stores nothing"),
        (
            {"tools": [{"type": "file_search", "vector_store_ids": ["a"]}]},
            "tools[0].type",
            "'file_search'",
        ),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type", "no hosted"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "'web_search_call'"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0].type",
            "input_image",
        ),
        (
            {"input": [{"type": "reasoning", "encrypted_content": "x"}]},
            "input[0].encrypted_content",
            "wrote it",
        ),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0].call_id", "missing"),
        ({"input": [{"role": "user", "contnt": "a"}]}, "input[0].content", "missing"),
        ({"input": [{"role": "assistant", "tool_calls": [1]}]}, "input[0].tool_calls", "items"),
        ({"input": None}, "input", "missing"),
        ({"input": "a " * 99999}, "input", "tokens"),
        ({"truncation": "auto"}, "truncation", "'disabled'"),
        ({"max_output_tokens": -1}, "max_output_tokens", "at least 0"),
        ({"tools": TOOLS * 2}, "tools[2].name", "twice"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}},
            "text.format.schema",
            "x",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_names_the_clients_own_field(tiny, fields, param, cause):
    response = post(tiny, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert cause in response.json()["error"]["message"]


def test_nothing_is_stored_and_the_reply_says_so(tiny):
    reply = post(tiny, store=True, background=False, max_output_tokens=1).json()
    assert reply["store"] is False and "stores nothing" in reply["warnings"][0]
    with pytest.raises(openai.NotFoundError, match="stores nothing"):
        tiny.sdk.responses.retrieve(reply["id"])


def test_the_chat_route_follows_the_specification(tiny):
    chunks = chunks_of(tiny.chat(stream=True, stream_options={"include_obfuscation": False}))
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)
    format_ = {"type": "json_schema", "json_schema": {"name": "any"}}
    fields = {
        "chat_template_kwargs": {"enable_thinking": False},
        "prompt_cache_options": {"ttl": "30m"},
    }
    replies = (
        tiny.chat(response_format=one, **fields) for one in (format_, {"type": "json_object"})
    )
    first, second = (reply.json()["choices"] for reply in replies)
    assert first == second and first[0]["message"]["content"].lstrip().startswith("{")
