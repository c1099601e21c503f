import json

import jsonschema
import pytest

from conformance_tests.kit.models.tokenizer import EOS_IDS, TOKENIZER
from fd_backends import EngineOptions
from fd_backends.contract import ConfigError
from fd_backends.sampling import Edits, Processor
from tests.server.conftest import PROCESSORS_FOR, chunks_of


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
        monkeypatch.setattr(PROCESSORS_FOR, lambda *_: [Opens()])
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


def test_tools_reach_the_model_through_its_template_or_a_system_turn(serve, tiny):
    def prompt(server, **fields):
        reply = server.chat(tools=TOOLS[1:], return_token_ids=True, **fields).json()
        return reply.get("error") or reply["choices"][0]["message"]["prompt_tokens"]

    assert prompt(tiny).startswith('<|turn|>system\nYou can call these functions:\n{"name": "add"')
    own = serve(chat_template="{{ tools[0].function.name }}!")
    assert prompt(own, tool_choice="none") == "add!"
    assert prompt(own)["param"] == "tool_choice"


def test_a_message_key_is_passed_on_only_if_the_template_reads_it(serve):
    server = serve(chat_template="{% for m in messages %}{{ m.mood }}:{{ m.content }}{% endfor %}")

    def send(**keys):
        messages = [{"role": "user", "content": "hi", **keys}]
        return server.chat(messages=messages, return_token_ids=True).json()

    assert send(mood="calm")["choices"][0]["message"]["prompt_tokens"] == "calm:hi"
    assert send(mod="calm")["error"]["param"] == "messages[0].mod"


def test_a_parser_that_is_named_replaces_the_templates_format(serve):
    server = serve(chat_template="{{ tools[0].function.name }}!", tool_call_parser="granite")
    fields = {"tools": TOOLS[1:], "chat_template_kwargs": {"enable_thinking": False}}
    assert server.chat(**fields).status_code == 200
    reply = server.chat(**fields, tool_choice="required", max_tokens=40, return_token_ids=True)
    written = reply.json()["choices"][0]["message"]["completion_tokens"]
    assert written.lstrip().startswith("<|tool_call|>")


def test_an_unknown_parser_is_refused_by_name():
    with pytest.raises(ConfigError, match="'pythonic' is not known; give one of auto, hermes"):
        EngineOptions(tool_call_parser="pythonic")


def test_a_reply_names_the_turns_that_its_template_leaves_out(serve):
    messages = [{"role": "assistant", "content": "Ask me."}, {"role": "user", "content": "hi"}]
    reply = serve(chat_template="{{ messages[-1].content }}").chat(messages=messages).json()
    assert reply["warnings"] == [
        "the model's chat template leaves out all or part of messages[0] ('assistant')"
    ]
