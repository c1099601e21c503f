"""A conversation gets the same ids from Python, from every route and from every command."""

import asyncio
import io
import json
import sys

import pytest

from conformance_tests.kit.models.tokenizer import TOKENIZER
from fd_backends import AsyncLLM, InvalidRequestError, SamplingParams
from tests.levels import CI
from tests.scripted import say
from tests.server.conftest import client_of

ONE = SamplingParams(max_tokens=1)
LAMP = {"name": "lamp", "description": "Lights<|eot|>.", "parameters": {"type": "object"}}
CALL = {"name": "lamp", "arguments": '{"on": true}'}
SHOWS_ALL = (
    "{% for m in messages %}<|turn|>{{ m | tojson }}<|eot|>{% endfor %}{{ tools | tojson }}"
    "{{ reasoning_effort }}{# tool_calls 'tool' <tool_call> #}"
)
TURN = "<|turn|>{{ m.role }}:{{ m.content }}<|eot|>"
REFUSES_A_LATER_SYSTEM = (
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
    "{{ raise_exception('one system turn') }}{% endif %}" + TURN + "{% endfor %}"
)
DROPS_A_LATER_SYSTEM = (
    "{% for m in messages %}{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}"
    "{% endfor %}"
)
ALTERNATES = (
    "{% for m in messages %}{% if not loop.first and m.role in ('system', loop.previtem.role) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}" + TURN + "{% endfor %}"
)


def turn(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize("template", [None, SHOWS_ALL, ALTERNATES], ids=["own", "all", "strict"])
@pytest.mark.parametrize("has_tools", [False, True])
def test_a_conversation_gets_the_same_ids_everywhere(
    make_llm, model, cli, tmp_path, prompts, template, has_tools
):
    opening = [turn("system", "a"), turn("developer", "b"), turn("user", "c<|eot|>")]
    messages = [
        *opening,
        {"tool_calls": [{"function": CALL, "id": "1"}], "reasoning_content": "d"}
        | turn("assistant", None),
        {"tool_call_id": "1"} | turn("tool", "e"),
    ]
    items = [
        *opening,
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "d"}]},
        {"type": "function_call", "call_id": "1", **CALL},
        {"type": "function_call_output", "call_id": "1", "output": "e"},
    ]
    shared = {"tool_choice": "none", "parallel_tool_calls": False}
    options = shared | {"tools": [{"function": LAMP}] * has_tools, "reasoning_effort": "low"}
    chat = {"messages": messages, **options}
    response = shared | {"input": items, "tools": [LAMP] * has_tools, "max_output_tokens": 1}
    response["reasoning"] = {"effort": "low"}

    llm = make_llm(chat_template=template)
    [result] = llm.chat(messages, ONE, **options)
    list(llm.stream_chat(messages, ONE, **options))

    async def ask():
        async with AsyncLLM(model.folder, backend="cpu", chat_template=template) as other:
            await other.chat(messages, ONE, **options)
            return [delta async for delta in other.stream_chat(messages, ONE, **options)]

    asyncio.run(ask())
    with client_of(llm) as client:
        client.post("/v1/chat/completions", json=chat | {"max_tokens": 1})
        client.post("/v1/responses", json=response)
        prompts.append(client.post("/tokenize", json=chat).json()["tokens"])
    lines = [
        chat,
        {"custom_id": "a", "url": "/v1/chat/completions", "body": chat},
        {"custom_id": "b", "url": "/v1/responses", "body": response},
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--chat-template", template] if template else []
    cli("generate", "--input", "in", "--model", model.folder, "--max-tokens", 1, *flags)
    (tmp_path / "in").write_text(json.dumps(chat | {"add_generation_prompt": True}))
    cli("score", "--input", "in", "--model", model.folder, *flags)
    assert prompts == [result.prompt_token_ids] * 11
    assert "developer" not in result.prompt


def test_the_commands_give_a_first_turn_the_ids_of_python(llm, model, cli, prompts, monkeypatch):
    llm.chat([turn("system", "a"), turn("user", "b<|eot|>")], ONE)
    flags = "--model", model.folder, "--system", "a", "--max-tokens", 1
    cli("generate", "b<|eot|>", *flags)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"b<|eot|>\n")))
    cli("chat", *flags)
    assert prompts == prompts[:1] * 3


def test_a_template_that_knows_the_developer_role_gets_it(llm):
    template = "{% for m in messages %}{{ 'D' if m.role == 'developer' else 'S' }}{% endfor %}"
    assert llm.chat([turn("developer", "")], ONE, chat_template=template)[0].prompt == "D"
    prose = "For a developer: {{ messages[0].role }}"
    [result] = llm.chat([turn("developer", "")], ONE, chat_template=prose)
    assert result.prompt == "For a developer: system"


@pytest.mark.parametrize(
    ("template", "wanted"),
    [
        (REFUSES_A_LATER_SYSTEM, ["system:a\n\nb\n\nd", "user:c", "user:e"]),
        (DROPS_A_LATER_SYSTEM, ["system:a\n\nb\n\nd", "user:c", "user:e"]),
        (ALTERNATES, ["system:a\n\nb\n\nd", "user:c\n\ne"]),
        (
            "{% for m in messages %}" + TURN + "{% endfor %}",
            ["system:a", "system:b", "user:c", "system:d", "user:e"],
        ),
    ],
    ids=["refuses", "drops", "alternates", "takes all"],
)
def test_system_turns_are_joined_only_for_a_template_that_takes_one(llm, template, wanted):
    roles = "system", "developer", "user", "developer", "user"
    [result] = llm.chat([*map(turn, roles, "abcde")], ONE, chat_template=template)
    assert result.prompt == "".join(f"<|turn|>{text}<|eot|>" for text in wanted)
    assert result.warnings == ()


def test_system_text_that_a_template_would_drop_joins_the_users_last_turn(llm):
    only_before_a_reply = (
        "{% for m in messages if m.role != 'system' %}[{% if loop.last and m.role == 'user' "
        "and messages[0].role == 'system' %}{{ messages[0].content + '\\n\\n' }}{% endif %}"
        "{{ m.content }}]{% endfor %}"
    )
    turns = [*map(turn, ("system", "user", "assistant", "user", "assistant", "tool"), "abcdef")]
    asked, looping = llm.chat([turns[:4], turns], ONE, chat_template=only_before_a_reply)
    assert (asked.prompt, looping.prompt) == ("[b][c][a\n\nd]", "[b][c][a\n\nd][e][f]")
    assert looping.warnings == ()


def test_a_result_in_parts_and_a_call_without_a_name_get_the_same_ids(make_llm, prompts):
    llm, call = make_llm(chat_template=SHOWS_ALL), {"name": "", "arguments": "{"}
    messages = [
        {"tool_calls": [{"function": call, "id": "1"}]} | turn("assistant", None),
        {"tool_call_id": "1"} | turn("tool", [{"text": "a"}, {"text": "b"}]),
    ]
    parts = [{"type": "input_text", "text": text} for text in "ab"]
    items = [
        {"type": "function_call", "call_id": "1", **call},
        {"type": "function_call_output", "call_id": "1", "output": parts},
    ]
    llm.chat(messages, ONE)
    with client_of(llm) as client:
        client.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1})
        client.post("/v1/responses", json={"input": items, "max_output_tokens": 1})
    assert prompts == prompts[:1] * 3


def test_async_llm_takes_tokenization_kwargs(llm, model):
    async def ask(**keywords):
        async with AsyncLLM(model.folder, backend="cpu") as other:
            return await other.generate([5, 6, 7], ONE, **keywords) + await other.chat(
                [turn("user", "a")], ONE, **keywords
            )

    plain, chat = asyncio.run(ask(tokenization_kwargs={"truncate_prompt_tokens": 2}))
    [whole] = llm.chat([turn("user", "a")], ONE)
    assert (plain.prompt_token_ids, chat.prompt_token_ids) == ([6, 7], whole.prompt_token_ids[-2:])


@pytest.mark.parametrize("tools", [None, pytest.param([LAMP], marks=CI)])
def test_an_answer_leaves_out_the_tags_around_it(make_llm, tools):
    llm, text = make_llm(tool_call_parser="ernie45"), "\n<response>\nthe end\n</response>\n"
    arguments = [turn("user", "a")], say(text, enable_thinking=False, n=2)
    [result] = llm.chat(*arguments, tools=tools)
    assert [(output.text, output.answer) for output in result.outputs] == [(text, "the end")] * 2
    deltas = [output for one in llm.stream_chat(*arguments, tools=tools) for output in one.outputs]
    assert "".join(delta.answer for delta in deltas if delta.index) == "the end"


@CI
@pytest.mark.parametrize(("parallel", "count"), [(True, 2), (False, 1)])
def test_python_can_forbid_parallel_calls(llm, parallel, count):
    call = '<tool_call>\n{"name": "bell", "arguments": {}}\n</tool_call>'
    params = say(call * 2, enable_thinking=False, max_tokens=200)
    [result] = llm.chat(
        [turn("user", "a")], params, tools=[{"name": "bell"}], parallel_tool_calls=parallel
    )
    assert len(result.outputs[0].tool_calls) == count


def test_a_misspelled_chat_option_is_named(llm):
    with pytest.raises(TypeError, match="unexpected keyword argument 'tool'"):
        llm.stream_chat([turn("user", "a")], tool=[])


def test_a_prompt_may_hold_empty_multi_modal_data(llm):
    [result] = llm.generate({"prompt": "the", "multi_modal_data": {}}, ONE)
    assert result.prompt_token_ids == TOKENIZER.encode("the").ids
    with pytest.raises(InvalidRequestError, match="multi_modal_data: must be empty"):
        llm.generate({"prompt": "the", "multi_modal_data": {"image": 1}}, ONE)


def test_a_row_has_all_that_a_result_has_and_keeps_the_lines_own_answer(llm, model, cli, tmp_path):
    fields = {"enable_thinking": True, "logprobs": 0, "seed": 3, "max_tokens": 30}
    line = {"prompt": "a", "answer": "gold", "documents": ["own"], "guided_choice": ["Yes", "No"]}
    (tmp_path / "in").write_text(json.dumps(line | fields | {"reasoning_max_tokens": 3}))
    row = json.loads(cli("generate", "--input", "in", "--model", model.folder)[1])
    [result] = llm.chat([turn("user", "a")], ONE)
    assert row["output_answer"] in ("Yes", "No") and row["answer"] == "gold"
    assert row["output"].endswith("</think>" + row["output_answer"])
    assert (row["input_token_ids"], row["rendered_prompt"], row["weight_version"]) == (
        result.prompt_token_ids,
        result.prompt,
        "0",
    )
    drawn = zip(row["token_ids"], row["logprobs"], strict=True)
    total = sum(scores[str(token)]["logprob"] for token, scores in drawn)
    assert row["cumulative_logprob"] == pytest.approx(total)


def test_the_row_of_a_failed_reply_keeps_what_was_drawn(llm, model, cli, tmp_path):
    only_a = llm.get_tokenizer().encode("a", add_special_tokens=False)
    line = {"prompt": "a", "guided_regex": "ab", "allowed_token_ids": only_a}
    (tmp_path / "in").write_text(json.dumps(line))
    status, out, _ = cli("generate", "--input", "in", "--model", model.folder)
    row = json.loads(out)
    assert (status, row["output"], row["finish_reason"]) == (1, "a", "error") and row["error"]


def test_a_line_cannot_bring_a_template_in_its_variables(model, cli, tmp_path):
    line = {"prompt": "a", "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}
    (tmp_path / "in").write_text(json.dumps(line))
    row = json.loads(cli("generate", "--input", "in", "--model", model.folder)[1])
    assert row["error"] == "chat_template: is not run from a line; use --chat-template"
