"""A job never destroys or mixes data, and holds only a bounded part of its input."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from fd_backends import LLM
from fd_backends.cli.jobs import input_file, running, task
from fd_backends.engine.lifecycle.model_files import ModelFiles

STORED = Path(__file__).parent / "stored"
FILES = ("--input", "in.jsonl", "--output", "out.jsonl")


@pytest.fixture
def job(cli, model, tmp_path):
    """Runs the stored job's command, on its input and a copy of the model."""
    shutil.copytree(model.folder, tmp_path / "model")
    shutil.copy(STORED / "in.jsonl", tmp_path)

    def run(*flags, files=FILES, model="model"):
        usual = "--model", model, "--backend", "cpu", "--max-tokens", 4
        status, _, err = cli("generate", *files, *usual, *flags)
        return status, err

    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def after_first_row(monkeypatch):
    """Has the next job call a function once it has written a row."""

    def arm(action):
        write = running.write_json

        def once(value, file):
            monkeypatch.setattr(running, "write_json", write)
            write(value, file)
            action()

        monkeypatch.setattr(running, "write_json", once)

    return arm


def interrupt():
    raise KeyboardInterrupt


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def retrain(path):
    """Changes one value, and keeps the file's size and time."""
    before, weights = path.stat(), load_file(path)
    weights[max(weights)].flat[-1] += 1
    save_file(weights, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_adapter(adapter, model):
    adapter.mkdir()
    module = "model.layers.0.self_attn.o_proj"
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": [module]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    rows, columns = load_file(model.folder / "model.safetensors")[f"{module}.weight"].shape
    factors = {"A": np.ones((1, columns), np.float32), "B": np.ones((rows, 1), np.float32)}
    save_file(
        {f"base_model.model.{module}.lora_{side}.weight": one for side, one in factors.items()},
        adapter / "adapter_model.safetensors",
    )


def test_a_job_that_the_release_began_is_resumed(job, out, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    seed = json.loads((STORED / "out.jsonl.resume").read_text())["seed"]
    status, err = job("--resume")
    assert status == 0 and "3 of 6 lines are done already" in err
    assert out.read_bytes().startswith((STORED / "out.jsonl").read_bytes())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(running.random, "getrandbits", lambda bits: seed)
        job(files=("--input", "in.jsonl", "--output", "whole"))
    stored_keys = "id", "line", "output", "token_ids", "finish_reason"
    resumed, whole = (
        [[row[key] for key in stored_keys] for row in map(json.loads, data.splitlines())]
        for data in (out.read_bytes(), (tmp_path / "whole").read_bytes())
    )
    assert resumed == whole and len(whole) == 6


@pytest.mark.parametrize("foreign", ['{"accuracy": 0.9}', "{", '{"id": 0, "text": "the "', "a\n"])
def test_resume_leaves_a_foreign_file_alone(job, out, tmp_path, foreign):
    out.write_text(foreign)
    before = contents(tmp_path)
    status, err = job("--resume")
    assert status == 1 and "is not a result of this input" in err
    assert contents(tmp_path) == before


def test_resume_cuts_off_only_the_start_of_the_next_row(job, out, after_first_row):
    after_first_row(interrupt)
    job()
    out.write_bytes(kept := out.read_bytes() + b'{"note": "mine"}')
    assert "row 2 of out.jsonl is not a result" in job("--resume")[1]
    assert out.read_bytes() == kept


def test_a_foreign_file_with_the_name_of_the_notes_is_left_alone(job, tmp_path):
    (tmp_path / "out.jsonl.resume").write_text("mine")
    before = contents(tmp_path)
    assert job()[0] == 1 and contents(tmp_path) == before


@pytest.mark.parametrize("folder", ["/dev/fd", "/proc/self/fd"])
def test_a_stream_that_leads_to_a_file_is_appended_to(job, out, folder):
    out.write_text("earlier\n")
    with out.open("a") as held:
        job(files=("--input", "in.jsonl", "--output", f"{folder}/{held.fileno()}"))
    first, *rows = out.read_bytes().splitlines()
    assert (first, len(rows)) == (b"earlier", 6)


@pytest.mark.parametrize("flags", [(), ("--resume",)])
@pytest.mark.parametrize("name", ["out.jsonl", "link"])
def test_a_second_job_on_one_output_is_refused(job, out, after_first_row, flags, name):
    out.with_name("link").symlink_to(out)
    second = []
    after_first_row(lambda: second.extend(job(*flags, files=(*FILES[:3], name))))
    assert job()[0] == 0
    assert second[0] == 1 and "another job is writing" in second[1]
    assert [json.loads(row)["id"] for row in out.read_bytes().splitlines()] == [*range(6)]


@pytest.mark.parametrize("change", [Path.unlink, lambda path: path.write_text("")])
def test_a_job_whose_output_is_taken_away_fails(job, out, after_first_row, change):
    after_first_row(lambda: change(out))
    status, err = job()
    assert status == 1 and "another program has changed" in err


def test_a_finished_job_is_not_extended(job, tmp_path):
    job()
    with (tmp_path / "in.jsonl").open("a") as file:
        file.write('"one more"\n')
    before = contents(tmp_path)
    status, err = job("--resume", "--temperature", 0)
    assert status == 1 and "out.jsonl.resume" in err and contents(tmp_path) == before


@pytest.mark.parametrize(
    ("option", "name"),
    [
        ("model", "model.safetensors"),
        ("model", "config.json"),
        ("model", "tokenizer.json"),
        ("tokenizer", "tokenizer_config.json"),
        ("lora_adapter", "adapter_model.safetensors"),
        ("lora_adapter", "adapter_config.json"),
    ],
)
def test_resume_refuses_files_that_have_changed(
    job, model, tmp_path, after_first_row, option, name
):
    shutil.copytree(model.folder, tmp_path / "tokenizer")
    write_adapter(tmp_path / "lora_adapter", model)
    flags = () if option == "model" else (f"--{option.replace('_', '-')}", option)
    after_first_row(interrupt)
    assert job(*flags)[0] == 130 and len((tmp_path / "out.jsonl").read_text().splitlines()) == 1
    path, before = tmp_path / option / name, contents(tmp_path)
    retrain(path) if name.endswith("tensors") else path.write_bytes(path.read_bytes() + b" ")
    status, err = job(*flags, "--resume")
    assert status == 1 and f"the files of {option} have changed" in err
    assert contents(tmp_path) == before


def test_a_fresh_copy_of_the_same_model_is_resumed(job, model, tmp_path, after_first_row):
    after_first_row(interrupt)
    job()
    shutil.copytree(model.folder, tmp_path / "model", dirs_exist_ok=True, copy_function=shutil.copy)
    (tmp_path / "model" / "trainer_state.json").write_text("{}")
    assert job("--resume", "--block-size", 32)[0] == 0


def test_a_hub_model_is_resumed_only_at_its_commit(
    job, model, tmp_path, after_first_row, monkeypatch
):
    old, new = "a" * 40, "b" * 40
    for commit in old, new:
        shutil.copytree(model.folder, tmp_path / commit)
    branch = [old]
    monkeypatch.setattr(
        ModelFiles, "_download", lambda self, *_, **__: tmp_path / (self._revision or branch[-1])
    )
    after_first_row(interrupt)
    job(model="owner/tiny")
    branch.append(new)
    status, err = job("--resume", model="owner/tiny")
    assert status == 1 and f"was at commit {old}" in err
    assert job("--resume", "--revision", old, model="owner/tiny")[0] == 0


def test_a_hub_adapter_is_resumed_only_while_it_is_the_same(
    job, model, tmp_path, after_first_row, monkeypatch
):
    old, new = tmp_path / ("a" * 40), tmp_path / ("b" * 40)
    for commit in old, new:
        write_adapter(commit, model)
    retrain(new / "adapter_model.safetensors")
    branch = [old]
    monkeypatch.setattr(ModelFiles, "_download", lambda *_, **__: branch[-1])
    after_first_row(interrupt)
    job(*(flags := ("--lora-adapter", "owner/adapter")))
    branch.append(new)
    status, err = job(*flags, "--resume")
    assert status == 1 and "the files of lora_adapter have changed" in err
    branch.pop()
    assert job(*flags, "--resume")[0] == 0


def test_a_servers_later_replica_refuses_other_weights(cli, model, tmp_path, monkeypatch):
    folder, started = shutil.copytree(model.folder, tmp_path / "model"), []

    def replicated(workers, create_app, *_, **__):
        for _ in range(2):
            with LLM(folder, backend="cpu") as llm:
                started.append(create_app(llm.engine))
            retrain(folder / "model.safetensors")
        pytest.fail("the second replica started")

    monkeypatch.setattr(running.Load, "on_ray", lambda load: contextlib.nullcontext())
    monkeypatch.setattr("fd_backends.cluster.replicas.replicated", replicated)
    status, _, err = cli("serve", "model", "--replicas", 2)
    assert (status, len(started)) == (1, 1) and "another version" in err


def test_weights_that_are_replaced_as_the_job_starts_give_no_row(job, out, tmp_path, monkeypatch):
    load = running.Load.__call__

    def late(self):
        weights = shutil.copy(tmp_path / "model" / "model.safetensors", tmp_path / "new")
        retrain(weights)
        weights.replace(tmp_path / "model" / "model.safetensors")
        return load(self)

    monkeypatch.setattr(running.Load, "__call__", late)
    status, err = job()
    assert status == 1 and "changed while the job" in err and not out.exists()


@pytest.mark.parametrize("edit", [lambda text: text[:2000], str.upper, lambda text: text * 2])
def test_a_job_whose_input_changes_fails_and_can_be_resumed(
    job, out, tmp_path, after_first_row, edit
):
    text = "".join(json.dumps({"id": n, "text": "a", "pad": "x" * 2000}) + "\n" for n in range(12))
    (source := tmp_path / "in.jsonl").write_text(text)
    after_first_row(lambda: source.write_text(edit(text)))
    status, err = job("--max-num-seqs", 1)
    assert status == 1 and "in.jsonl: has changed" in err
    source.write_text(text)
    assert job("--resume")[0] == 0
    assert [json.loads(row)["id"] for row in out.read_bytes().splitlines()] == [*range(12)]


def test_large_lines_are_read_only_a_few_at_a_time(job, tmp_path, after_first_row, monkeypatch):
    (tmp_path / "in.jsonl").write_text((json.dumps({"text": "a", "pad": [[]] * 500}) + "\n") * 9)
    monkeypatch.setattr(task, "MAX_WINDOW_BYTES", 150_000)
    parse, parsed = input_file.Line.parse, []
    monkeypatch.setattr(input_file.Line, "parse", lambda line: parsed.append(1) or parse(line))
    after_first_row(lambda: parsed.append("row"))
    assert job()[0] == 0
    assert parsed.index("row") == 2 and len(parsed) == 10


def test_lines_of_many_samples_are_read_only_a_few_at_a_time(
    job, out, tmp_path, after_first_row, monkeypatch
):
    (tmp_path / "in.jsonl").write_text((json.dumps({"text": "a", "n": 4}) + "\n") * 6)
    parse, parsed = input_file.Line.parse, []
    monkeypatch.setattr(input_file.Line, "parse", lambda line: parsed.append(1) or parse(line))
    after_first_row(lambda: parsed.append("row"))
    assert job("--max-num-seqs", 2)[0] == 0
    assert parsed.index("row") == 2
    assert [len(json.loads(row)["outputs"]) for row in out.read_bytes().splitlines()] == [4] * 6


def test_each_line_is_held_to_the_stated_limits(job, out, tmp_path, monkeypatch):
    monkeypatch.setattr(input_file, "LONGEST_LINE", 60)
    monkeypatch.setattr(input_file, "MAX_VALUES", 9)
    lines = ['"a"'.rjust(60), '"a"'.rjust(61), '"a"'.rjust(200), str([1] * 10), str([1] * 9)]
    (tmp_path / "in.jsonl").write_text("\n".join([*lines, json.dumps('\\",[{' * 5)]) + "\n")
    job()
    too_long, too_many = "it is longer than 60 characters", "it holds more than 9 keys and values"
    errors = [json.loads(row).get("error") for row in out.read_bytes().splitlines()]
    assert errors == [None, too_long, too_long, too_many, None, None]
