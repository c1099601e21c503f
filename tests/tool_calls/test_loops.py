"""Whole tool loops over HTTP. The model is made to write what its template would."""

import json

import pytest
import transformers

from fd_backends import LLM
from fd_backends.sampling import Edits, Processor
from tests.server.conftest import PROCESSORS_FOR, chunks_of, running
from tests.tool_calls.families import END, TEMPLATES, make_tokenizer

PROPERTIES = {
    "room": {"type": "string"},
    "on": {"type": "boolean"},
    "level": {"type": "integer"},
    "tags": {"type": "array", "items": {"type": "string"}},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "strict": True,
            "parameters": {"type": "object", "properties": PROPERTIES, "required": ["room"]},
            "description": "Switches a lamp.",
            "name": "lamp",
        },
    },
    {"type": "function", "function": {"name": "lamp_count", "description": "Counts."}},
]
CALLS = [
    {"name": "lamp", "arguments": {"room": "12", "on": True, "level": 12, "tags": ["是", "}"]}},
    {"name": "lamp_count", "arguments": {}},
]
ASK = [{"role": "user", "content": "Switch the lamp on."}]
NAMED = {"type": "function", "function": {"name": "lamp"}}


class Script(Processor):
    """Allows only the script's next token, so a reply fails where its grammar bans that token."""

    def __init__(self, ids):
        self.ids = ids

    def edits(self, sequence):
        return Edits(allow=[self.ids[len(sequence.output_token_ids)]])


def write_model(folder, tokenizer):
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), hidden_size=32, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=2, max_position_embeddings=8192, eos_token_id=tokenizer.eos_token_id,
    )  # fmt: skip
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def scripted(request, tmp_path_factory, plugins):
    tokenizer, folder = make_tokenizer(request.param), tmp_path_factory.mktemp("tools")
    write_model(folder, tokenizer)
    with (
        LLM(folder, backend="cpu", plugins=plugins) as llm,
        running(llm, trust_request_chat_template=True) as server,
    ):
        yield server, tokenizer


@pytest.fixture
def say(scripted, monkeypatch):
    """Send a chat whose reply is `text`. Returns its content, calls, end and prompt's ids."""
    server, tokenizer = scripted

    def send(text, *, stream=False, **fields):
        ids = tokenizer.encode(f"{END}{text}{END}", add_special_tokens=False)[1:]
        hooks = [Script(ids)]
        monkeypatch.setattr(PROCESSORS_FOR, lambda *_: hooks)
        fields = {"messages": ASK, "max_tokens": 900, "return_token_ids": True} | fields
        response = server.chat(stream=stream, **fields)
        replies = chunks_of(response) if stream else [response.json()]
        if "error" in replies[-1]:
            return replies[-1]["error"]["code"] or replies[-1]["error"]["message"]
        choices = [reply["choices"][0] for reply in replies]
        messages, calls = [choice["delta" if stream else "message"] for choice in choices], []
        for part in (part for message in messages for part in message.get("tool_calls", ())):
            if "id" in part:
                assert part.pop("index", len(calls)) == len(calls)
                calls.append(part)
            else:
                calls[part["index"]]["function"]["arguments"] += part["function"]["arguments"]
        content = "".join(message["content"] or "" for message in messages)
        return content, calls, choices[-1]["finish_reason"], replies[0]["prompt_token_ids"]

    return send


def native_turns(family, calls, ids):
    """The calls and their results, as a user of transformers writes them for this family."""
    results = [{"role": "tool", "tool_call_id": id_, "content": f"Got {id_}"} for id_ in ids]
    if family.startswith("glm4") and family != "glm45":
        texts = [json.dumps(call["arguments"], ensure_ascii=False) for call in calls]
        return [
            {"role": "assistant", "metadata": call["name"], "content": text}
            for call, text in zip(calls, texts, strict=True)
        ], [result | {"role": "observation"} for result in results]
    if family == "granite":
        content = "<|tool_call|>" + json.dumps(calls, ensure_ascii=False)
        return [{"role": "assistant", "content": content}], results
    listed = [
        {"id": id_, "type": "function", "function": call}
        for id_, call in zip(ids, calls, strict=True)
    ]
    return [{"role": "assistant", "content": "", "tool_calls": listed}], results


def render(tokenizer, family, turns, *, opens_reply=True):
    in_message = [{"role": "system", "content": "", "tools": TOOLS}] * ("message" in family)
    return tokenizer.apply_chat_template(
        in_message + turns,
        tools=TOOLS,
        chat_template=TEMPLATES[family],
        add_generation_prompt=opens_reply,
        tokenize=False,
    )


def reply_text(tokenizer, family, before, turns):
    prompt = render(tokenizer, family, before)
    whole = render(tokenizer, family, before + turns, opens_reply=False)
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt).removesuffix(END)


def calls_text(tokenizer, family, calls):
    turns, _ = native_turns(family, calls, ["aB3dE6gH9"] * len(calls))
    return reply_text(tokenizer, family, ASK, turns)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("choice", ["auto", "required", NAMED], ids=["auto", "required", "named"])
@pytest.mark.parametrize("family", TEMPLATES)
def test_a_tool_loop_follows_the_template(scripted, say, family, choice, stream):
    _, tokenizer = scripted
    wanted = CALLS[:1] if choice == NAMED or family == "llama3_json" else CALLS
    fields = {"tools": TOOLS, "chat_template": TEMPLATES[family], "stream": stream}
    reply = say(calls_text(tokenizer, family, wanted), tool_choice=choice, **fields)
    assert not isinstance(reply, str), reply
    content, calls, reason, prompt = reply
    assert prompt == tokenizer.encode(render(tokenizer, family, ASK), add_special_tokens=False)
    assert (content, reason) == ("", "tool_calls")
    functions = [call["function"] for call in calls]
    assert [one | {"arguments": json.loads(one["arguments"])} for one in functions] == wanted

    ids = [call["id"] for call in calls]
    results = [{"role": "tool", "tool_call_id": id_, "content": f"Got {id_}"} for id_ in ids]
    replayed = [*ASK, {"role": "assistant", "content": None, "tool_calls": calls}, *results]
    native = ASK + [turn for turns in native_turns(family, wanted, ids) for turn in turns]
    answer = reply_text(tokenizer, family, native, [{"role": "assistant", "content": "It is <on>"}])
    expected = tokenizer.encode(render(tokenizer, family, native), add_special_tokens=False)
    assert say(answer, messages=replayed, **fields) == ("It is <on>", [], "stop", expected)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("family", TEMPLATES)
def test_a_second_call_is_banned_without_parallel_calls(scripted, say, family, choice):
    fields = {"tools": TOOLS, "chat_template": TEMPLATES[family], "tool_choice": choice}
    one, two = (calls_text(scripted[1], family, calls) for calls in (CALLS[:1], CALLS))
    assert say(two, parallel_tool_calls=False, **fields) == "all_tokens_banned"
    assert say(one, parallel_tool_calls=False, **fields)[2] == "tool_calls"


def test_a_special_marker_is_allowed_only_in_its_own_format(say):
    hermes = {"tools": TOOLS, "chat_template": TEMPLATES["hermes"]}
    assert say("a[ARGS]", **hermes) == "all_tokens_banned"
    assert say("a<tool_call>", guided_regex=".*", chat_template="a") == "all_tokens_banned"
    assert say("a<tool_call>b", tool_choice="none", **hermes)[0] == "ab"


@pytest.mark.parametrize("stream", [False, True])
def test_ernies_answer_loses_its_tags_without_tools_too(say, stream):
    text = "\n\n<response>\nUse </response> last.\n</response>\n"
    assert (
        say(text, chat_template=TEMPLATES["ernie45"], stream=stream)[0] == "Use </response> last."
    )
    assert say(text, chat_template=TEMPLATES["hermes"], stream=stream)[0] == text


def test_foreign_call_ids_are_shortened_and_still_match_their_results(scripted, say):
    calls = [{"id": f"call_{'x' * 20}{n}", "function": {"name": "lamp_count"}} for n in range(2)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "!"} for call in calls]
    messages = [*ASK, {"role": "assistant", "tool_calls": calls}, *reversed(results)]
    *_, ids = say("a", messages=messages, chat_template=TEMPLATES["mistral_args with ids"])
    prompt = scripted[1].decode(ids)
    first, second = (part[:9] for part in prompt.split("[CALL_ID]")[1:])
    assert first != second and (first + second).isalnum()
    assert [part[:10] for part in prompt.split("tool:\n")[1:]] == [f"{second}!", f"{first}!"]


def test_a_template_without_a_tool_turn_gets_results_from_the_user(scripted, say):
    template = (
        "{% for m in messages if m.role in ['user', 'assistant'] %}<|turn|>{{ m.content }}"
        "{% endfor %}"
    )
    call = {"id": "1", "function": {"name": "f", "arguments": "{}"}}
    results = [{"role": "tool", "tool_call_id": "1", "content": text} for text in "ab"]
    messages = [*ASK, {"role": "assistant", "tool_calls": [call]}, *results]
    *_, ids = say("a", messages=messages, chat_template=template)
    assert scripted[1].decode(ids).split("<|turn|>")[2:] == [
        '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>',
        "<tool_response>\na\n</tool_response>\n<tool_response>\nb\n</tool_response>",
    ]
