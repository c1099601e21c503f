import itertools
import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformance_tests.kit.tokenizer import EOS_IDS, TOKENIZER
from fd_backends.guided.guide import accepts
from fd_backends.sampling import Edits, Processor
from fd_backends.server.constraints import RequestedConstraint
from fd_backends.server.protocol.chat import ChatFields
from fd_backends.server.tools import ToolCallParser, read_tools
from tests.server.conftest import chunks_of
from tests.test_grammars import VOCABULARY, grammar_of


def tool(name, value):
    """Two of these use one name in `$defs` for different things."""
    parameters = {
        "properties": {"v": {"$ref": "#/$defs/V"}},
        "required": ["v"],
        "additionalProperties": False,
        "$defs": {"V": value},
    }
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool('say "是"', {"enum": ["}", "</tool_call>"]}), tool("add", {"type": "boolean"})]
SCHEMAS = {one["function"]["name"]: one["function"]["parameters"] for one in TOOLS}


class Opens(Processor):
    def edits(self, sequence):
        rest = TOKENIZER.encode("<tool_call>").ids[len(sequence.output_token_ids) :]
        return Edits(allow=rest[:1]) if rest else None


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("choice", ["required", "auto", {"function": {"name": "add"}}], ids=str)
def test_calls_are_valid(tiny, monkeypatch, choice, stream):
    # Random weights are led into one call, and then to the end.
    bias = {EOS_IDS[0]: 30, TOKENIZER.token_to_id("]"): 30 * (choice == "required")}
    fields = {"tools": TOOLS, "tool_choice": choice, "n": 8, "max_tokens": 400, "logit_bias": bias}
    if choice == "auto":
        monkeypatch.setattr("fd_backends.server.sampling_fields._processors", lambda *_: [Opens()])
    response = tiny.chat(stream=stream, chat_template_kwargs={"enable_thinking": False}, **fields)
    replies = chunks_of(response) if stream else [response.json()]
    names = set()
    for index in range(8):
        choices = [c for reply in replies for c in reply["choices"] if c["index"] == index]
        messages = [c["delta" if stream else "message"] for c in choices]
        parts = [call["function"] for message in messages for call in message.get("tool_calls", ())]
        arguments = json.loads("".join(part["arguments"] for part in parts))
        jsonschema.validate(arguments, SCHEMAS[parts[0]["name"]])
        names.add(parts[0]["name"])
        assert choices[-1]["finish_reason"] == "tool_calls"
        assert not any(message["content"] for message in messages)
    assert names == ({"add"} if isinstance(choice, dict) else set(SCHEMAS))


def test_with_a_response_format_a_reply_is_that_or_calls(tiny):
    format_ = {"type": "json_schema", "json_schema": {"schema": {"const": "x"}}}
    fields = {"tools": TOOLS[1:], "response_format": format_, "n": 40, "temperature": 50}
    fields |= {"max_tokens": 900, "logit_bias": {EOS_IDS[0]: 9000}}
    reply = tiny.chat(chat_template_kwargs={"enable_thinking": False}, **fields).json()
    found = {(choice["finish_reason"], choice["message"]["content"]) for choice in reply["choices"]}
    assert found == {("stop", '"x"'), ("tool_calls", None)}


def reader(choice):
    return ToolCallParser(read_tools(ChatFields(tools=TOOLS, tool_choice=choice)))


CALL = '{"name": "a:\\"b", "arguments": {"v": "}</tool_call>", "x": 1.10}}'
TEXTS = {
    "auto": (
        f"a <b <tool_call>\n{CALL}\n</tool_call><<tool_call>\n{CALL}\n</tool_call> <t",
        "a <b < <t",
    ),
    "required": (f'[ {CALL} ,\n{CALL}, {{"name": "cut', '{"name": "cut'),
}


@given(st.sampled_from([*TEXTS]), st.sets(st.integers(0, 220)))
def test_calls_are_found_wherever_the_text_is_cut(choice, cuts):
    (text, expected), reading, content, calls = TEXTS[choice], reader(choice), "", []
    edges = [0, *sorted(cuts), 999]
    for start, end in itertools.pairwise(edges):
        more, found = reading.read(text[start:end], last=end == 999)
        content, calls = content + more, calls + found
    assert content == expected
    function = {"name": 'a:"b', "arguments": '{"v": "}</tool_call>", "x": 1.10}'}
    assert [(call["index"], call["function"]) for call in calls] == [(0, function), (1, function)]


def test_tools_reach_the_model_through_its_template_or_a_system_turn(serve, tiny):
    def prompt(server, **fields):
        reply = server.chat(tools=TOOLS[1:], return_token_ids=True, **fields).json()
        return reply.get("error") or reply["choices"][0]["message"]["prompt_tokens"]

    assert prompt(tiny).startswith('<|turn|>system\nYou can call these functions:\n{"name": "add"')
    own = serve(chat_template="{{ tools[0].function.name }}!")
    assert prompt(own, tool_choice="none") == "add!"
    assert prompt(own)["param"] == "tool_choice"


@pytest.mark.parametrize("with_format", [False, True])
@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize(
    ("value", "engine"),
    [({"enum": [7, 14]}, "xgrammar"), ({"type": "integer", "multipleOf": 7}, "guidance")],
)
def test_auto_enforces_each_schema_and_the_number_of_calls(value, engine, parallel, with_format):
    tools = read_tools(ChatFields(tools=[tool("add", value)], parallel_tool_calls=parallel))
    [constraint] = tools.constraints(
        [RequestedConstraint("response_format", "json", value)] * with_format
    )
    grammar = grammar_of(structural_tag=constraint.value)
    assert (grammar.engine, grammar.warnings) == (engine, ())
    call = '<tool_call>\n{"name": "add", "arguments": {"v": 14}}\n</tool_call>'
    allowed = {call: True, call.replace("14", "15"): False, f"{call}\n{call}": parallel, "7": True}
    allowed |= dict.fromkeys(["8", "no call", f"So {call}"], not with_format)
    assert {text: accepts(grammar, VOCABULARY, text) for text in allowed} == allowed
    assert grammar.violation(call) is grammar.violation("7") is None
    assert "15" in grammar.violation(call.replace("14", "15"))
    assert bool(grammar.violation("8")) == with_format
