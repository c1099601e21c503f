"""The stages of `python -m benchmarks.gpu`: their order, their results and their processes.

`.ci/check-offline-kit` runs the stages' own code, emulated.
"""

import json
import math
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from benchmarks.gpu import __main__ as script
from benchmarks.gpu import conformance, processes, stages, tile_sweep
from benchmarks.gpu.results import Results
from benchmarks.gpu.workloads import REHEARSAL
from conformance_tests.reports.format import Check, Report, read_report
from fd_backends.contract import ConfigError
from fd_backends_gpu.attention import Attention
from tests.conftest import ROOT

MADE_UP = {"emulated": False, "device": "a made-up chip"}
# It leaves two grandchildren, which ignore SIGTERM: one in its group, and one in a new session.
FAMILY = """
import os, pathlib, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
pids = [subprocess.Popen(["sleep", "600"], start_new_session=new).pid for new in (False, True)]
signal.signal(signal.SIGTERM, lambda *_: sys.exit(pathlib.Path(sys.argv[1], "asked").touch()))
pathlib.Path(sys.argv[1], "draft").write_text(" ".join(map(str, [os.getpid(), *pids])))
os.rename(sys.argv[1] + "/draft", sys.argv[1] + "/pids")
time.sleep(600)
"""


def wait_for(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("it never happened")


def survivors(folder):
    pids = map(int, (folder / "pids").read_text().split())
    return [p for p in pids if psutil.pid_exists(p) and psutil.Process(p).status() != "zombie"]


@pytest.fixture
def results(tmp_path):
    (made := Results(tmp_path)).begin(MADE_UP)
    return made


def test_commands_give_their_status_or_none_if_late():
    assert processes.run_until([["true"], ["false"]], math.inf) == [0, 1]
    assert processes.run_until([["sleep", "600"]], 0) == [None]


def test_a_late_command_is_asked_to_end_and_only_its_own_descendants_are_killed(tmp_path):
    class OnceStarted(float):
        """A deadline that passes when the family is complete."""

        def __gt__(self, now):
            return not (tmp_path / "pids").exists()

    with subprocess.Popen(["sleep", "600"]) as bystander:
        statuses = processes.run_until([[sys.executable, "-c", FAMILY, tmp_path]], OnceStarted())
        spared = bystander.poll() is None
        bystander.kill()
    assert (statuses, survivors(tmp_path), spared) == ([None], [], True)
    assert (tmp_path / "asked").exists()


def test_a_command_that_ends_at_once_leaves_no_orphan(tmp_path):
    command = ["sh", "-c", 'sleep 600 & echo $! > "$0/pids"', tmp_path]
    assert processes.run_until([command], math.inf) == [0]
    wait_for(lambda: not survivors(tmp_path))


@pytest.mark.parametrize(("number", "ended"), [(signal.SIGINT, 3), (signal.SIGKILL, 1)])
def test_stopping_the_script_ends_its_command(tmp_path, number, ended):
    """After SIGKILL only the kernel is left to act, and it sends the command SIGTERM."""
    code = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from benchmarks.gpu.processes import run_until; run_until([sys.argv[1:]], 1e99)"
    )
    command = [sys.executable, "-c", code, sys.executable, "-c", FAMILY, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as process:
        wait_for((tmp_path / "pids").exists)
        process.send_signal(number)
    try:
        wait_for(lambda: len(survivors(tmp_path)) == 3 - ended)
    finally:
        for pid in survivors(tmp_path):
            os.kill(pid, signal.SIGKILL)
    assert (tmp_path / "asked").exists()


def test_stages_run_in_the_usual_order_however_they_are_named():
    chosen = stages.choose(["peers", "tiles", "suite", "plain", "ops", "ops"])
    assert [stage.name for stage in chosen] == [
        "ops", "plain", "suite-bfloat16", "suite-float16", "suite-float32", "tiles",
        "transformers", "vllm-small", "vllm-large",
    ]  # fmt: skip


class Scripted:
    """Stands in for `StageRunner`, with a given ending for each stage."""

    emulate = False

    def __init__(self, results, **endings):
        self.results, self.endings, self.allowed = results, endings, {}

    def run(self, stage, deadline):
        self.allowed[stage.name] = deadline - time.monotonic()
        if (outcome := self.endings[stage.name]) is KeyboardInterrupt:
            raise KeyboardInterrupt
        return outcome, ""


def test_a_failed_stage_stops_no_other_and_an_interrupted_one_is_marked(results):
    runner = Scripted(results, ops="failed", ceilings="passed", plain=KeyboardInterrupt)
    chosen = stages.choose(["ops", "ceilings", "plain", "cpu"])
    left = script.run_stages(runner, chosen, math.inf, None)
    assert [stage.name for stage in left] == ["ops", "plain", "cpu"]
    outcomes = [results.outcome(stage.name)[0] for stage in chosen]
    assert outcomes == ["failed", "passed", "unfinished", "not run"]


def test_a_stage_has_its_own_deadline_within_that_of_the_run(results, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0)
    runner, chosen = Scripted(results, ceilings="late", plain="late"), stages.STAGES[1:3]
    script.run_stages(runner, chosen, 100, None)
    assert runner.allowed == {"ceilings": chosen[0].seconds, "plain": 100}
    script.run_stages(runner, chosen, 100, 70)
    assert runner.allowed == {"ceilings": 70, "plain": 70}
    assert script.run_stages(Scripted(results), chosen, 1, None) == list(chosen)


def test_a_later_run_adds_to_the_results(results, tmp_path):
    results.add("batch_plain", 300)
    (later := Results(tmp_path)).begin(MADE_UP)
    for name, figure in {
        "batch_baseline": 330,
        "batch_guided": 275,
        "transformers_batch": 100,
    }.items():
        later.add(name, figure)
    later.add(
        "tiles",
        {
            "prefill": {
                "a": {"seconds": 2e-6, "usual": True},
                "b": {"seconds": 1e-6, "usual": False},
                "c": {"wrong": ""},
            }
        },
    )
    later.add("cpu", {"4": {"decode": 5, "decode_batch": 6, "prefill": 7}})
    table = (tmp_path / "speed" / "gpu.md").read_text()
    assert "| 300 | 3.0x transformers |" in table and "| 275 | +20.0% time |" in table
    assert "| prefill | b | 1.0 | 2.0 |" in table and "| 4 | 5 | 6 | 7 |" in table


@pytest.mark.parametrize("change", [{"emulated": True}, {"device": "another"}])
def test_results_of_two_setups_are_never_mixed(results, change):
    with pytest.raises(ConfigError, match=f"results for which {next(iter(change))} is"):
        results.begin(MADE_UP | change)
    assert results.read() == MADE_UP


def test_a_rehearsal_is_marked_and_keeps_no_figure(tmp_path, capsys):
    (results := Results(tmp_path)).begin({"emulated": True})
    results.add("decode", 4321.0)
    results.add("cpu", {"1": {"decode": [4321]}})
    table = (tmp_path / "speed" / "gpu.md").read_text()
    assert results.read() == {"emulated": True, "decode": None, "cpu": {"1": {"decode": [None]}}}
    assert table.startswith("**Emulated.**") and "Tokens/s" not in table
    assert capsys.readouterr().out == "decode: ran (emulated)\n"


@pytest.mark.parametrize("check", conformance.COMPILING_CHECKS)
def test_the_checks_that_fill_tritons_cache_exist(check):
    """Their runs are silent, so a check that was renamed would only make the suite late."""
    tier, name = check.partition("[")[0].split(".")
    sources = (ROOT / "conformance_tests" / tier).glob("test_*.py")
    assert any(f"def test_{name}(" in source.read_text() for source in sources)


def write_report(path, dtype, *outcomes):
    checks = [
        Check(name=f"ops.{n}", dtype=dtype, rule="", outcome=o) for n, o in enumerate(outcomes)
    ]
    report = Report(
        backend="gpu",
        emulated=False,
        created="today",
        complete=False,
        seconds=1,
        dtypes=[dtype],
        implementations={dtype: {}},
        checks=checks,
    )
    path.write_text(report.to_json())


@pytest.mark.parametrize(
    ("second", "complete", "passed"),
    [
        ((), False, True),
        (("passed", "not run"), False, False),
        (("passed", "failed"), True, False),
        (("passed", "passed"), True, True),
    ],
)
def test_the_joined_report_is_complete_once_every_check_has_run(tmp_path, second, complete, passed):
    dtypes = ["bfloat16", "float32"]
    write_report(tmp_path / "bfloat16", "bfloat16", "passed", "passed")
    if second:
        write_report(tmp_path / "float32", "float32", *second)
    conformance.join_reports([tmp_path / name for name in dtypes], dtypes, tmp_path / "all")
    whole = read_report(tmp_path / "all")
    assert (whole.complete, whole.passed, len(whole.checks)) == (complete, passed, 2 + len(second))
    assert whole.dtypes == list(whole.implementations) == dtypes[: 1 + bool(second)]


def test_the_sweep_gives_no_time_for_a_tile_that_computes_wrongly(tmp_path, monkeypatch):
    attend = Attention.attend

    def faulty(self, *arguments):
        return attend(self, *arguments) * (1.1 if self.tiles.attention_override.keys == 64 else 1)

    monkeypatch.setattr(Attention, "attend", faulty)
    (results := Results(tmp_path)).begin({"emulated": True})
    with pytest.raises(RuntimeError, match="wrong values: decode, a batch with 16 rows, 64 keys"):
        tile_sweep.sweep(REHEARSAL, tmp_path, results)
    for sweep in json.loads((tmp_path / "speed" / "gpu.json").read_text())["tiles"].values():
        assert [next(iter(found)) for found in sweep.values()] == ["seconds", "wrong", "seconds"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--stage=opps"], "no stage named 'opps'; there are: ops, ceilings"),
        (["--seconds=nan"], "not a positive number"),
        (["--model=m", "--emulate"], "cannot be used with --emulate"),
        (["--model=m", "--stage=ops"], "for the suite stages"),
        (["--emulate"], "is from a real GPU"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(
    tmp_path, monkeypatch, capsys, arguments, message
):
    write_report(tmp_path / "gpu.json", "float32", "passed")
    monkeypatch.setattr(sys, "argv", ["gpu", str(tmp_path), *arguments])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit):
        script.main()
    assert message in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["gpu.json"]
