"""Correct backends pass the suite, and a run that proves nothing fails."""

import io
import itertools
import json
import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from conformance_tests.kit.models.recipes import RECIPES
from conformance_tests.kit.models.tokenizer import EOS_IDS, TOKENIZER_SIZE
from conformance_tests.kit.references import oracle
from conformance_tests.kit.scripts.script import Seq
from conformance_tests.kit.tolerances import TOLERANCES
from conformance_tests.reports.features import CHECKS_OF_FEATURE
from conformance_tests.reports.format import TIERS, Report, read_report
from conformance_tests.reports.junit import to_junit
from conformance_tests.reports.markdown import to_markdown
from conformance_tests.settings import Settings, selects
from conformance_tests.supervisor import _Run, run_suite
from tests.levels import CI, FULL_SUITES
from tests.plugins.test_plugins import ABSENT, PLUGIN


def assert_passed(report):
    assert report.passed, report.problem or "\n\n".join(
        check.explain() for check in report.checks if not check.ok
    )


def test_cpu_passes_the_quick_suite_whose_report_says_that_it_is_partial(cli, tmp_path):
    status, out, _ = cli("conform", "--backend=cpu", "--quick", "--report=r.json", "--html=r.html")
    assert_passed(report := read_report(tmp_path / "r.json"))
    assert (status, report.quick, report.complete) == (0, True, False)
    names = {check.name for check in report.checks}
    assert {"ops.outliers", "runner.long_sums", "engine.seeds"} <= names
    assert "num_threads" in report.checked_features
    assert not {"ops.long_context", "runner.large_step", "runner.soak"} & names
    for shown in (out, (tmp_path / "r.html").read_text(), to_junit(report)):
        assert "--quick left out the checks of size and the soak" in shown
    assert "passed in part" in to_markdown([report]) and ", quick" in to_markdown([report])


def test_an_event_that_is_read_while_it_is_written_arrives_whole(tmp_path):
    first, second = b'{"event": "first"}\n', b'{"event": "second"}\n'
    reads = iter([first + second[:5], b"", second[5:], b""])

    class Growing(io.BytesIO):
        def readinto(self, buffer):
            data = next(reads)
            buffer[: len(data)] = data
            return len(data)

        def readall(self):
            return b"".join(iter(reads.__next__, b""))

    report = Report(backend="cpu", emulated=False, created="", complete=True)
    run, events = _Run(report, Settings(), tmp_path, print, print), []
    run._apply, path = events.append, run._events
    run._events = SimpleNamespace(open=lambda mode: io.BufferedReader(Growing()))
    run.follow()
    path.write_bytes(first + second)
    run._events = path
    run.follow()
    assert events == [{"event": "first"}, {"event": "second"}]


def test_a_run_is_not_both_quick_and_thorough(cli):
    status, _, err = cli("conform", "--backend=cpu", "--quick", "--thorough")
    assert status == 1 and "either --quick or --thorough" in err


@CI
def test_cpu_passes_every_check_and_the_reports_agree(tmp_path):
    command = [
        sys.executable,
        "-m",
        "fd_backends",
        "conform",
        "--backend=cpu",
        "--report=r.json",
        "--junit=r.xml",
        "--html=r.html",
    ]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    report = json.loads((tmp_path / "r.json").read_text())
    skipped = [check for check in report["checks"] if check["outcome"] == "skipped"]
    assert {check["note"] for check in skipped} == {
        "it is not overridden",
        "deterministic is not declared",
        "the backend declares no kernel",
        "no other block size is declared",
        "no attention kernel is in use",
        "no limit on head sizes is stated",
        "no buckets are declared",
        "graphs is not declared",
        "tensor_parallel is not declared",
    }
    names = {check["name"] for check in report["checks"]}
    assert {name.partition(".")[0] for name in names} == {*TIERS} and report["not_checked"] == {}
    for pattern in itertools.chain(*CHECKS_OF_FEATURE.values()):
        assert any(selects(pattern, name) for name in names), pattern
    assert all(
        check["rule"] and (check["worst_error"] or 0) <= (check["limit"] or 0)
        for check in report["checks"]
    )
    assert report["implementations"]["float32"]["attention"] == "fd_backends_cpu.ops.CpuOps"
    assert (report["format_version"], report["emulated"], report["versions"]["numpy"]) == (
        3,
        False,
        np.__version__,
    )
    assert int(ElementTree.parse(tmp_path / "r.xml").find("testsuite").get("tests")) == len(
        report["checks"]
    )
    assert (
        f"passed ({len(names) - len(skipped)} passed, {len(skipped)} skipped)"
        in (tmp_path / "r.html").read_text()
    )


@pytest.mark.parametrize(
    ("backend", "dtypes", "quick"),
    [
        pytest.param("numpy", ("float32",), True, marks=CI),
        pytest.param("torch-cpu", ("float32", "float16"), True, marks=CI),
        pytest.param("torch-cpu", ("bfloat16",), False, marks=CI),
        pytest.param("numpy", ("float32",), False, marks=FULL_SUITES),
        pytest.param("torch-cpu", ("float32", "float16"), False, marks=FULL_SUITES),
    ],
    ids=lambda value: {True: "quick", False: "whole"}.get(value) or "".join(value),
)
def test_portable_backend_passes(backend, dtypes, quick):
    report = run_suite(backend, Settings(dtypes=dtypes, quick=quick))
    assert_passed(report)
    assert {check.dtype for check in report.checks} == set(dtypes)
    assert [*report.not_checked()] == ["tensor_parallel"] * (quick and backend == "torch-cpu")


@CI
def test_with_one_device_tensor_parallel_is_not_checked(install):
    install("planted", module="tests.conformance.planted")
    report = run_suite("one-device", Settings(checks=("ops.take_rows", "ranks.all_reduce")))
    assert report.passed and report.not_checked()["tensor_parallel"].startswith(
        "there is no device for a second rank"
    )


@CI
def test_a_feature_whose_effect_cannot_be_seen_is_not_checked(install):
    install("planted", module="tests.conformance.planted")
    checks = ("engine.declared_option", "engine.graphs[llama]", "runner.one_sequence")
    report = run_suite("ignores-its-options-whole-graph", Settings(checks=checks))
    reasons = report.not_checked()
    assert report.passed and "cannot see this runner's graphs" in reasons["graphs"]
    assert "started no more threads than 1" in reasons["num_threads"]


def test_real_model_is_added_with_the_model_option(smol):
    report = run_suite("cpu", Settings(model=smol.name, checks=("runner.real_model",)))
    assert_passed(report)
    assert [(check.name, check.limit) for check in report.checks] == [("runner.real_model", 1e-3)]


@CI
@pytest.mark.parametrize(
    ("backend", "settings", "problem"),
    [
        ("mine", Settings(), "no chip"),
        ("cpu", Settings(dtypes=("float16",)), "cannot check float16"),
        ("cpu", Settings(checks=("ops.nothing",)), "no check or tier named 'ops.nothing'"),
        ("cpu", Settings(checks=("runner.soak",), quick=True), "is left out by --quick"),
        ("numpy", Settings(checks=("runner.overlap",)), "no check ran"),
    ],
)
def test_run_that_checks_nothing_fails(install, backend, settings, problem):
    install("mine", PLUGIN.format(ABSENT))
    report = run_suite(backend, settings)
    assert not report.passed and problem in report.problem


@CI
@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["-p", "conformance_tests.plugin", "--backend", "numpy", "-k", "gated_silu"], 0),
        (["-p", "conformance_tests.plugin", "--backend", "numpy", "--check", "runner.overlap"], 5),
        ([], 4),
    ],
    ids=["runs", "all skipped", "without the plugin"],
)
def test_plain_pytest(tmp_path, arguments, status):
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "--pyargs", "conformance_tests", *arguments],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert run.returncode == status, run.stdout + run.stderr


@pytest.mark.parametrize("name", RECIPES)
def test_wrong_position_or_mask_moves_a_tiny_model_past_the_widest_tolerance(models, name):
    model, tokens, at = models[RECIPES[name]], Seq("A", 89).tokens, torch.arange(90)
    right = oracle.log_softmax(model.logits(tokens))
    top = np.argsort(-right)[:, :3]  # What a script's spans ask for.
    restarted = {"position_ids": (at % 16)[None], "attention_mask": torch.ones(1, 90)}
    hides_own_key = {"attention_mask": ((at[:, None] > at) | (at == 0))[None, None]}
    for mistake in (restarted, hides_own_key):
        with torch.no_grad():
            wrong = model._reference(torch.tensor([tokens]), **mistake).logits[0].numpy()
        moved = np.take_along_axis(oracle.log_softmax(wrong) - right, top, axis=1)
        assert np.abs(moved).max() > 3 * TOLERANCES["bfloat16"].logprob
    assert (
        model.config["vocab_size"] > TOKENIZER_SIZE
        and model.config["vocab_size"] % 32
        and len(EOS_IDS) == 2
    )
