"""Separate distributions, installed by pip: the generated one, the guide's, and the example."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from conformance_tests.kit.models.recipes import RECIPES
from conformance_tests.reports.format import read_report
from conformance_tests.settings import Settings
from conformance_tests.supervisor import run_suite
from tests.conformance.test_conformance_runs import assert_passed
from tests.conftest import ROOT
from tests.levels import CI, FULL_SUITES, QUICK_OR_WHOLE


def fd_backends(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "fd_backends", *map(str, arguments)],
        capture_output=True,
        text=True,
        **options,
    )


@CI
@pytest.mark.parametrize("ops", ["torch", "paddle"])
def test_new_backend_is_small_installs_and_passes_checks_at_once(tmp_path, pip_install, ops):
    assert fd_backends("new-backend", "acme-x1", "--ops", ops, cwd=tmp_path).returncode == 0
    folder = tmp_path / "fd-backends-acme-x1"
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert sum(len(path.read_text().splitlines()) for path in files) < 100
    assert "bench --backend acme-x1 --ops" in (folder / "README.md").read_text()
    workflow = yaml.safe_load((folder / ".github/workflows/conformance.yml").read_text())
    commands = [step["run"] for step in workflow["jobs"]["conformance"]["steps"] if "run" in step]
    core = 'pip install "fd-backends @ ${FD_BACKENDS_URL:?}"' + " paddlepaddle" * (ops == "paddle")
    assert commands[1:] == [core, "pip install --no-deps .", "pytest"]

    pip_install(folder)
    assert_passed(report := run_suite("acme-x1", Settings(checks=("ops.linear", "ops.rope"))))
    assert report.implementations["float32"]["linear"].endswith(f"{ops.title()}Ops")


# The plain scaffold is `TorchOps` in float32, which passes the whole suite as `torch-cpu`.
@FULL_SUITES
@pytest.mark.parametrize("flag", ["--ops=paddle", "--static"])
def test_a_new_backends_own_test_passes(tmp_path, pip_install, flag):
    fd_backends("new-backend", "acme", flag, cwd=tmp_path, check=True)
    pip_install(folder := tmp_path / "fd-backends-acme")
    run = subprocess.run(
        [sys.executable, "-m", "pytest"], cwd=folder, capture_output=True, text=True
    )
    assert_passed(report := read_report(folder / "report.json"))
    assert run.returncode == 0 and "1 passed" in run.stdout and report.complete


@CI
@pytest.mark.parametrize(
    ("name", "cause"),
    [("cpu", "is taken"), ("../up", "lower-case"), ('a"b', "lower-case"), ("used", "not empty")],
)
def test_new_backend_refuses_a_bad_name_or_a_used_folder(tmp_path, name, cause):
    (tmp_path / "fd-backends-used" / "work").mkdir(parents=True)
    run = fd_backends("new-backend", name, cwd=tmp_path)
    assert run.returncode == 1 and cause in run.stderr
    assert [path.name for path in tmp_path.rglob("*")] == ["fd-backends-used", "work"]


def test_new_backend_refuses_static_shapes_on_paddle(cli, tmp_path):
    status, _, error = cli("new-backend", "npu", "--static", "--ops=paddle")
    assert status == 1 and "--static builds on the torch ops" in error
    assert not (tmp_path / "fd-backends-npu").exists()


GUIDE = (ROOT / "docs" / "vendor-guide.md").read_text()
CODE = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
COMMANDS = [
    shlex.split(line) for line in re.findall(r"^fd-backends (.*?)(?: +#.*)?$", GUIDE, re.MULTILINE)
]


@pytest.fixture
def acme(tmp_path, pip_install, monkeypatch):
    """The installed package's folder, and its `ops.py` up to the class that the guide replaces."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # The guide edits a file in place.
    monkeypatch.chdir(tmp_path)
    fd_backends(*COMMANDS[0], check=True)
    package = pip_install(tmp_path / "fd-backends-acme") / "fd_backends_acme"
    return package, (package / "ops.py").read_text().partition("class AcmeOps")[0]


@CI
def test_vendor_guide_overrides_and_breaks_an_op(acme, model):
    (package, start), (override, mistake) = acme, CODE[:2]
    check, check_broken, bench = COMMANDS[2:5]
    (package / "ops.py").write_text(start + override)
    assert "fd_backends_acme.ops.AcmeOps: gated_silu" in fd_backends(*check, check=True).stdout
    shown = fd_backends(*bench, "--model", model.folder, check=True).stdout
    assert re.search(r"gated_silu .* AcmeOps", shown) and "Most to gain: " in shown

    (package / "ops.py").write_text(start + re.sub(r" +gate, up = .*\n", mistake, override))
    failed = fd_backends(*check_broken)
    assert failed.returncode == 1
    for line in re.search(r"```text\n(.*?)```", GUIDE, re.DOTALL)[1].splitlines():
        assert re.sub(r"-?\d+\.\d+", "N", line) in re.sub(r"-?\d+\.\d+", "N", failed.stdout)


@QUICK_OR_WHOLE
def test_vendor_guides_paged_kernel_and_repacked_linear_pass_the_suite(acme, models, quick):
    (package, start), (stand_in, block_sizes, paged, tiled) = acme, CODE[2:6]
    (package / "ops.py").write_text("\n".join([start, "import torch", stand_in, paged, tiled]))
    entry = package / "__init__.py"
    entry.write_text(entry.read_text().replace("    priority =", f"{block_sizes}    priority ="))
    conform, bench = COMMANDS[5:7]
    fd_backends(*conform, *["--quick"] * quick)
    assert_passed(report := read_report(Path("acme.json")))
    [kernel] = report.kernels
    assert report.complete != quick
    assert report.block_size == 64 and kernel.calls and kernel.fallbacks and not kernel.given_up
    assert quick or (kernel.calls > 1000 and kernel.fallbacks > 100)
    assert report.implementations["float32"]["linear"] == "fd_backends_acme.ops.AcmeOps"

    tied = models[RECIPES["llama3"].with_heads(4, 2, 64)]
    shown = fd_backends(*bench, "--model", tied.folder, check=True).stdout
    kernels = [
        line.split("  ")[-1]
        for line in map(str.strip, shown.splitlines())
        if line.startswith("attention")
    ]
    assert [name.strip() for name in kernels] == [
        *["acme_paged_decode"] * 2,
        "TorchOps, outside the limits of acme_paged_decode",
    ]


@CI
def test_vendor_guides_static_backend_passes_with_its_traced_graphs(tmp_path, pip_install):
    (create, conform), [traced] = COMMANDS[7:], CODE[6:]
    fd_backends(*create, cwd=tmp_path, check=True)
    ops = tmp_path / "fd-backends-npu" / "fd_backends_npu" / "ops.py"
    code, count = re.subn(r"    def compile.*?function\n", traced, ops.read_text(), flags=re.DOTALL)
    ops.write_text(code)
    pip_install(ops.parents[1])
    fd_backends(*conform, "--report", tmp_path / "npu.json")
    assert_passed(report := read_report(tmp_path / "npu.json"))
    assert count == 1 and [check.outcome for check in report.checks] == ["passed"]


@QUICK_OR_WHOLE
def test_runner_written_from_the_contract_alone_passes(tmp_path, pip_install, quick):
    folder = shutil.copytree(ROOT / "examples" / "transformers_backend", tmp_path / "example")
    imports = {
        line
        for path in folder.rglob("*.py")
        for line in re.findall(r"(?:from|import) fd_backends\b.*", path.read_text())
    }
    assert imports == {"from fd_backends import contract"}
    pip_install(folder)
    report = run_suite("transformers", Settings(quick=quick))
    assert_passed(report)
    assert {check.outcome for check in report.checks if check.tier == "ops"} == {"skipped"}
