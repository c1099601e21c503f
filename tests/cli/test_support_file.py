"""The file that `conform` writes for a vendor to send."""

import dataclasses
import json
import subprocess
import sys

from conformance_tests.reports.format import Report, read_report
from conformance_tests.settings import Settings
from fd_backends.cli import support_file
from tests.levels import FULL_PADDLE

ON_A_CHIP = Report(
    backend="xpu",
    emulated=False,
    created="2026-03-04T05:06:07+00:00",
    complete=True,
    versions={"paddlepaddle-xpu": "3.3.0"},
    implementations={
        "bfloat16": {"linear": "PaddleOps", "rope": "PaddleOps, in place of rotary: it raised"}
    },
)


def test_only_a_run_of_the_suite_on_a_real_chip_writes_one_unasked():
    assert str(support_file.default_path(ON_A_CHIP)) == "fd-backends-xpu-20260304050607.json"
    for change in ({"emulated": True}, {"selected": ["ops"]}, {"backend": "cpu"}, {"backend": "?"}):
        assert support_file.default_path(dataclasses.replace(ON_A_CHIP, **change)) is None


def test_a_workbench_that_dies_or_hangs_leaves_the_rest_of_the_file(monkeypatch, tmp_path):
    def run(command, timeout, **_):
        assert read_report(tmp_path / "file") == ON_A_CHIP  # It is written first.
        if "--quantization=wint8" in command:
            raise subprocess.TimeoutExpired(command, timeout)
        return subprocess.CompletedProcess(command, -11, "", "Segmentation fault")

    monkeypatch.setattr(
        support_file, "subprocess", type("Fake", (), vars(subprocess) | {"run": run})
    )
    support_file.write(tmp_path / "file", ON_A_CHIP, Settings())
    content = json.loads((tmp_path / "file").read_text())
    assert content["all_given_up"] == [
        {"dtype": "bfloat16", "op": "rope", "why": "rotary: it raised"}
    ]
    assert content["workbench"] == {
        "float": {"failed": "it ended with status -11", "log": "Segmentation fault"},
        "wint8": {"failed": "it did not end within 600 s"},
    }


@FULL_PADDLE
def test_it_has_the_report_the_versions_what_was_given_up_and_the_workbenchs_figures(tmp_path):
    flags = ["--backend=xpu", "--emulate", "--check=ops.embed", f"--support-file={tmp_path}/file"]
    command = [sys.executable, "-m", "fd_backends", "conform", *flags]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0 and "please send us that file" in run.stdout, run.stderr[-2000:]
    content = json.loads((tmp_path / "file").read_text())
    assert read_report(tmp_path / "file").passed and "paddlepaddle" in content["versions"]
    [rope] = [one for one in content["all_given_up"] if one["op"] == "rope"]
    assert rope["why"].startswith("fused_rotary_position_embedding: it raised")
    for name, op in (("float", '"apply_experts"'), ("wint8", '"apply_quantized_experts"')):
        assert op in json.dumps(content["workbench"][name]), content["workbench"][name]
