"""Separate distributions, installed by pip: the generated one, the guide's, and the example."""

import re
import shutil
import subprocess
import sys

import pytest

from conformance_tests.settings import Settings
from conformance_tests.supervisor import run_suite
from tests.conftest import ROOT
from tests.test_conformance_runs import assert_passed


def fd_backends(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "fd_backends", *map(str, arguments)],
        capture_output=True,
        text=True,
        **options,
    )


@pytest.fixture
def pip_install(tmp_path, monkeypatch):
    def install(folder):
        command = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-deps",
            "--no-compile",
            "--target",
            tmp_path / "site",
            folder,
        ]
        subprocess.run(command, check=True, capture_output=True)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
        return tmp_path / "site"

    return install


@pytest.mark.parametrize("ops", ["torch", "paddle"])
def test_new_backend_is_small_and_passes_at_once(tmp_path, pip_install, ops):
    assert fd_backends("new-backend", "acme-x1", "--ops", ops, cwd=tmp_path).returncode == 0
    folder = tmp_path / "fd-backends-acme-x1"
    assert sum(len(path.read_text().splitlines()) for path in folder.rglob("*.*")) < 100
    pip_install(folder)
    report = run_suite("acme-x1", Settings())
    assert_passed(report)
    assert report.implementations["float32"]["linear"].endswith(f"{ops.title()}Ops")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("cpu", "is taken"), ("../up", "lower-case"), ('a"b', "lower-case"), ("used", "not empty")],
)
def test_new_backend_refuses_a_bad_name_or_a_used_folder(tmp_path, name, cause):
    (tmp_path / "fd-backends-used" / "work").mkdir(parents=True)
    run = fd_backends("new-backend", name, cwd=tmp_path)
    assert run.returncode == 1 and cause in run.stderr
    assert [path.name for path in tmp_path.rglob("*")] == ["fd-backends-used", "work"]


def test_vendor_guide(tmp_path, pip_install, model, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # The guide edits a file in place.
    guide = (ROOT / "docs" / "vendor-guide.md").read_text()
    override, mistake = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[:2]
    commands = re.findall(r"^fd-backends (.*?)(?: +#.*)?$", guide, re.MULTILINE)
    create, _, check, check_broken, bench = (command.split() for command in commands)
    fd_backends(*create, cwd=tmp_path, check=True)
    source = pip_install(tmp_path / "fd-backends-acme") / "fd_backends_acme" / "ops.py"
    start = source.read_text().partition("class AcmeOps")[0]

    source.write_text(start + override)
    assert "fd_backends_acme.ops.AcmeOps: gated_silu" in fd_backends(*check, check=True).stdout
    assert "Decode, 16 sequences" in fd_backends(*bench, "--model", model.folder, check=True).stdout

    source.write_text(start + re.sub(r" +gate, up = .*\n", mistake, override))
    failed = fd_backends(*check_broken)
    assert failed.returncode == 1
    for line in re.search(r"```text\n(.*?)```", guide, re.DOTALL)[1].splitlines():
        assert re.sub(r"-?\d+\.\d+", "N", line) in re.sub(r"-?\d+\.\d+", "N", failed.stdout)


def test_runner_written_from_the_contract_alone_passes(tmp_path, pip_install):
    folder = shutil.copytree(ROOT / "examples" / "transformers_backend", tmp_path / "example")
    imports = {
        line
        for path in folder.rglob("*.py")
        for line in re.findall(r"(?:from|import) fd_backends\b.*", path.read_text())
    }
    assert imports == {"from fd_backends import contract"}
    pip_install(folder)
    report = run_suite("transformers", Settings())
    assert_passed(report)
    assert {check.outcome for check in report.checks if check.tier == "ops"} == {"skipped"}
