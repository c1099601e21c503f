"""`conform --url` against our own server behind a layer that breaks it in one way."""

import itertools
import json
import random

import pytest

from conformance_tests.reports.format import read_report
from conformance_tests.reports.junit import to_junit
from conformance_tests.server.running import check_server
from conformance_tests.settings import Settings
from fd_backends import ConfigError


def tampering(on_request=lambda body: body, on_reply=lambda data: data):
    def wrap(app):
        async def broken(scope, receive, send):
            async def changed():
                if (message := await receive()).get("body"):
                    message["body"] = json.dumps(on_request(json.loads(message["body"]))).encode()
                return message

            async def sent(message):
                if "headers" in message:
                    message["headers"] = [
                        h for h in message["headers"] if h[0] != b"content-length"
                    ]
                await send(
                    message | ({"body": on_reply(message["body"])} if "body" in message else {})
                )

            await app(scope, changed, sent)

        return broken

    return wrap


def dropping(*keys):
    return tampering(lambda body: {key: value for key, value in body.items() if key not in keys})


def adding(when, **fields):
    return tampering(lambda body: body | fields if when in body else body)


REGEX = "guided_regex", "structured_outputs"
FLATTENED = {"logprobs_mode": "temperature_logprobs", "temperature": 2}
FAULTS = [
    ("guided[regex]", dropping(*REGEX), "ignored"),
    ("guided[regex]", dropping("structured_outputs"), "passed"),
    ("guided[regex]", adding("guided_regex", guided_regex="Zq+"), "wrong"),
    ("guided[json_object]", adding("response_format", unknown=1), "unsupported"),
    ("guided[json]", adding("guided_json", guided_json={"const": {"zq": 1}}), "wrong"),
    ("prompt_logprobs", dropping("prompt_logprobs"), "ignored"),
    ("prompt_logprobs", adding("prompt_logprobs", **FLATTENED), "wrong"),
    ("prompt_logprobs", tampering(on_reply=lambda data: data.replace(b"[null,", b"[")), "wrong"),
    ("echo", dropping("echo"), "ignored"),
    ("load", adding("logprobs", **FLATTENED), "wrong"),
    ("seeds", dropping("seed"), "ignored"),
    ("seeds", adding("seed", seed=1), "ignored"),
    ("observers", adding("logprobs", temperature=5, top_p=1), "wrong"),
    ("stream[chat]", dropping("stream"), "ignored"),
    ("stream[completions]", adding("stream", include_stop_str_in_output=True), "wrong"),
    ("stream[completions]", tampering(on_reply=lambda d: d.replace(b"choices", b"x")), "wrong"),
]  # fmt: skip


def check(server, model, name):
    settings = Settings(model=str(model.folder), dtypes=("float32",), checks=(f"server.{name}",))
    return check_server(server.url, None, settings)


@pytest.fixture
def short(make_llm):
    return make_llm(max_model_len=400)


@pytest.mark.parametrize(("name", "fault", "outcome"), FAULTS)
def test_a_fault_gets_its_own_verdict(serve, short, model, tmp_path, name, fault, outcome):
    report = check(serve(short, wrap=fault), model, name)
    assert [found.outcome for found in report.checks] == [outcome], report.to_json()
    assert ("<failure" in to_junit(report)) == (outcome in ("ignored", "wrong"))
    (path := tmp_path / "report.json").write_text(report.to_json())
    assert read_report(path) == report


def test_fastdeploys_known_ways_are_not_called_wrong(serve, short):
    """It samples a temperature of 0 at 1, and refuses logprobs that are off with a 500."""

    def as_fastdeploy(app):
        async def served(scope, receive, send):
            async def sent(message):
                await send(message | ({"status": 500} if message.get("status") == 400 else {}))

            await app(scope, receive, sent)

        return tampering(lambda body: body | {"temperature": body["temperature"] or 1})(served)

    server = serve(short, wrap=as_fastdeploy, max_logprobs=0)
    expected = {"prompt_logprobs": "unsupported", "observers": "unsupported", "load": "passed"}
    expected |= {"stream[completions]": "passed"}
    report = check_server(server.url, None, Settings(checks=tuple(f"server.{n}" for n in expected)))
    assert {c.name.removeprefix("server."): c.outcome for c in report.checks} == expected


def test_no_connection_is_used_twice(serve, short):
    callers = []

    def noting(app):
        async def served(scope, receive, send):
            callers.extend([scope["client"]] if scope["type"] == "http" else [])
            await app(scope, receive, send)

        return served

    server = serve(short, wrap=noting)
    assert check_server(server.url, None, Settings(checks=("server.stream[chat]",))).passed
    assert len(callers) > 5 and all(a != b for a, b in itertools.pairwise(callers))


def test_drift_is_measured_and_is_no_failure(serve, short):
    seeded = random.Random(0)

    def drifting(body):
        return body | {
            "logprobs_mode": "temperature_logprobs",
            "temperature": seeded.uniform(1, 1.1),
        }

    server = serve(short, wrap=tampering(drifting))
    [found] = check_server(server.url, None, Settings(checks=("server.load",))).checks
    drift = float(found.note.partition("drifted by up to ")[2].partition(",")[0])
    assert found.outcome == "passed" and 0.01 < drift < 3 and "no --model" in found.note


def test_a_wrong_key_is_a_problem_and_no_key_enters_the_report(serve, short):
    url, settings = serve(short, api_keys=("hush",)).url, Settings(checks=("server.seeds",))
    refused = check_server(url.replace("//", "//me:hush@"), None, settings)
    assert "HTTP 401" in refused.problem and not refused.passed
    passed = check_server(f"{url}/v1/", "hush", settings)
    assert passed.passed and "hush" not in passed.to_json() + refused.to_json()
    with pytest.raises(ConfigError, match="must look like"):
        check_server("127.0.0.1:8000", None, settings)
