"""A reply has the same parts through every entry point, whole or cut into any pieces."""

import asyncio
import dataclasses
import itertools
import json

import pytest

from conformance_tests.kit.models.tokenizer import TOKENIZER
from fd_backends import AsyncLLM, CompletionOutput, SamplingParams
from fd_backends.engine import Engine
from fd_backends.engine.outputs.reply_parser import ReplyFormat
from fd_backends.tool_calls.formats import ERNIE
from fd_backends.tool_calls.parser import CallPatterns
from fd_backends.tool_calls.tools import CallRules
from tests.scripted import Says, joined
from tests.server.conftest import chunks_of, client_of

LAMP = {"name": "lamp", "parameters": {"properties": {"on": {"type": "boolean"}}}}
ASK = [{"role": "user", "content": "a"}]
THINKING, REASONING = "<think>is 1 < 2 </th</think>", "is 1 < 2 </th"
WORDS, CONTENT = "\n<response>\nthe <b> end\n</response>\n", "the <b> end"
CALLS = [("lamp", '{"on": true}'), ("lamp", "{}")]
WRITTEN_CALLS = "\n".join(
    f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
    for name, arguments in CALLS
)
WITH_AND_WITHOUT_CALLS = pytest.mark.parametrize("calls", [[], CALLS], ids=["words", "calls"])


def reply_with(calls):
    return THINKING + WORDS + (WRITTEN_CALLS if calls else "")


@WITH_AND_WITHOUT_CALLS
@pytest.mark.parametrize("streams_content", [True, False])
def test_the_parts_do_not_depend_on_where_a_reply_is_cut(calls, streams_content):
    rules = CallRules(format=ERNIE, schemas={"lamp": {}}, choice="auto", parallel=True)
    format_ = ReplyFormat(
        thinking_marks=("<think>", "</think>"),
        answer_tags=ERNIE.answer_tags,
        call_patterns=CallPatterns(rules) if calls else None,
    )
    text = reply_with(calls)
    places = range(len(text) + 1)
    for cuts in [(), places, *itertools.combinations(places, 2)]:
        parser, parts = format_.new_parser("seed", streams_content=streams_content), []
        for start, end in itertools.pairwise([0, *cuts, None]):
            delta = CompletionOutput(
                index=0,
                text=text[start:end],
                answer=text[max(start, len(THINKING)) : end],
                finish_reason="stop" if end is None else None,
            )
            parts.append(parser.read(delta))
        assert (
            "".join(part.reasoning or "" for part in parts),
            "".join(part.content for part in parts),
            [(call.name, call.arguments) for part in parts for call in part.calls],
            parts[-1].finish_reason,
        ) == (REASONING, CONTENT, calls, "tool_calls" if calls else "stop"), cuts


def test_thinking_that_ends_in_part_of_a_mark_is_all_returned():
    parser = ReplyFormat(thinking_marks=("<think>", "</think>")).new_parser(None)
    first = parser.read(CompletionOutput(index=0, text="<think>a</th"))
    last = parser.read(CompletionOutput(index=0, finish_reason="length"))
    assert (first.reasoning, last.reasoning) == ("a", "</th")


def named(calls):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in calls or ()]


def parts_of_messages(messages):
    return (
        "".join(message.get("reasoning", "") for message in messages),
        "".join(message["content"] or "" for message in messages),
        [call for message in messages for call in named(message.get("tool_calls"))],
    )


def parts_of_items(items):
    def text(kind):
        return "".join(item["content"][0]["text"] for item in items if item["type"] == kind)

    calls = [(item["name"], item["arguments"]) for item in items if "call_id" in item]
    return text("reasoning"), text("message"), calls


def parts_of_events(response):
    lines = [line for line in response.text.splitlines() if line.startswith("data: ")]
    events = [json.loads(line.removeprefix("data: ")) for line in lines]

    def deltas(kind):
        return [event["delta"] for event in events if event["type"] == f"response.{kind}.delta"]

    names = [event["name"] for event in events if "name" in event]
    calls = [*zip(names, deltas("function_call_arguments"), strict=True)]
    return "".join(deltas("reasoning_text")), "".join(deltas("output_text")), calls


@WITH_AND_WITHOUT_CALLS
def test_a_reply_has_the_same_parts_through_every_entry_point(
    make_llm, model, cli, tmp_path, monkeypatch, calls
):
    text, prepare = reply_with(calls), Engine.prepare

    def scripted(engine, prompt, params, **keywords):
        hooks = [Says(TOKENIZER.encode(text).ids)]
        params = dataclasses.replace(params, logits_processors=hooks, max_tokens=200)
        return prepare(engine, prompt, params, **keywords)

    monkeypatch.setattr(Engine, "prepare", scripted)
    tools, params = [LAMP] * bool(calls), SamplingParams()
    chat = {"messages": ASK, "tools": [{"function": tool} for tool in tools]}
    response = {"input": "a", "tools": tools}

    async def ask():
        async with AsyncLLM(model.folder, backend="cpu", tool_call_parser="ernie45") as other:
            whole = await other.chat(ASK, params, tools=tools)
            return [whole, [delta async for delta in other.stream_chat(ASK, params, tools=tools)]]

    llm = make_llm(tool_call_parser="ernie45")
    streams = [llm.chat(ASK, params, tools=tools), [*llm.stream_chat(ASK, params, tools=tools)]]
    results = []
    for deltas in streams + asyncio.run(ask()):
        [output] = joined(deltas).outputs
        results.append((output.text, output.answer, named(output.tool_calls)))

    with client_of(llm) as client:
        [choice] = client.post("/v1/chat/completions", json=chat).json()["choices"]
        chunks = chunks_of(client.post("/v1/chat/completions", json=chat | {"stream": True}))
        replies = [
            parts_of_messages([choice["message"]]),
            parts_of_messages([chunk["choices"][0]["delta"] for chunk in chunks]),
            parts_of_items(client.post("/v1/responses", json=response).json()["output"]),
            parts_of_events(client.post("/v1/responses", json=response | {"stream": True})),
        ]

    lines = [
        chat,
        {"custom_id": "a", "url": "/v1/chat/completions", "body": chat},
        {"custom_id": "b", "url": "/v1/responses", "body": response},
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    flags = "--model", model.folder, "--tool-call-parser", "ernie45"
    rows = cli("generate", "--input", "in", *flags)[1].splitlines()
    row, chat_row, response_row = map(json.loads, rows)
    results.append((row["output"], row["output_answer"], named(row.get("tool_calls"))))
    replies.append(parts_of_messages([chat_row["response"]["body"]["choices"][0]["message"]]))
    replies.append(parts_of_items(response_row["response"]["body"]["output"]))
    if not calls:  # A prompt on the command line has no tools.
        [output] = json.loads(cli("generate", "a", "--json", *flags)[1])["outputs"]
        results.append((output["text"], output["answer"], output["tool_calls"]))

    # A result's `answer` holds the calls as they were written, and a message's content does not.
    answer = f"{CONTENT}\n</response>\n{WRITTEN_CALLS}" if calls else CONTENT
    assert results == [(text, answer, calls)] * (5 if calls else 6)
    assert replies == [(REASONING, CONTENT, calls)] * 6
