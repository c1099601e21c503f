"""`generate --input` and `score --input`: what a line may hold, and jobs that are interrupted."""

import io
import json
import sys

import pytest

from conformance_tests.kit.models.recipes import RECURRENT_RECIPES
from conformance_tests.kit.models.tokenizer import TOKENIZER
from conformance_tests.kit.references import oracle
from fd_backends import GuidedDecodingParams, SamplingParams
from fd_backends.cli.jobs import running
from tests.server.conftest import running as serving

HELLO = [{"role": "user", "content": "hi"}]
BELL = {"type": "function", "function": {"name": "bell"}}


@pytest.fixture
def job(cli, model, tmp_path):
    """Writes these lines, if any, and runs a command over them."""

    def run(lines, *flags, command="generate"):
        if lines:
            (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
        limit = ("--max-tokens", 9) if command == "generate" else ()
        status, out, err = cli(command, "--input", "in", "--model", model.folder, *limit, *flags)
        return status, [json.loads(row) for row in out.split("\n")[:-1]], err

    return run


def batch_line(url, **body):
    return {"custom_id": url, "method": "POST", "url": url, "body": body}


@pytest.fixture
def interrupt_after(monkeypatch):
    """Has the next job meet Ctrl-C in the middle of the row after so many."""

    def arm(count):
        write, left = running.write_json, iter(range(count, -1, -1))

        def interrupted(value, file):
            if next(left, None) == 0:
                file.write(json.dumps(value, default=list)[:9])
                raise KeyboardInterrupt
            write(value, file)

        monkeypatch.setattr(running, "write_json", interrupted)

    return arm


MIXED = [
    {"prompt": "the " * 20, "id": "是"},
    {"prompt": 7},
    batch_line("/v1/chat/completions", messages=HELLO, tools=[BELL], tool_choice=BELL),
    {"prompt": "the " * 20, "n": 2, "logprobs": 1},
    {"messages": HELLO, "tools": [BELL], "tool_choice": BELL, "enable_thinking": False},
    batch_line("/v1/responses", input="the " * 20),
    batch_line("/v1/completions", prompt=["the " * 20] * 2),
]


@pytest.mark.parametrize("done", [1, 3, 6])
def test_a_resumed_job_gives_the_bytes_of_an_uninterrupted_one(
    job, tmp_path, interrupt_after, monkeypatch, done
):
    seeds = iter([11, 11, 12])  # No seed is given, so each run would draw its own.
    monkeypatch.setattr(running.random, "getrandbits", lambda bits: next(seeds))
    job(MIXED, "--output", "whole")
    interrupt_after(done)
    status, _, err = job(None, "--output", "out")
    assert status == 130 and f"interrupted after {done} of 7 lines; add --resume" in err
    status, _, err = job(None, "--output", "out", "--resume", "--max-num-seqs", 1)
    assert (tmp_path / "out").read_bytes() == (tmp_path / "whole").read_bytes()
    assert status == 1 and f"{done} of 7 lines are done already" in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out", "whole"]


def test_a_job_resumes_with_fewer_state_slots(job, tmp_path, interrupt_after, models):
    flags = "--model", models[RECURRENT_RECIPES["qwen3.5"]].folder, "--seed", 1
    job(["a", "b"], "--output", "whole", *flags)
    interrupt_after(1)
    job(None, "--output", "out", *flags)
    assert job(None, "--output", "out", "--resume", "--num-state-slots", 5, *flags)[0] == 0
    assert (tmp_path / "out").read_bytes() == (tmp_path / "whole").read_bytes()


def test_another_job_is_not_resumed(job, tmp_path, interrupt_after):
    interrupt_after(1)
    job(["a", "b"], "--output", "out")
    kept = (tmp_path / "out").read_bytes()
    err = job(None, "--output", "out", "--resume", "--temperature", 0)[2]
    assert "temperature was None, and is now 0.0" in err
    assert "row 1 of out is not a result" in job(["c", "b"], "--output", "out", "--resume")[2]
    assert (tmp_path / "out").read_bytes() == kept
    assert "needs a file as --output" in job(None, "--resume")[2]


def test_rows_that_only_look_alike_are_not_resumed(job):
    job([batch_line("/v1/completions", prompt="a")], "--output", "batch")
    err = job([batch_line("/v1/completions", prompt="b")], "--output", "batch", "--resume")[2]
    assert "is not a result of this input" in err
    job(["a"], "--output", "out", command="score")
    assert "is not a result of this input" in job(None, "--output", "out", "--resume")[2]
    assert "has finished" in job(None, "--output", "out", "--resume", command="score")[2]


def test_lines_that_the_released_command_scored_are_scored_alike(job, tmp_path):
    lines = [{"text": "the"}, {"text": "the", "messages": HELLO, "completion": "a"}]
    (tmp_path / "in").write_text("".join(f"\ufeff{json.dumps(line)}\n" for line in lines), "utf-8")
    status, [plain, other], _ = job(None, command="score")
    assert (status, other["token_ids"]) == (0, plain["token_ids"])


def test_a_line_may_set_the_servers_sampling_fields(job):
    line = {"prompt": "a", "allowed_token_ids": [5, 6], "bad_words_token_ids": [5], "logprobs": 0}
    _, [row], err = job([line | {"messages": None}])
    assert (row["token_ids"], err) == ([6] * 9, "")


def test_an_existing_output_is_set_aside(job, tmp_path):
    for old in "first", "second":
        (tmp_path / "out").write_text(old)
        status, _, err = job(["a"], "--output", "out", command="score")
    assert status == 0 and "out exists, and is now out.2" in err
    assert [(tmp_path / f"out.{number}").read_text() for number in (1, 2)] == ["first", "second"]
    done = (tmp_path / "out").read_bytes()
    assert job(None, "--output", "out", "--resume", command="score")[0] == 0
    assert job(None, "--output", "out", "--backend", "absent", command="score")[0] == 1
    assert (tmp_path / "out").read_bytes() == done and not (tmp_path / "out.3").exists()


def test_a_line_may_set_any_field(job, llm):
    own = {"n": 3, "seed": 2, "presence_penalty": 1.5, "entropy": True, "enable_thinking": False}
    guided = GuidedDecodingParams(choice=["yes", "no"])
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": 1}}}
    lines = [
        {"prompt": HELLO, "guided_choice": ["yes", "no"], "logit_bias": {"5": 3}, **own},
        {"prompt": "a", "structured_outputs": {"regex": "12"}, "enable_thinking": False},
        {"prompt": "a", "response_format": schema, "enable_thinking": False},
        {"prompt": "a", "guided_regex": "a", "guided_choice": ["a"]},
        {"prompt": "a", "guided_decoding": {"regx": "a"}},
        {"prompt": "a", "min_p": 3},
    ]
    _, [several, regex, const, *bad], _ = job(lines, "--choice", "other")
    [result] = llm.chat(HELLO, SamplingParams(guided_decoding=guided, logit_bias={5: 3}, **own))
    assert [(one["output"], one["entropy"]) for one in several["outputs"]] == [
        (output.text, output.entropy) for output in result.outputs
    ]
    assert (regex["output"], const["output"].strip()) == ("12", "1")
    assert [row["error"].partition(":")[0] for row in bad] == [
        "guided_choice",
        "guided_decoding",
        "min_p",
    ]


def test_a_batch_line_gets_the_servers_reply(job, llm):
    chat = {"messages": HELLO, "seed": 1, "n": 2, "max_completion_tokens": 5, "logprobs": True}
    lines = [
        batch_line("/v1/chat/completions", **chat),
        batch_line("/v1/completions", prompt=["a", "the"], seed=1, max_tokens=4, echo=True),
        batch_line("/v1/chat/completions", messages=HELLO, top_p=3),
    ]
    status, rows, err = job([*lines, batch_line("/v1/embeddings", input="a")])
    with serving(llm) as server:
        for line, row in zip(lines, rows, strict=False):
            served, own = server.http.post(line["url"], json=line["body"]), row["response"]
            assert (row["custom_id"], own["status_code"]) == (line["url"], served.status_code)
            key = "choices" if served.is_success else "error"
            assert own["body"][key] == served.json()[key] and bool(row["error"]) == served.is_error
    assert status == 1 and "line 3: top_p" in err and "line 4: url: must be one of" in err


def test_a_replaced_key_is_warned_of_once(job):
    _, rows, err = job([{"prompt": "a"}, *[{"prompt": "a", "output": "gold"}] * 2])
    assert err == "warning: results replace the input's 'output', first in line 2\n"
    assert rows[1]["output"] != "gold"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'"a"\n' * 9999 + b'"caf\xe9"', "is not UTF-8 text (first in line 10000)"),
        ('"a"\n"b"'.encode("utf-16"), "is not UTF-8"),
        ('"a"\n"b"'.encode("utf-16-le"), "is not UTF-8"),
        (b'[{"text": "a"}, {"text": "b"}]', "is one JSON array"),
        (b'\xef\xbb\xbf[\r\n "a",\r\n "b"\r\n]\r\n', "is one JSON array"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_another_kind_of_file_gets_one_message_and_nothing_runs(job, tmp_path, content, cause):
    (tmp_path / "in").write_bytes(content)
    status, _, err = job(None, "--output", "out", command="score")
    assert (status, err.count("\n")) == (1, 1) and cause in err and not (tmp_path / "out").exists()


def test_lines_of_token_ids_may_come_from_standard_input(cli, model, monkeypatch):
    for given, count in (b"[1, 2]", 1), (b"\xef\xbb\xbf[1, 2]\r\n[1, 2]\r\n", 2):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(given)))
        out = cli("score", "--input", "-", "--model", model.folder)[1]
        assert [json.loads(row)["token_ids"] for row in out.splitlines()] == [[1, 2]] * count


def test_only_a_completion_is_scored(job, model):
    chat = "<|turn|>user\nhi<|eot|><|turn|>assistant\n"
    answer = [{"role": "assistant", "content": "yes"}]
    cases = [
        ({"prompt": "a,", "completion": " the 是"}, "a,", " the 是"),
        ({"prompt": "a, ", "completion": "no"}, "a,", " no"),  # One token spans the joint.
        ({"prompt": HELLO, "completion": "yes"}, chat, "yes"),
        ({"prompt": HELLO, "completion": answer}, chat, "yes<|eot|>"),
    ]
    _, [*rows, empty], _ = job(
        [*(line for line, *_ in cases), {"prompt": "a", "completion": ""}], command="score"
    )
    for row, (_, before, scored) in zip(rows, cases, strict=True):
        start, ids = len(TOKENIZER.encode(before).ids), TOKENIZER.encode(before + scored).ids
        expected = oracle.log_softmax(model.logits(ids))[
            range(start - 1, len(ids) - 1), ids[start:]
        ]
        assert row["token_ids"] == ids[start:]
        assert row["logprobs"] == pytest.approx(expected, abs=1e-4)
        assert row["total_logprob"] == pytest.approx(expected.sum(), abs=1e-3)
    assert empty["error"].startswith("completion")
