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
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tests.conftest import ROOT
from tools.offline_kit.__main__ import write_kit
from tools.offline_kit.errors import KitError
from tools.offline_kit.installed import read_installed
from tools.offline_kit.project import Project
from tools.offline_kit.selection import Selection, Selector
from tools.offline_kit.target import Target
from tools.offline_kit.wheels import Downloader, Wheel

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


def fetch(name, versions):
    version = next(versions.filter(INDEX[name]))
    return Wheel(ROOT, Version(version), tuple(map(Requirement, INDEX[name][version])))


@pytest.mark.parametrize(
    ("wanted", "installed", "carried"),
    [
        pytest.param("torch>=2", {}, "cuda-1 torch-3", id="a bare machine"),
        pytest.param("torch>=2", {"torch": "2+cu130"}, "", id="nor what it needs"),
        pytest.param("torch>=2", {"torch": "2.1.dev5"}, "", id="a vendor's build"),
        pytest.param("torch>=2", {"torch": "1", "cuda": "1"}, "torch-3", id="too old"),
        pytest.param("torch[viz]", {"torch": "2+cu130"}, "plots-1", id="an installed one's extra"),
        pytest.param("core app", {}, "app-2 core-1 old-1", id="a later pin, and markers"),
        pytest.param("core app", {"core": "2"}, "app-2 core-1 old-1", id="too new for a wheel"),
    ],
)
def test_only_what_the_machine_lacks_is_carried(wanted, installed, carried):
    selector = Selector(TARGET, {name: Version(v) for name, v in installed.items()}, fetch)
    selection = selector.select([*map(Requirement, wanted.split())])
    assert (
        sorted(f"{n}-{wheel.version}" for n, wheel in selection.carried.items()) == carried.split()
    )
    assert set(selection.expected) == set(installed) - set(selection.carried)


def test_pip_takes_the_tested_version_if_it_has_a_wheel_for_the_target(tmp_path, monkeypatch):
    for version, tag in [
        (1, "cp310-cp310-linux_x86_64"),
        (2, "cp310-cp310-manylinux2014_x86_64"),
        (3, "cp310-cp310-manylinux_2_28_x86_64"),
        (4, "cp312-cp312-manylinux2014_x86_64"),
    ]:
        with zipfile.ZipFile(tmp_path / f"a-{version}-{tag}.whl", "w") as wheel:
            about = f"Metadata-Version: 2.1\nName: a\nVersion: {version}\nRequires-Dist: b\n"
            wheel.writestr(f"a-{version}.dist-info/METADATA", about)
            wheel.writestr(f"a-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    for tested, expected in (("1", "1"), ("4", "2")):
        downloader = Downloader(TARGET, tmp_path, {"a": Version(tested)})
        wheel = downloader.fetch("a", SpecifierSet())
        assert (wheel.version, wheel.requirements) == (Version(expected), (Requirement("b"),))
    with pytest.raises(KitError, match=r"no wheel of a>=3 for Python 3\.10 on x86_64"):
        downloader.fetch("a", SpecifierSet(">=3"))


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
    write_kit(kit := tmp_path / "kit", project, Selection(), TARGET, "cpu")
    (kit / "wheels" / "stale.whl").touch()
    write_kit(kit, project, Selection(), TARGET, "xpu")
    assert os.listdir(kit / "wheels") == []
    (kit / "notes.txt").touch()
    with pytest.raises(KitError, match=r"holds notes\.txt"):
        write_kit(kit, project, Selection(), TARGET, "cpu")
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
    selection = Selection(expected={name: SpecifierSet(text) for name, text in expected.items()})
    write_kit(tmp_path / "my kit", project, selection, target, "cpu")
    command = [sys.executable, "my kit/run.py", *arguments]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode and message in run.stderr and "Traceback" not in run.stderr
