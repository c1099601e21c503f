"""The conformance suite can fail: each planted fault is caught by the checks meant for it."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from conformance_tests.reports.format import Check, read_report
from conformance_tests.settings import Settings
from conformance_tests.supervisor import run_suite
from tests.conftest import ROOT, write_entry_point
from tests.planted import PLANTED

pytestmark = pytest.mark.xdist_group("planted")  # One worker, so that `results` is made once.
PAIRS = [(name, check) for name, backend in PLANTED.items() for check in backend.caught_by]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    site = tmp_path_factory.mktemp("planted")
    write_entry_point(site, "planted", "tests.planted")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--pyargs",
        "conformance_tests",
        "-p",
        "conformance_tests.plugin",
        "-p",
        "tests.planted",
    ]
    command += [f"--events={site / 'events'}", *(f"--backend={name}" for name in PLANTED)]
    run = subprocess.run(
        command,
        cwd=site,
        env=os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == pytest.ExitCode.TESTS_FAILED, run.stdout[-2000:] + run.stderr
    events = map(json.loads, (site / "events").read_text().splitlines())
    return {
        (event["backend"], event["check"]["name"]): Check.from_fields(event["check"])
        for event in events
        if event["event"] == "result"
    }


def test_there_are_at_least_thirty():
    assert len({name for name, _ in PAIRS}) >= 30


@pytest.mark.parametrize(("backend", "check"), PAIRS)
def test_fault_is_caught(results, backend, check):
    found = results[backend, check]
    assert found.outcome == "failed"
    # A wrong value, and not a typo in the planted code. A wrong block size can only go out of
    # range.
    assert found.failure.subject != "the call" or backend == "block-size-assumed", found.explain()


@pytest.mark.parametrize(
    ("backend", "check", "place"),
    [
        ("wrong-rope-pairing", "runner.family[llama]", "rope in layer 0"),
        ("window-ignored", "runner.family[qwen2]", "attention in layer 1"),
        ("bias-dropped", "runner.family[qwen2]", "linear in layer 0 (with the weight qkv)"),
        ("gate-and-up-swapped", "runner.family[glm4]", "gated_silu in layer 0"),
        ("ranks-from-zero", "runner.one_sequence", "none:"),
    ],
)
def test_failure_names_the_first_op_and_layer(results, backend, check, place):
    assert results[backend, check].failure.divergence.startswith(place)


def test_failure_is_shrunk_and_explained(results):
    explained = results["cached-rows-are-skipped", "runner.shared_prefix"].explain().splitlines()
    assert explained[0].startswith("Rule:     Sequences may share blocks.")
    assert explained[1].endswith("step 1: A[0:36]; step 2: C[31:32] (slot -1 before 32)")
    assert explained[3].startswith("Expected: -") and explained[3].endswith("within 0.0002")
    assert explained[4].startswith("Actual:   -")
    assert explained[-1] == (
        "Rerun:    fd-backends conform --backend=cached-rows-are-skipped --dtype=float32 "
        "--check=runner.shared_prefix"
    )


@pytest.mark.parametrize(
    ("backend", "outcome", "cause"),
    [("crashes", "crashed", "signal 11"), ("hangs", "hung", "no answer within 25 s")],
)
def test_death_is_reported_with_its_check(install, backend, outcome, cause):
    install("planted", module="tests.planted")
    report = run_suite(
        backend, Settings(checks=("ops.take_rows", "ops.gated_silu", "ops.rope_angles"), timeout=25)
    )
    assert [check.outcome for check in report.checks] == ["passed", outcome, "passed"]
    assert cause in report.checks[1].failure.actual
    assert "in gated_silu" in report.checks[1].failure.actual
    assert not report.passed


AROUND_SILU = ("ops.take_rows", "ops.gated_silu", "ops.rope_angles")


def test_after_a_device_fault_the_suite_goes_on_in_a_new_process(install):
    install("planted", module="tests.planted")
    report = run_suite("faults-the-device", Settings(checks=AROUND_SILU))
    assert [check.outcome for check in report.checks] == ["passed", "failed", "passed"]
    assert "illegal memory access" in report.checks[1].failure.actual and not report.problem


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_run_that_is_cut_short_writes_its_report_and_leaves_no_process(install, tmp_path, ending):
    install("planted", module="tests.planted")
    path = tmp_path / "report.json"
    command = [
        sys.executable,
        "-m",
        "fd_backends",
        "conform",
        "--backend=hangs",
        f"--report={path}",
    ]
    with subprocess.Popen([*command, *(f"--check={name}" for name in AROUND_SILU)]) as run:
        while not (path.exists() and '"outcome": "passed"' in path.read_text()):
            assert run.poll() is None
            time.sleep(0.1)
        children = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(ending)
    report = read_report(path)
    assert (run.returncode, report.complete, report.cut_short) == (1, False, "it was interrupted")
    assert report.verdict() == "INCOMPLETE (2 not run, 1 passed)"
    assert children and not any(child.is_running() for child in children)


def test_a_time_limit_cuts_a_run_short(install):
    install("planted", module="tests.planted")
    report = run_suite("hangs", Settings(time_limit=1))
    assert (report.passed, report.complete) == (False, False)
    assert report.cut_short == "it reached its time limit of 1 s"
