"""What the request models accept and refuse, and the OpenAPI document that is made from them."""

import jsonschema
import pytest
from pydantic import ValidationError

from fd_backends import InvalidRequestError
from fd_backends.server.protocol.base import validate
from fd_backends.server.protocol.generation import ChatCompletionRequest, CompletionRequest
from fd_backends.server.protocol.rollouts import SleepRequest
from fd_backends.server.protocol.tokenizing import DetokenizeRequest, TokenizeRequest

USER = {"role": "user", "content": "the"}
MANY = 100_000


def short(value):
    return f"{value!s:.60}"


def user(**fields):
    return {"messages": [USER | fields]}


@pytest.mark.parametrize(
    "fields",
    [
        {"unknown": None, "other": [], "third": {}, "temperature": [], "stream": None},
        {"use_beam_search": 0, "length_penalty": 1.0, "priority": {}, "modalities": ["text"]},
        {"model": 5, "user": [1], "store": "yes", "metadata": 0.5},
        {"best_of": 1.0, "top_logprobs": False, "seed": 1, "chat_template": ""},
        {"max_tokens": "overridden", "max_completion_tokens": 8},
        {"response_format": {"type": "text", "json_schema": {}}},
        {"structured_outputs": {"_backend": "x", "json_object": False}},
        user(content=[{"text": "the", "refusal": 5, "cache_control": {"type": "ephemeral"}}]),
        user(content=[{"type": "refusal", "refusal": "the", "text": 5}]),
        user(name=7, type="text", parsed=[1], completion_tokens=3, audio={}),
    ],
    ids=short,
)
def test_a_field_that_does_nothing_leaves_a_chat_unchanged(tiny, fields):
    assert tiny.chat(**fields).json()["choices"] == tiny.chat().json()["choices"]


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": False, "suffix": "", "parallel_tool_calls": "any", "messages": {}},
        {"prompt": {"is": "not read"}, "prompt_token_ids": [[5, 6]]},
    ],
    ids=short,
)
def test_a_field_that_does_nothing_leaves_a_completion_unchanged(tiny, fields):
    reply = tiny.complete(**{"prompt": [5, 6]} | fields).json()
    assert reply["choices"] == tiny.complete([5, 6]).json()["choices"]


def test_a_replayed_tool_call_may_hold_unknown_fields():
    call = {"index": 0, "type": 1, "function": {"name": "f", "parsed_arguments": {"x": 1}}}
    [message] = validate(ChatCompletionRequest, user(tool_calls=[call])).messages
    assert message.tool_calls[0].function.name == "f"


@pytest.mark.parametrize(
    ("model", "body", "message"),
    [
        (CompletionRequest, {"n": "1"}, "n: must be an integer, not '1'"),
        (CompletionRequest, {"n": True}, "n: must be an integer, not True"),
        (CompletionRequest, {"n": 1.0}, "n: must be an integer, not 1.0"),
        (CompletionRequest, {"n": 257}, "n: must be at most 256, not 257"),
        (CompletionRequest, {"top_p": True}, "top_p: must be a number, not True"),
        (CompletionRequest, {"echo": 1}, "echo: must be true or false, not 1"),
        (CompletionRequest, {"logprobs": True}, "logprobs: must be an integer, not True"),
        (CompletionRequest, {"stop": 1}, "stop: must be a string or a list of strings, not 1"),
        (CompletionRequest, {"priority": 1}, "priority: must be 0 on this server, not 1"),
        (CompletionRequest, {"suffix": "a"}, "suffix: is not supported by this server"),
        (CompletionRequest, {"x" * 200: 0}, f"{'x' * 100}: is not supported by this server"),
        (CompletionRequest, [1], "the body: must be a JSON object, not [1]"),
        (DetokenizeRequest, {"tokens": [1, True]}, "tokens: entry 1 must be an integer, not True"),
        (ChatCompletionRequest, {"messages": [1]}, "messages[0]: must be a JSON object, not 1"),
        (ChatCompletionRequest, user(content=1), "messages[0].content: must be a string, not 1"),
        (ChatCompletionRequest, user(role=None), "messages[0].role: is missing or empty"),
        (
            ChatCompletionRequest,
            user(content=[{"type": "text"}]),
            "messages[0].content[0].text: is missing or empty",
        ),
        (
            ChatCompletionRequest,
            {"messages": [USER] * (MANY + 1)},
            "messages: has 100,001 entries, and the limit is 100,000",
        ),
        (
            ChatCompletionRequest,
            {"prompt_token_ids": [1], "add_generation_prompt": True},
            "add_generation_prompt: needs messages",
        ),
        (
            ChatCompletionRequest,
            {"response_format": {"type": "json_object", "json_schema": {"schema": {}}}},
            "response_format.json_schema: needs the type json_schema",
        ),
        (
            ChatCompletionRequest,
            {"response_format": {"type": "json_schema"}},
            "response_format.json_schema: is missing or empty",
        ),
        (TokenizeRequest, user() | {"prompt": "a"}, "prompt: cannot be combined with messages"),
        (TokenizeRequest, {"prompt": "a", "tool_choice": "none"}, "tool_choice: needs messages"),
        (SleepRequest, {"level": True}, "level: must be '0', '1' or '2', not 'True'"),
    ],
    ids=short,
)
def test_a_refusal_names_the_field_and_what_it_must_be(model, body, message):
    with pytest.raises(InvalidRequestError) as refusal:
        validate(model, body)
    assert str(refusal.value) == message


@pytest.mark.parametrize(
    ("model", "body"),
    [
        (CompletionRequest, {"prompt": [[None] * MANY] * 3}),
        (CompletionRequest, {"stop": [1] * MANY}),
        (CompletionRequest, {"stop_token_ids": ["a"] * MANY}),
        (CompletionRequest, {"guided_choice": [1] * MANY}),
        (CompletionRequest, {"logit_bias": {f"a{n}": "b" for n in range(MANY)}}),
        (CompletionRequest, {f"unknown{n}": 1 for n in range(MANY)}),
        (ChatCompletionRequest, {"messages": [1] * MANY}),
        (ChatCompletionRequest, {"tools": [1] * 500}),
        (ChatCompletionRequest, user(content=[1] * MANY)),
        (ChatCompletionRequest, user(tool_calls=[1] * 4000)),
    ],
    ids=short,
)
def test_many_bad_entries_make_one_error(model, body):
    with pytest.raises(ValidationError) as refusal:
        model.model_validate(body)
    assert refusal.value.error_count() == 1


@pytest.fixture
def keyed(serve, tmp_path):
    server = serve(api_keys=("k",), weights_dir=tmp_path)
    server.http.headers["authorization"] = "Bearer k"
    return server


def schema_in(document, part):
    """A validator for the JSON of a request body or of a response."""
    schema = part["content"]["application/json"]["schema"]
    return jsonschema.Draft202012Validator(schema | {"components": document["components"]})


def test_the_document_describes_every_body_and_every_field(keyed):
    document = keyed.http.get("/openapi.json").json()
    posts = {path: item["post"] for path, item in document["paths"].items() if "post" in item}
    assert [path for path, post in posts.items() if "requestBody" not in post] == ["/ping"]
    for name, schema in document["components"]["schemas"].items():
        jsonschema.Draft202012Validator.check_schema(schema)
        bare = [key for key, field in schema["properties"].items() if "description" not in field]
        assert (name, bare) == (name, [])
    chat = posts["/v1/chat/completions"]
    request = schema_in(document, chat["requestBody"])
    assert request.is_valid(user(content=[{"text": "a"}]) | {"logit_bias": {"1": 2}, "stop": "a"})
    assert not any(map(request.is_valid, [user(role="x"), user() | {"n": "1"}, {"unknown": 1}]))
    schema_in(document, chat["responses"]["4XX"]).validate(keyed.chat(n=0).json())


def test_the_document_asks_for_a_key_only_where_the_server_does(keyed, tiny):
    document = keyed.http.get("/openapi.json").json()
    assert document["components"]["securitySchemes"]["HTTPBearer"]["scheme"] == "bearer"
    paths = document["paths"]
    open_ = {path for path in paths for route in paths[path].values() if "security" not in route}
    assert open_ == {"/health", "/ping", "/metrics"}
    assert keyed.http.get("/openapi.json", headers={"authorization": ""}).status_code == 401
    without_keys = tiny.http.get("/openapi.json").text
    assert "HTTPBearer" not in without_keys and "UpdateWeightsRequest" not in without_keys


def test_no_page_that_loads_scripts_is_served(tiny):
    assert [tiny.http.get(page).status_code for page in ("/docs", "/redoc")] == [404, 404]
