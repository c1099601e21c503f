"""What Codex sends to `/v1/responses`, and the newer fields of OpenAI's SDK."""

import json

import pytest
from openai.types.responses import Response

from tests.server.replies.test_responses import events_of, post

LOOK = {"type": "function", "name": "look", "description": "Looks.", "strict": False}
NOTES = {"type": "namespace", "name": "mcp__notes__", "description": "Notes.", "tools": [LOOK]}
PATCH = {"type": "custom", "name": "patch", "description": "Edits."}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture
def prompt_of(tiny, prompts):
    """Sends a request to `/v1/responses`, and returns the text of its prompt."""

    def send(**fields):
        assert post(tiny, max_output_tokens=1, **fields).json()["error"] is None
        return tiny.llm.engine.tokenizer.decode(prompts[-1])

    return send


def test_a_call_names_its_namespace_and_can_be_replayed(tiny, says, prompt_of):
    text = call("mcp__notes__look") + call("look")
    says(text, text, "")
    fields = {"tools": [LOOK, NOTES], "client_metadata": {"installation": "0"}, **NO_THINKING}
    whole = post(tiny, **fields).json()
    streamed = events_of(post(tiny, stream=True, **fields))[-1]["response"]
    for reply in (whole, streamed):
        calls = Response.model_validate(reply).output
        assert [(one.name, one.namespace) for one in calls] == [
            ("look", "mcp__notes__"),
            ("look", None),
        ]
    prompt = prompt_of(input=whole["output"], **fields)
    assert call("mcp__notes__look") in prompt and "Notes." in prompt


def test_a_custom_tool_takes_free_text(tiny, says, prompt_of):
    says(*[call("patch", input='a\n"b"')] * 2, "")
    fields = {"tools": [PATCH], **NO_THINKING}
    [item] = post(tiny, **fields).json()["output"]
    assert (item["type"], item["name"], item["input"]) == ("custom_tool_call", "patch", 'a\n"b"')
    events = events_of(post(tiny, stream=True, **fields))
    assert "".join(event.get("delta", "") for event in events) == item["input"]
    result = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "done"}
    prompt = prompt_of(input=[item, result], **fields)
    assert call("patch", input='a\n"b"') in prompt and "tool\ndone" in prompt


def test_a_custom_tool_is_held_to_its_regex(tiny):
    tool = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "up|down"}}
    choice = {"type": "custom", "name": "patch"}
    reply = post(tiny, tools=[tool], tool_choice=choice, max_output_tokens=200, **NO_THINKING)
    assert reply.json()["output"][0]["input"] in ("up", "down")


def test_a_function_in_a_namespace_can_be_forced(tiny):
    choice = {"type": "function", "name": "look"}
    [item] = post(tiny, tools=[NOTES], tool_choice=choice, **NO_THINKING).json()["output"]
    assert (item["name"], item["namespace"]) == ("look", "mcp__notes__")


def test_only_a_search_without_the_web_is_left_out(tiny, prompt_of):
    cached = {"type": "web_search", "external_web_access": False}
    assert prompt_of(tools=[LOOK, cached]) == prompt_of(tools=[LOOK])
    assert "web_search" in post(tiny, tools=[cached], max_output_tokens=1).json()["warnings"][0]
    assert post(tiny, tools=[{"type": "web_search"}]).json()["error"]["param"] == "tools[0].type"


def test_neutral_fields_of_the_sdk_leave_the_prompt_unchanged(prompt_of):
    tool = LOOK | {"allowed_callers": ["direct"], "async": False}
    fields = {"reasoning": {"context": "auto", "mode": "standard"}, "cache_salt": "a"}
    assert prompt_of(tools=[tool], **fields) == prompt_of(tools=[LOOK])


def test_the_current_turns_context_leaves_out_earlier_thinking(serve):
    server = serve(chat_template="{% for m in messages %}{{ m.reasoning_content }}.{% endfor %}")
    user = {"role": "user", "content": "a"}
    items = [user, {"type": "reasoning", "summary": "xxx"}, {"role": "assistant", "content": "b"}]
    items += [user, {"type": "reasoning", "summary": "x"}]

    def size(context):
        reply = post(server, input=items, reasoning={"context": context}, max_output_tokens=1)
        return reply.json()["usage"]["input_tokens"]

    assert (size("all_turns"), size("current_turn")) == (8, 5)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [LOOK | {"async": True}]}, "tools[0].async"),
        ({"tools": [LOOK | {"allowed_callers": ["programmatic"]}]}, "tools[0].allowed_callers"),
        ({"tools": [NOTES | {"tools": [{"type": "mcp"}]}]}, "tools[0].tools[0].type"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"cache_salt": "a" * 257}, "cache_salt"),
    ],
)
def test_what_cannot_be_followed_is_refused(tiny, fields, param):
    assert post(tiny, **fields).json()["error"]["param"] == param


def test_a_chat_takes_allowed_tools_and_verbosity(tiny):
    tools = [{"type": "function", "function": {"name": name}} for name in ("lamp", "bell")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    fields = {"parallel_tool_calls": False, "max_tokens": 200, "n": 4, **NO_THINKING}
    reply = tiny.chat(tools=tools, tool_choice=choice, verbosity="low", **fields).json()
    calls = [one for choice in reply["choices"] for one in choice["message"]["tool_calls"]]
    assert [one["function"]["name"] for one in calls] == ["bell"] * 4
    assert reply["warnings"][0].startswith("verbosity has no effect")
