import dataclasses
import io
import json
import re
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
from rich.console import Console

from conformance_tests.reports import terminal
from conformance_tests.reports.causes import causes
from conformance_tests.reports.features import CHECKS_OF_FEATURE
from conformance_tests.reports.format import (
    NO_EXCEPTION,
    Check,
    Failure,
    Report,
    ReportError,
    read_report,
)
from conformance_tests.reports.junit import to_junit
from conformance_tests.reports.markdown import to_markdown
from conformance_tests.reports.page import to_html
from fd_backends.contract import Feature
from tests.conftest import ROOT

NASTY = "<script>x</script> [bold] | \x1b[2J"
FAILURE = Failure(
    scenario="A[0:2]", subject="a logprob", expected="-1", actual=NASTY, rerun="again"
)
REPORT = Report(
    backend="acme",
    device=NASTY,
    emulated=True,
    created="2026-01-01T00:00:00+00:00",
    complete=True,
    checks=[
        Check(
            name="ops.linear[float16]",
            dtype="float32",
            rule="a rule",
            outcome="passed",
            worst_error=1e-6,
            limit=2e-5,
        ),
        Check(
            name="runner.pause", dtype="float32", rule="a rule", outcome="failed", failure=FAILURE
        ),
        Check(
            name="runner.overlap",
            dtype="float32",
            rule="a rule",
            outcome="skipped",
            note="not declared",
        ),
        Check(name="engine.seeds", dtype="float32", rule="a rule", outcome="not run"),
    ],
)
COMMITTED = sorted((ROOT / "reports").glob("*.json"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_report_opens_whole(tmp_path, encoding):
    (tmp_path / "r.json").write_text(REPORT.to_json(), encoding, newline="\r\n")
    assert read_report(tmp_path / "r.json") == REPORT


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 4}, "format version 4"),
        ({"checks": [{"name": "x"}]}, "checks.0.dtype"),
        ({"emulated": []}, "emulated"),
    ],
)
def test_unreadable_report_names_the_cause(tmp_path, change, cause):
    (tmp_path / "r.json").write_text(json.dumps(json.loads(REPORT.to_json()) | change))
    with pytest.raises(ReportError, match=cause):
        read_report(tmp_path / "r.json")


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_report_opens_whole(version):
    path = ROOT / "tests/conformance/stored_reports" / f"version-{version}.json"
    stored, again = json.loads(path.read_text()), json.loads(read_report(path).to_json())
    assert stored.pop("format_version") == version
    for key in ("checks", "kernels"):  # Their entries have gained fields too.
        for old, new in zip(stored.pop(key, []), again[key], strict=True):
            assert old.items() <= new.items()
    assert stored.items() <= again.items() and not again["quick"]


def test_a_version_1_report_shows_its_graphs_as_given_up():
    report = read_report(ROOT / "tests/conformance/stored_reports" / "version-1.json")
    assert report.checked_features == ["weight_update"]
    assert report.given_up["graphs"].startswith("CUDAGraph: it raised ValueError")
    assert "graphs was not checked: it was given up" in re.sub(r"<.*?>", "", to_html([report]))


def with_features(*outcomes, **fields):
    checks = [
        Check(name=name, dtype="float32", rule="a rule", outcome=outcome, note=note)
        for name, outcome, note in outcomes
    ]
    features = ["overlap", "tensor_parallel"]
    return dataclasses.replace(REPORT, features=features, checks=checks, **fields)


def test_a_feature_that_no_check_exercised_reads_not_checked_in_every_form():
    report = with_features(
        ("runner.overlap", "passed", ""),
        ("ranks.all_reduce", "skipped", "one device"),
        not_emulated=["graphs"],
    )
    reasons = {"graphs": "the emulation lacks it", "tensor_parallel": "one device"}
    assert json.loads(report.to_json())["not_checked"] == reasons
    assert "| graphs (not checked), overlap, tensor_parallel (not checked) |" in to_markdown(
        [report]
    )
    screen = Console(file=io.StringIO(), width=200)
    terminal.show(report, screen)
    page = re.sub(r"<.*?>", "", to_html([report]))
    for shown in (screen.file.getvalue(), page):
        assert "tensor_parallel was not checked: one device" in shown
    assert "overlap: passed" in page and "tensor_parallel: not checked" in page
    suite = ElementTree.fromstring(to_junit(report)).find("testsuite")
    skipped = suite.find("testcase[@name='tensor_parallel']/skipped")
    assert skipped.get("message") == "not checked: one device"
    assert suite.find("*/property[@name='feature.overlap']").get("value") == "passed"


@pytest.mark.parametrize(
    ("outcomes", "device", "expected"),
    [
        ({"ranks.all_reduce": "skipped", "ranks.model[llama]": "passed"}, "", "passed"),
        ({"ranks.all_reduce": "hung", "ranks.model[llama]": "passed"}, "", "failed"),
        ({"ranks.all_reduce": "passed", "ranks.model[llama]": "not run"}, "", "not checked"),
        ({"runner.pause": "passed"}, "CPU", "not checked"),
        ({"runner.pause": "passed"}, "CPU, 2 ranks", "passed"),
    ],
)
def test_a_feature_has_the_outcome_of_its_own_checks(outcomes, device, expected):
    report = with_features(*((*pair, "") for pair in outcomes.items()), device=device)
    assert report.feature_results()[1][:2] == ("tensor_parallel", expected)


def test_every_feature_has_checks():
    assert CHECKS_OF_FEATURE.keys() == {*Feature}


def test_check_that_did_not_run_is_a_failure():
    passed, _, skipped, not_run = REPORT.checks
    verdicts = [
        dataclasses.replace(REPORT, checks=checks).passed
        for checks in ([passed, skipped], [passed, not_run], [skipped], [])
    ]
    assert verdicts == [True, False, False, False]


def test_junit_counts_and_explains():
    suite = ElementTree.fromstring(to_junit(REPORT)).find("testsuite")
    assert [suite.get(key) for key in ("name", "tests", "failures", "errors", "skipped")] == [
        "acme (emulated)",
        "4",
        "1",
        "1",
        "1",
    ]
    assert "Rerun:    again" in suite.find("*/failure").text


def test_page_lays_reports_side_by_side_and_loads_nothing():
    page = to_html([REPORT, dataclasses.replace(REPORT, backend="other", emulated=False)])
    assert re.findall(r'<th colspan="1">(.*?)</th>', page) == ["acme (emulated)", "other"]
    assert page.count("1e-06 / 2e-05") == 2
    assert not re.search(r'<script|src=|href="[^#]|url\(', page)


def test_terminal_and_markdown_keep_text_as_text():
    screen = Console(file=io.StringIO(), width=200)
    terminal.show(REPORT, screen)
    assert (
        "acme (emulated) on <script>x</script> [bold] | \\x1b[2J: FAILED" in screen.file.getvalue()
    )
    assert "ops.linear[float16]" in screen.file.getvalue()
    assert r"\<script\>x\</script\> \[bold\] \|" in to_markdown([REPORT])


def test_readme_support_table_comes_from_the_committed_reports():
    reports = [read_report(path) for path in COMMITTED]
    assert reports and all(report.passed and report.complete for report in reports)
    assert to_markdown(reports) in (ROOT / "README.md").read_text()


def failed(name, dtype="float32", **changes):
    failure = dataclasses.replace(FAILURE, **changes)
    return Check(
        name=name, dtype=dtype, rule="`draw` <b>works</b>", outcome="failed", failure=failure
    )


RAISED = 'KeyError: {}\n  File "ops.py", line {}, in rope'
BROKEN = dataclasses.replace(
    REPORT,
    checks=[
        failed("ops.linear", op="linear"),
        failed("ops.rope", expected=NO_EXCEPTION, actual=RAISED.format(16, 7)),
        failed("ops.draw", expected=NO_EXCEPTION, actual=RAISED.format(16, 9)),
        failed("runner.pause", op="linear", hint="The bias is dropped.", actual="-3"),
        failed("runner.split", expected=NO_EXCEPTION, actual=RAISED.format(64, 7)),
        failed("runner.reorder"),
        failed("runner.reorder", "float16"),
        failed("runner.preempt", actual="-2"),
        failed("runner.large_step", op="linear", hint="Rows past 2,048 are wrong."),
    ],
)


def test_failures_with_one_cause_are_explained_once():
    assert [[check.name for check in cause.checks] for cause in causes(BROKEN.checks)] == [
        ["ops.linear", "runner.pause"],
        ["ops.rope", "runner.split"],
        ["ops.draw"],
        ["runner.reorder", "runner.reorder"],
        ["runner.preempt"],
        ["runner.large_step"],
    ]
    screen = Console(file=io.StringIO(), width=200)
    terminal.show(BROKEN, screen)
    shown = screen.file.getvalue()
    assert shown.count("Rerun:") == 6 and "Hint:     The bias is dropped." in shown
    assert "Likewise: ops.linear\n" in shown and "Likewise: runner.reorder in float16" in shown


def test_page_starts_with_its_failures_and_each_link_leads_to_one():
    page = to_html([BROKEN])
    summary = page.partition("<table>")[0]
    assert re.findall(r"<summary><b>(.*?)</b> <small>(\d)", summary)[:2] == [
        ("The op <code>linear</code> is wrong", "2"),
        ("KeyError: 16", "2"),
    ]
    assert "<code>draw</code> &lt;b&gt;works&lt;/b&gt;" in summary and "`" not in page
    targets = re.findall(r' id="(.*?)"', page)
    assert {*map(unquote, re.findall(r'href="#(.*?)"', page))} == {*targets}
    assert len(targets) == len({*targets}) == len(BROKEN.checks)


def test_page_says_why_a_check_was_skipped_and_why_a_pass_is_partial():
    passed, _, skipped, _ = REPORT.checks
    report = dataclasses.replace(
        REPORT,
        checks=[passed, skipped],
        complete=False,
        selected=["ops"],
        dtypes=["float32", "bfloat16"],
        limits={"max_model_len": 4096},
    )
    text = re.sub(r"<.*?>", "", to_html([report]))
    assert "passed in part" in text and "not declared" in text and "max_model_len=4096" in text
    assert "only these checks were asked for: ops; it was not checked in bfloat16" in text


def test_a_version_1_exception_is_shown_as_one(tmp_path):
    stored = json.loads((ROOT / "tests/conformance/stored_reports" / "version-1.json").read_text())
    failure = dict.fromkeys(("scenario", "divergence", "rerun"), "") | {
        "subject": "the call",
        "expected": "what the rule says",
        "actual": "KeyError: 16",
    }
    stored["checks"][0] |= {
        "outcome": "failed",
        "worst_error": 1e-7,
        "limit": 2e-5,
        "failure": failure,
    }
    (tmp_path / "r.json").write_text(json.dumps(stored))
    check = read_report(tmp_path / "r.json").checks[0]
    assert check.explain().endswith("About:    the call\nRaised:   KeyError: 16")
    assert (check.error_text(), check.worst_error) == ("", 1e-7)
