"""The conformance suite can fail: each planted fault is caught by the checks meant for it."""

import functools
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from conformance_tests.reports.causes import causes
from conformance_tests.reports.format import NO_EXCEPTION, STOPPED_AT_A_FAILURE, Check, read_report
from conformance_tests.settings import Settings
from conformance_tests.supervisor import run_suite
from tests.conformance.planted import PLANTED, graph_faults, narrow_sums, rank_faults, size_faults
from tests.conformance.planted.registry import CORRECT
from tests.conftest import ROOT, write_entry_point
from tests.levels import CI, FULL_FAULTS

NEEDING_SIZE = {
    name
    for name, backend in PLANTED.items()
    if backend.kind.__module__
    in {one.__name__ for one in (size_faults, narrow_sums, graph_faults, rank_faults)}
}
PAIRS = [(name, check) for name, backend in PLANTED.items() for check in backend.caught_by]
AROUND_SILU = ("ops.take_rows", "ops.gated_silu", "ops.rope_angles")
# They all go to one worker, so that each run of the suite is made once.
pytestmark = [CI, pytest.mark.xdist_group("planted")]


def run_planted(site, names):
    """Each backend's results in the checks that are meant for it."""
    write_entry_point(site, "planted", "tests.conformance.planted")
    command = [sys.executable, "-m", "pytest", "--pyargs", "conformance_tests"]
    command += ["-p", "conformance_tests.plugin", "-p", "tests.conformance.planted"]
    command += [f"--events={site / 'events'}", *(f"--backend={name}" for name in sorted(names))]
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


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_planted(tmp_path_factory.mktemp("planted"), PLANTED.keys() - NEEDING_SIZE)


@pytest.fixture(scope="module")
def results_at_size(tmp_path_factory):
    return run_planted(tmp_path_factory.mktemp("planted"), NEEDING_SIZE)


@pytest.mark.parametrize(("backend", "check"), [p for p in PAIRS if p[0] not in NEEDING_SIZE])
def test_fault_is_caught(results, backend, check):
    found = results[backend, check]
    if backend in CORRECT:
        assert found.outcome == "passed", found.explain()
        return
    assert found.outcome == "failed"
    # A wrong value, and not a typo in the planted code. A wrong block size can only go out of
    # range.
    assert found.failure.expected != NO_EXCEPTION or backend == "block-size-assumed", (
        found.explain()
    )


@FULL_FAULTS
@pytest.mark.parametrize(("backend", "check"), [p for p in PAIRS if p[0] in NEEDING_SIZE])
def test_fault_of_size_or_time_is_caught(results_at_size, backend, check):
    found = results_at_size[backend, check]
    if backend in CORRECT:
        assert found.outcome == "passed", found.explain()
        return
    assert found.outcome == "failed" and found.failure.expected != NO_EXCEPTION, found.explain()


@FULL_FAULTS
@pytest.mark.parametrize(
    ("backend", "check", "words"),
    [
        ("linear-is-wrong-past-row2048", "ops.large_step", "Every row before row 2,048 is right"),
        ("decode-loses-one-key-at-a-split", "ops.long_context", "8,191"),
        ("tiles-are-added-in-float16", "ops.real_widths", "Keep each sum in float32"),
        ("keeps-every-plan-whole-graph", "runner.soak", "live Python objects more with each of"),
        ("leaks-device-memory", "runner.soak", "bytes of device memory more"),
        ("all-reduce-zeroes-all-past8-mib", "ranks.all_reduce", "first 2,097,152 values are right"),
        ("graph-loses-its-last-key", "runner.graphs_by_context_length", "a context of 1,376"),
        ("ring-of-plans-wraps", "runner.soak", "step 2,048 of one runner"),
    ],
)
def test_failure_at_size_says_where_it_begins(results_at_size, backend, check, words):
    assert words in results_at_size[backend, check].explain()


@pytest.mark.parametrize(
    ("backend", "check", "words"),
    [
        ("bias-dropped", "ops.linear[bfloat16]", "the product without its bias"),
        ("bias-dropped", "runner.family[qwen2]", "the product without its bias"),
        ("bias-dropped-whole-graph", "runner.family[qwen2]", "a bias is dropped"),
        ("linear-reuses-its-buffer", "ops.linear[float32]", "a buffer that it uses again"),
        ("linear-reuses-its-buffer", "runner.one_sequence", "a buffer that it uses again"),
        ("reuses-its-output-buffer", "runner.one_sequence", "`ModelRunner.reuses_output_buffers`"),
        ("block-table-ignored", "ops.attention_is_causal", "the block table is misread"),
        ("block-table-ignored", "runner.one_sequence", "the block table is misread"),
        ("block-table-ignored-whole-graph", "runner.one_sequence", "the block table is misread"),
        ("table-columns-are-shifted", "ops.attention_is_causal", "the block table is misread"),
        ("table-columns-are-shifted-whole-graph", "runner.one_sequence", "block table is misread"),
        ("all-read-the-first-table", "ops.attention_heads[4-2-16]", "own row of the block table"),
        ("all-read-the-first-table-whole-graph", "runner.pause", "own row of the block table"),
        ("window-ignored", "ops.attention_window", "The sliding window is ignored"),
        ("window-ignored-whole-graph", "runner.family[mistral]", "without a sliding window"),
        ("soft-cap-ignored", "ops.option[soft_cap]", "`AttentionOptions.soft_cap` is ignored"),
        ("window-off-by-one", "ops.attention_window", "off by one"),
        ("wrong-rope-pairing", "ops.rope[halves]", "The wrong pairs are turned"),
        ("unused-slots-times-zero", "ops.attention_is_causal", "a mask multiplies by 0"),
        ("ranks-from-zero", "runner.one_sequence", "Even three tokens"),
        ("weights-are-not-renormalised", "runner.moe_family[qwen3-moe]", "renormalize` is ignored"),
        ("shared-expert-dropped", "runner.moe_family[ernie4.5-moe]", "shared expert is not added"),
        ("nibbles-are-swapped", "ops.quantized_linear[wint4]", "codes of a byte are swapped"),
        (
            "zero-point-is-off-by-one",
            "ops.quantized_linear[int4-zeros]",
            "zero point is off by one",
        ),
        ("scale-of-the-previous-group", "ops.quantized_linear[wint4]", "its neighbour's scale"),
    ],
)
def test_failure_hints_at_its_cause(results, backend, check, words):
    assert words in results[backend, check].failure.hint


@pytest.mark.parametrize(
    ("backend", "check", "words"),
    [
        ("plan-has-the-shape-of-its-writes", "runner.buckets[dense]", "as int64[19]"),
        ("buckets-are-declared-and-not-used", "runner.buckets[dense]", "no call during warm-up"),
        ("warm-up-leaves-out-the-largest-bucket", "runner.buckets[dense]", "as int32[64]"),
        ("update-compiles-again", "engine.buckets", "a compiled function, with no call"),
    ],
)
def test_new_shape_is_named(results, backend, check, words):
    failure = results[backend, check].failure
    assert failure.subject == "the shapes met while serving" and words in failure.actual


def test_exception_is_shown_as_one_and_with_no_error_figure(results):
    found = results["block-size-assumed", "runner.block_size[64]"]
    lines = found.explain().splitlines()
    assert lines[2] == "About:    the call of `forward`"
    assert lines[3].startswith("Raised:   IndexError: ")
    assert "Expected" not in found.explain() and found.error_text() == ""


@FULL_FAULTS
def test_wrong_results_come_first_in_the_simplest_check_and_are_explained_once(install):
    install("planted", module="tests.conformance.planted")
    checks = ("runner.scoring_memory_is_bounded", "runner.family", "runner.one_sequence")
    report = run_suite("gate-and-up-swapped", Settings(checks=(*checks, "ops.gated_silu")))
    failed = [check.name for check in report.checks if check.failure]
    assert failed[:2] == ["ops.gated_silu", "runner.one_sequence"]
    assert (report.checks[-1].name, report.checks[-1].outcome) == (checks[0], "passed")
    [cause] = causes(report.checks)
    assert cause.title == "The op `gated_silu` is wrong" and len(cause.checks) == len(failed) == 16


@FULL_FAULTS
@pytest.mark.parametrize(
    ("backend", "outcome"), [("gate-and-up-swapped", "failed"), ("crashes", "crashed")]
)
def test_exitfirst_stops_at_the_first_failure(install, backend, outcome):
    install("planted", module="tests.conformance.planted")
    report = run_suite(backend, Settings(checks=AROUND_SILU, exitfirst=True))
    assert [check.outcome for check in report.checks] == ["passed", outcome, "not run"]
    assert report.verdict().startswith("FAILED") and report.cut_short == STOPPED_AT_A_FAILURE
    assert "--exitfirst" not in report.checks[1].failure.rerun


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


@FULL_FAULTS
@pytest.mark.parametrize(
    ("backend", "outcome", "cause"),
    [("crashes", "crashed", "signal 11"), ("hangs", "hung", "no answer within 25 s")],
)
def test_death_is_reported_with_its_check(install, backend, outcome, cause):
    install("planted", module="tests.conformance.planted")
    report = run_suite(backend, Settings(checks=AROUND_SILU, timeout=25))
    assert [check.outcome for check in report.checks] == ["passed", outcome, "passed"]
    assert cause in report.checks[1].failure.actual
    assert "in gated_silu" in report.checks[1].failure.actual
    assert not report.passed


@FULL_FAULTS
def test_after_a_device_fault_the_suite_goes_on_in_a_new_process(install):
    install("planted", module="tests.conformance.planted")
    report = run_suite("faults-the-device", Settings(checks=AROUND_SILU))
    assert [check.outcome for check in report.checks] == ["passed", "failed", "passed"]
    assert "illegal memory access" in report.checks[1].failure.actual and not report.problem


@FULL_FAULTS
@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_a_process_makes_way_before_it_runs_out_of_memory_maps(install):
    install("planted", module="tests.conformance.planted")
    report = run_suite("keeps-its-programs", Settings(checks=AROUND_SILU, exitfirst=True))
    assert [check.outcome for check in report.checks] == ["passed"] * 3 and report.passed


@FULL_FAULTS
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_run_that_is_cut_short_writes_its_report_and_leaves_no_process(install, tmp_path, ending):
    install("planted", module="tests.conformance.planted")
    path = tmp_path / "report.json"
    command = [
        sys.executable,
        "-m",
        "fd_backends",
        "conform",
        "--backend=hangs",
        f"--report={path}",
    ]
    command += [f"--check={name}" for name in AROUND_SILU]
    # A shell's background job ignores SIGINT, and its children would inherit that.
    listen = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, preexec_fn=listen) as run:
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
    install("planted", module="tests.conformance.planted")
    report = run_suite("hangs", Settings(time_limit=1))
    assert (report.passed, report.complete) == (False, False)
    assert report.cut_short == "it reached its time limit of 1 s"
