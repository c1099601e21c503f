"""Choosing and packing an offline kit. `.ci/check-offline-kit` makes a real one and runs it."""

import json
import os
import platform
import subprocess
import sys
import zipfile

import pytest
from packaging.metadata import Metadata
from packaging.requirements import Requirement
from packaging.version import Version

from tests.conftest import ROOT
from tools.offline_kit.__main__ import _check_backend, write_kit
from tools.offline_kit.errors import KitError
from tools.offline_kit.installed import read_installed
from tools.offline_kit.project import Project
from tools.offline_kit.target import Target
from tools.offline_kit.wheels import download, resolve

TARGET = Target(python=Version("3.10"), machine="x86_64", glibc=Version("2.17"))
LISTS = {
    "list": "Package    Version      Editable project location\n---------- ------------ ---\n"
    "ML_dtypes  0.5.1        /my code\n\ntorch      2.11.0+cu130\n\n[notice] A new release\n",
    "freeze": "# saved today\nml.dtypes==0.5.1\n\n  torch==2.11.0+cu130",
    "wheel and editable": "# Editable install with no version control (ml-dtypes==0.5.1)\n"
    "-e /my code\ntorch @ file:///w/torch-2.11.0%2Bcu130-cp310-cp310-linux_x86_64.whl#sha256=0\n",
    "json": '[{"name": "ml_dtypes", "version": "0.5.1"},\n'
    '{"name": "torch", "version": "2.11.0+cu130"}]\n[notice] A new release\n',
}
INDEX = {
    "app": {"2": ["core==1", "old; python_version < '3.11'", "mac; sys_platform == 'darwin'"]},
    "core": {"2": ["only-for-core-2"], "1": []},
    "torch": {"3": ["cuda"], "2": ["cuda", "plots; extra == 'viz'"]},
    **{name: {"1": []} for name in ("old", "cuda", "plots", "only-for-core-2")},
}


@pytest.mark.parametrize("form", LISTS)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_list_is_read_however_it_was_saved(tmp_path, form, encoding, newline):
    (path := tmp_path / "list").write_text(LISTS[form], encoding=encoding, newline=newline)
    assert read_installed(path) == {"ml-dtypes": Version("0.5.1"), "torch": Version("2.11.0+cu130")}


def test_a_package_may_be_listed_with_no_version(tmp_path):
    (path := tmp_path / "list").write_text("a @ file:///conda/a_17/work\nb\n-e git+x@1#egg=c\n")
    assert read_installed(path) == dict.fromkeys("abc")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a==1\nbash: pip: command not found\n", "line 2: 'bash: pip"),
        (b"torch>=2\n", "line 1: 'torch>=2'"),
        (b"a==1\nA==2\n", "two versions: 1 and 2"),
        (b"\r\n", "lists no package"),
        (b'[{"name": "a"}]', "not the output of"),
        (b"\x80", "cannot read"),
    ],
)
def test_a_bad_list_is_refused_with_its_cause(tmp_path, content, message):
    (path := tmp_path / "list").write_bytes(content)
    with pytest.raises(KitError, match=message):
        read_installed(path)


def write_wheel(folder, name, version, needs=(), tag="py3-none-any"):
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(folder / f"{stem}-{tag}.whl", "w") as wheel:
        about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nProvides-Extra: viz\n"
        about += "".join(f"Requires-Dist: {one}\n" for one in needs)
        wheel.writestr(f"{stem}.dist-info/METADATA", about)
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\n")


@pytest.fixture
def index(tmp_path, monkeypatch):
    """A folder of wheels, which pip is set to use in place of any index."""
    (folder := tmp_path / "index").mkdir()
    for name, versions in INDEX.items():
        for version, needs in versions.items():
            write_wheel(folder, name, version, needs)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    return folder


@pytest.mark.parametrize(
    ("wanted", "installed", "carried"),
    [
        pytest.param("torch>=2", {}, "cuda-1 torch-3", id="a bare machine"),
        pytest.param("torch>=2", {"torch": "2+cu130"}, "", id="nor what it needs"),
        pytest.param("torch>=2", {"torch": "2.1.dev5"}, "", id="a vendor's build"),
        pytest.param("torch>=2", {"torch": "1", "cuda": "1"}, "torch-3", id="too old"),
        pytest.param("torch>=2", {"torch": "2"}, "", id="a version that the index has too"),
        pytest.param("torch>=2", {"torch": None}, "", id="no known version"),
        pytest.param("torch[viz]", {"torch": "2+cu130", "cuda": "1"}, "plots-1", id="its extra"),
        pytest.param("core app", {}, "app-2 core-1 old-1", id="a later pin, and markers"),
        pytest.param("core app", {"core": "2"}, "app-2 core-1 old-1", id="too new for a wheel"),
    ],
)
def test_only_what_the_machine_lacks_is_carried(index, tmp_path, wanted, installed, carried):
    versions = {name: version and Version(version) for name, version in installed.items()}
    found = resolve(wanted.split(), TARGET, versions, "", tmp_path)
    assert [str(pin).replace("==", "-") for pin in found.carried] == carried.split()
    assert set(found.expected) == set(installed) - {pin.name for pin in found.carried}


@pytest.mark.parametrize(("tested", "expected"), [(1, 1), (3, 2), (4, 2)])
def test_the_tested_version_is_taken_if_it_has_a_wheel_for_the_target(
    index, tmp_path, tested, expected
):
    for version, tag in [
        (1, "cp310-cp310-linux_x86_64"),
        (2, "cp310-cp310-manylinux2014_x86_64"),
        (3, "cp310-cp310-manylinux_2_28_x86_64"),
        (4, "cp312-cp312-manylinux2014_x86_64"),
    ]:
        write_wheel(index, "a", version, tag=tag)
    found = resolve(["a"], TARGET, {}, f"a=={tested}  # A remark.", tmp_path)
    [wheel] = download(found.carried, TARGET, tmp_path / "wheels")
    assert wheel.name.startswith(f"a-{expected}-")


def test_a_requirement_with_no_wheel_is_named(index, tmp_path):
    with pytest.raises(KitError, match=r"(?s)fits Python 3\.10 on x86_64.*torch>=9"):
        resolve(["torch>=9"], TARGET, {}, "", tmp_path)


@pytest.mark.parametrize(
    ("backend", "build"), [("xpu", "paddlepaddle-xpu"), ("metax", "paddle-metax-gpu")]
)
def test_no_index_is_asked_for_a_vendors_paddle(backend, build):
    assert build not in (ROOT / "pyproject.toml").read_text()
    _check_backend(backend, {build})
    with pytest.raises(KitError, match=f"needs {build}, .* name that in WHEELS"):
        _check_backend(backend, {"paddlepaddle"})


@pytest.fixture
def project(tmp_path):
    (sdist := tmp_path / "project.tar.gz").touch()
    about = (
        "Requires-Python: >=3.10\nProvides-Extra: gpu\nRequires-Dist: a\n"
        "Requires-Dist: b; extra == 'gpu'\n"
    )
    return Project(sdist, Metadata.from_email(about, validate=False), (Requirement("cmake"),))


def test_requirements_come_from_the_metadata_and_the_extras(project):
    assert [one.name for one in project.requirements(TARGET, [])] == ["a", "cmake"]
    assert [one.name for one in project.requirements(TARGET, ["gpu"])] == ["a", "b", "cmake"]
    with pytest.raises(KitError, match="no extra named 'tpu'; there are: gpu"):
        project.requirements(TARGET, ["tpu"])
    with pytest.raises(KitError, match=r"needs Python >=3\.10, and not 3\.9"):
        project.requirements(Target(python=Version("3.9"), machine="", glibc=TARGET.glibc), [])


def test_a_kit_replaces_an_earlier_one_but_none_of_the_users_files(project, tmp_path):
    write_kit(kit := tmp_path / "kit", project, [], {}, TARGET, "cpu")
    (kit / "wheels" / "stale.whl").touch()
    write_kit(kit, project, [], {}, TARGET, "xpu")
    assert os.listdir(kit / "wheels") == []
    (kit / "notes.txt").touch()
    with pytest.raises(KitError, match=r"holds notes\.txt"):
        write_kit(kit, project, [], {}, TARGET, "cpu")
    assert json.loads((kit / "kit.json").read_text())["backend"] == "xpu"


@pytest.mark.parametrize(
    ("python", "expected", "arguments", "message"),
    [
        ("3.99", {}, ["out"], "This kit is for Python 3.99"),
        (None, {"pytest": ">=999"}, ["out"], "and >=999 is needed"),
        (None, {"absent": ""}, ["out"], "absent is not installed"),
        (None, {}, ["out", "--into=."], "holds other files"),
        (None, {}, ["--emulate"], "name the folder for the results"),
        (None, {}, ["--install-only", "--emulate"], "cannot use --emulate"),
    ],
)
def test_the_kits_script_says_why_it_stops(project, tmp_path, python, expected, arguments, message):
    version = Version(python or platform.python_version())
    target = Target(python=version, machine=platform.machine(), glibc=TARGET.glibc)
    write_kit(tmp_path / "my kit", project, [], expected, target, "cpu")
    command = [sys.executable, "my kit/run.py", *arguments]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode and message in run.stderr and "Traceback" not in run.stderr
