"""The conformance suite can fail: each planted fault is caught by the checks meant for it."""

import json
import os
import subprocess
import sys

import pytest

from conformance_tests.reports.format import Check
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
