import io
import json
import math
import os
import pty
import re
import subprocess
import sys
from importlib.metadata import version

import pytest

from conformance_tests.kit.models.tokenizer import TOKENIZER
from conformance_tests.kit.references import oracle
from fd_backends import SamplingParams
from fd_backends.tokenizer.files import load_tokenizer
from tests.levels import CI


def total_logprob(model, text):
    ids = TOKENIZER.encode(text).ids
    return pytest.approx(
        oracle.log_softmax(model.logits(ids))[range(len(ids) - 1), ids[1:]].sum(), abs=1e-3
    )


def test_list_shows_backends_and_why_a_plugin_is_missing(cli, install):
    install("broken", "raise ImportError('no [red]driver')")
    listing = json.loads(cli("list", "--json")[1])
    by_name = {backend["name"]: backend for backend in listing["backends"]}
    assert by_name["cpu"]["available"] and "pip install" in by_name["xpu"]["remedy"]
    assert listing["failures"] == [
        {"plugin": "broken (broken)", "cause": "ImportError: no [red]driver"}
    ]
    assert "ImportError: no [red]driver" in cli("list")[1]


def test_generate_applies_the_chat_template_unless_raw(cli, model):
    common = ("generate", "hi", "--model", model.folder, "--json", "--max-tokens", 2)
    assert json.loads(cli(*common)[1])["prompt"] == "<|turn|>user\nhi<|eot|><|turn|>assistant\n"
    assert json.loads(cli(*common, "--raw")[1])["prompt"] == "hi"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_generate_streams_the_reply_and_reports_rates_apart(cli, model, tmp_path, encoding):
    (tmp_path / "s.json").write_text('\n{\n"const": "是"\n}\n', encoding, newline="\r\n")
    status, out, err = cli(
        "generate",
        "<think></think>",
        "--raw",
        "--model",
        model.folder,
        "--json-schema",
        "s.json",
        "--prompt-logprobs",
    )
    assert (status, out) == (0, '"是"\n')
    assert "perplexity" in err and "tokens/s; finish_reason=stop" in err


def test_engine_flags_reach_the_engine(cli, model):
    flags = (
        "--model",
        model.folder,
        "--backend",
        "torch-cpu",
        "--dtype",
        "bfloat16",
        "--no-enable-prefix-caching",
    )
    work = ("--rounds", 1, "--sequences", 2, "--context", 4, "--new-tokens", 4, "--prefill", 8)
    result = json.loads(
        cli("bench", "--json", *flags, *work, "--hf-overrides", '{"rms_norm_eps": 0.1}')[1]
    )
    assert (result["backend"], result["dtype"]) == ("torch-cpu", "bfloat16")
    assert list(result["tokens_per_second"]) == [
        "Decode, 1 sequence",
        "Decode, 2 sequences",
        "Prefill, 8 tokens",
        "Prompt logprobs, 8 tokens",
    ]


def test_score_gives_the_reference_perplexity_and_shows_text_as_text(cli, model):
    text = "[bold]是\x1b[2J"
    result = json.loads(cli("score", text, "--json", "--model", model.folder)[1])
    assert result["total_logprob"] == total_logprob(model, text)
    assert result["perplexity"] == pytest.approx(
        math.exp(-result["total_logprob"] / (len(result["token_ids"]) - 1))
    )
    shown = cli("score", text, "--model", model.folder)[1]
    assert (
        shown.startswith(f"[b({result['logprobs'][1]:.2f})")
        and "\\x1b(" in shown
        and "\x1b" not in shown
    )


@pytest.mark.parametrize(("start", "newline"), [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n")])
def test_score_file_reports_bad_lines_by_number_and_keeps_the_rest(
    cli, model, tmp_path, start, newline
):
    lines = [
        '{"id": "a", "text": "hello\u2028是"}'.encode(),
        b"",
        b"{oops",
        b'{"text": ""}',
        b'{"prompt_token_ids": [1, 999]}',
        b'{"text": "\\ud800"}',
        b'{"label": 1}',
        b"[" * 5000,
        b'"bare text"',
    ]
    (tmp_path / "in.jsonl").write_bytes(start + newline.join(lines))
    status, _, err = cli(
        "score",
        "--input",
        "in.jsonl",
        "--output",
        "out.jsonl",
        "--model",
        model.folder,
        "--max-num-seqs",
        1,
    )
    results = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert status == 1 and [result["line"] for result in results] == [1, 3, 4, 5, 6, 7, 8, 9]
    assert (results[0]["id"], results[0]["total_logprob"]) == (
        "a",
        total_logprob(model, "hello\u2028是"),
    )
    assert results[-1]["total_logprob"] == total_logprob(model, "bare text")
    causes = [
        "not JSON",
        "is empty",
        "not 999",
        "not valid Unicode",
        "exactly one of the keys",
        "nested deeper",
    ]
    for number, (cause, line) in enumerate(zip(causes, err.splitlines(), strict=True), start=3):
        assert line.startswith(f"line {number}: ") and cause in line


def test_score_never_overwrites_its_input(cli, model, tmp_path):
    (tmp_path / "in.jsonl").write_text('"kept"')
    assert (
        cli("score", "--input", "in.jsonl", "--output", "./in.jsonl", "--model", model.folder)[0]
        == 1
    )
    assert (tmp_path / "in.jsonl").read_text() == '"kept"'


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", ""], "prompt: must be a string that is not empty"),
        (["generate", "x" * 99, "--max-model-len", 50], "max_model_len=50"),
        (["generate", "x", "--backend", "tpu"], "there is no backend 'tpu'"),
        (["generate", "x", "--regex", "(", "--choice", "a"], "exactly one"),
        (["generate", "x", "--regex", "("], "unclosed group"),
        (["generate", "x", "--json-schema", "absent.json"], "absent.json"),
        (["generate", "x", "--temperature", "nan"], "temperature"),
        (["generate", "x", "--model", "./absent"], "./absent is not a folder"),
        (["score", "x", "--model", "not a name!"], "neither a folder nor a model"),
        (["score"], "either TEXT or --input"),
        (["score", "x", "--replicas", 2], "need --input"),
        (["generate", "x", "--backend", "numpy", "--deterministic"], "'deterministic'"),
        (["serve", "--replicas", 2, "--metrics-port", 9], "only one of the replicas"),
        (["serve", "--replicas", 2, "--seed", 1], "repeat each other"),
        (["serve", "--ray-address", "local"], "leave --ray-address out"),
        (["serve", "--ray-address", "auto"], "name the cluster's backend"),
        (["score", "x", "--hf-overrides", "{"], "--hf-overrides"),
    ],
)
def test_mistake_is_one_line_and_a_failure(cli, model, arguments, cause):
    status, out, err = cli(arguments[0], "--model", model.folder, *arguments[1:])
    assert (status, out) == (1, "")
    assert err.startswith("error: ") and cause in err and err.count("\n") == 1


@CI
def test_output_is_utf_8_and_a_retried_line_loses_its_old_error(model, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"text": "\\u662fa", "error": "old"}')
    command = [
        sys.executable,
        "-m",
        "fd_backends",
        "score",
        "--input",
        tmp_path / "in.jsonl",
        "--model",
        model.folder,
    ]
    result = json.loads(
        subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    )
    assert result["text"] == "是a" and "error" not in result


@CI
def test_no_network_is_one_line(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    run = subprocess.run(
        [sys.executable, "-m", "fd_backends", "generate", "x"],
        env=offline,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 1 and run.stderr.count("\n") == 1
    assert "cannot be fetched from the hub" in run.stderr


@CI
def test_terminal_gets_progress_bars_and_colours(model):
    reader, writer = pty.openpty()
    command = [sys.executable, "-m", "fd_backends", "score", "hello", "--model", model.folder]
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {
        "TERM": "xterm"
    }
    with (
        subprocess.Popen(command, stdout=writer, stderr=writer, env=environment),
        open(reader, "rb", 0) as screen,
    ):
        os.close(writer)
        shown = b""
        while b"perplexity" not in shown:
            shown += screen.read(4096)
    assert b"Loading weights" in shown and b"\x1b[37;41m" in shown


def test_generate_file_answers_each_kind_of_line_as_the_library_does(cli, model, llm, tmp_path):
    turns = [{"role": "user", "content": "hi"}]
    rows = [{"prompt": "hi", "id": "a"}, {"messages": turns}, {"prompt_token_ids": [1, 2]}, {}]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, rows)))
    usual = "generate", "--input", "in", "--model", model.folder, "--max-tokens", 9
    status, out, err = cli(*usual, "--temperature", 0)
    *good, bad = map(json.loads, out.split("\n")[:-1])
    params = SamplingParams(max_tokens=9, temperature=0)
    expected = [*llm.chat([turns, turns], params), *llm.generate([1, 2], params)]
    assert [(row["output"], row["token_ids"]) for row in good] == [
        (result.outputs[0].text, result.outputs[0].token_ids) for result in expected
    ]
    assert (status, good[0]["id"], bad["line"]) == (1, "a", 4) and "line 4: it needs" in err
    seeded = cli(*usual, "--seed", 1)[1]
    assert seeded == cli(*usual, "--seed", 1, "--max-num-seqs", 1)[1] != cli(*usual, "--seed", 2)[1]
    assert len({json.loads(line)["output"] for line in seeded.split("\n")[:2]}) == 2
    (tmp_path / "in").write_text("\n\n".join(map(json.dumps, rows)), "utf-8-sig", newline="\r\n")
    spaced = cli(*usual, "--seed", 1)[1]
    assert re.sub(r'"line": \d', "", spaced) == re.sub(r'"line": \d', "", seeded)


def test_a_line_may_set_its_own_sampling(cli, model, llm, tmp_path):
    own = {"max_tokens": 5, "temperature": 2, "seed": 3}
    rows = [{"prompt": "a", **own}, {"prompt": "a", "top_p": 7}]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, rows)))
    out = cli("generate", "--input", "in", "--raw", "--model", model.folder, "--temperature", 0)[1]
    good, bad = map(json.loads, out.split("\n")[:-1])
    assert good["token_ids"] == llm.generate("a", SamplingParams(**own))[0].outputs[0].token_ids
    assert bad["error"].startswith("top_p")


@pytest.mark.parametrize("key", ["messages", "prompt_token_ids"])
def test_a_line_that_cannot_take_the_system_message_says_so(cli, model, tmp_path, key):
    value = [{"role": "user", "content": "hi"}] if key == "messages" else [1, 2]
    (tmp_path / "in").write_text(f'{json.dumps({key: value})}\n{{"prompt": "hi"}}')
    usual = "generate", "--input", "in", "--model", model.folder, "--max-tokens", 2
    status, out, _ = cli(*usual, "--system", "Be brief.")
    bad, good = map(json.loads, out.split("\n")[:-1])
    assert status == 1 and bad.get("error", "").startswith("--system") and "output" in good


def test_version(cli):
    assert cli("--version")[:2] == (0, f"fd-backends {version('fd-backends')}\n")


@pytest.mark.parametrize("stride", [None, 1, 14])
def test_a_long_file_is_scored_in_windows(cli, either_model, tmp_path, stride):
    text = "the 是 and\nyes, no. " * 4
    (tmp_path / "story.txt").write_text(text, "utf-8-sig", newline="\r\n")
    flags = ["--model", either_model.folder, "--max-model-len", 16] + ["--stride", stride] * bool(
        stride
    )
    result = json.loads(cli("score", "--file", "story.txt", "--json", *flags)[1])
    tokenizer = load_tokenizer(either_model.folder)
    ids, opening = tokenizer.encode(text), tokenizer.encode("")
    room, expected = 16 - len(opening), []
    step = stride or room // 2
    for at in range(1, len(ids)):
        end = min(len(ids), 16 + step * max(0, (at - 16) // step + 1))
        seen = ids[:at] if at < 16 else opening + ids[end - room : at]
        expected.append(oracle.log_softmax(either_model.logits(seen)[-1])[ids[at]])
    assert (result["token_ids"], result["logprobs"][1:]) == (ids, pytest.approx(expected, abs=1e-4))
    assert f"in {result['windows']} windows" in cli("score", "--file", "story.txt", *flags)[1]


@pytest.mark.parametrize("command", ["score", "generate"])
def test_a_dash_reads_standard_input_and_a_files_name_is_warned_of(
    cli, model, tmp_path, monkeypatch, command
):
    flags = "--json", "--model", model.folder, "--seed", 1
    (tmp_path / "story.txt").write_text("the")
    _, expected, err = cli(command, "story.txt", *flags)
    assert err.startswith("warning: ") and "names a file" in err
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfstory.txt")))
    assert cli(command, "-", *flags) == (0, expected, "")


def test_a_chat_remembers_its_turns_and_reuses_their_cache(cli, model, llm, monkeypatch):
    said = ["the " * 20, "", "x" * 999, "and", "/reset", "and", "/exit", "never"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(said)))
    flags = "--max-tokens", 5, "--temperature", 0, "--max-model-len", 200, "--system", "Be brief."
    status, out, err = cli("chat", "--model", model.folder, *flags)

    def reply(*texts):
        roles = ["system", "user", "assistant", "user"]
        turns = [
            {"role": r, "content": t} for r, t in zip(roles, ["Be brief.", *texts], strict=False)
        ]
        return llm.chat(turns, SamplingParams(max_tokens=5, temperature=0))[0].outputs[0].text

    first = reply(said[0])
    assert out == f"{first}\n{reply(said[0], first, 'and')}\n{reply('and')}\n"
    _, refused, second, _ = err.splitlines()
    assert status == 1 and "/reset starts again" in refused and "(64 cached)" in second


STEERING = "\x1b]0;title\x07\x9b2J"


@pytest.mark.parametrize(
    "arguments",
    [[f"--{STEERING}"], ["list", STEERING], ["serve", f"--{STEERING}"], ["report", STEERING]],
)
def test_a_usage_error_quotes_no_control_character(cli, arguments):
    status, output, errors = cli(*arguments)
    assert status and "title" in errors and (output + errors).replace("\n", "").isprintable()


def test_logs_warnings_tracebacks_and_json_hold_no_control_character():
    code = f"""
import logging, sys, threading, warnings
from fd_backends.cli import app, terminal

@app.app.command()
def fail():
    logging.getLogger("a").error("%s\\nINFO: forged", text := {STEERING!r}, exc_info=OSError(text))
    warnings.warn(text)
    terminal.write_json(text)
    def crash():
        raise RuntimeError(text)
    (thread := threading.Thread(target=crash)).start()
    thread.join()
    crash()

app.main()
"""
    ended = subprocess.run([sys.executable, "-c", code, "fail"], capture_output=True, text=True)
    assert json.loads(ended.stdout) == STEERING
    assert ended.stderr.count(r"\x1b]0;title\x07\x9b2J") == 5 and "\nINFO" not in ended.stderr
    assert (ended.stdout + ended.stderr).replace("\n", "").isprintable()
