"""Choosing the wheels that a machine lacks with uv's resolver, and downloading them with pip.

A resolver takes every package from an index, where the machine's own build of torch may not be, or
may need gigabytes that the machine has no use for. So each package of the machine is offered to it
as a placeholder: an empty wheel of the same version, which needs nothing, and which it prefers.
"""

from __future__ import annotations

import ast
import re
import subprocess
import sys
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from packaging.requirements import Requirement
from packaging.version import Version

from tools.offline_kit.errors import KitError
from tools.offline_kit.installed import Installed
from tools.offline_kit.target import Target

_PLACEHOLDER: Final = "placeholder"  # A local version, which no index has.
_PIP_SETTINGS: Final = ("index-url", "extra-index-url", "find-links")


@dataclass(frozen=True, slots=True)
class Resolution:
    """What a kit carries, and what it leaves out because the machine has it."""

    carried: list[Requirement]
    expected: list[str]


def resolve(
    requirements: Sequence[str], target: Target, installed: Installed, tested: str, scratch: Path
) -> Resolution:
    """Choose a version of each package: the machine's if it fits, or else the one that CI tests.

    `tested` is the text of a constraints file. A package of unknown version is taken to fit.
    """
    versions = {name: version for name, version in installed.items() if version}
    unknown = installed.keys() - versions.keys()
    offered = set(versions)
    while True:
        pins = _compile(requirements, target, versions, offered, unknown, tested, scratch)
        # Only the real package can say what its extras need.
        if not (with_extras := {pin.name for pin in pins if pin.extras} & offered):
            break
        offered -= with_extras

    def is_on_machine(pin: Requirement) -> bool:
        chosen = {Version(one.version).public for one in pin.specifier}
        return pin.name in versions and chosen == {versions[pin.name].public}

    wanted = {Requirement(text).name for text in requirements}
    expected = {pin.name for pin in pins if is_on_machine(pin)} | (unknown & wanted)
    return Resolution([pin for pin in pins if pin.name not in expected], sorted(expected))


def _compile(
    requirements: Sequence[str],
    target: Target,
    versions: dict[str, Version],
    offered: set[str],
    excluded: set[str],
    tested: str,
    scratch: Path,
) -> list[Requirement]:
    (placeholders := scratch / f"placeholders-{len(offered)}").mkdir()
    preferred = {
        found[1]: found[0] for found in re.finditer(r"^([\w-]+)==[\w.]+", tested, re.MULTILINE)
    }
    for name, version in versions.items():
        own = _write_placeholder(placeholders, name, version) if name in offered else version.public
        preferred[name] = f"{name}=={own}"
    files = {"wanted": requirements, "excluded": excluded, "pins": preferred.values()}
    for name, lines in files.items():
        (scratch / f"{name}.txt").write_text("".join(f"{line}\n" for line in lines))
    machine = f"Python {target.python} on {target.machine} with glibc {target.glibc}"
    _run(
        f"no set of wheels fits {machine}",
        "uv", "pip", "compile", str(scratch / "wanted.txt"), *target.uv_flags(), *_pips_indexes(),
        f"--find-links={placeholders}", f"--excludes={scratch / 'excluded.txt'}",
        f"--output-file={scratch / 'pins.txt'}",  # uv keeps the versions that it finds there.
        f"--python={sys.executable}", "--only-binary=:all:", "--no-strip-extras", "--no-annotate",
        "--no-header", "--no-config", "--system-certs", "--index-strategy=unsafe-best-match",
    )  # fmt: skip
    return [Requirement(line) for line in (scratch / "pins.txt").read_text().splitlines()]


def _write_placeholder(folder: Path, name: str, version: Version) -> str:
    """Returns the placeholder's own version."""
    own = f"{version.public}+{_PLACEHOLDER}"
    stem = f"{name.replace('-', '_')}-{own}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {own}\n"
        wheel.writestr(f"{stem}.dist-info/METADATA", about)
    return own


def _pips_indexes() -> list[str]:
    """uv's flags for the indexes that pip is set to use, so that both see the same wheels."""
    listed = _run("pip's settings cannot be read", "pip", "config", "list").splitlines()
    settings: dict[str, str] = {}
    for section in ("global", "download", ":env:"):  # A later one wins, as in pip.
        for key, _, value in (line.partition("=") for line in listed):
            if key.startswith(f"{section}."):
                settings[key.removeprefix(f"{section}.")] = ast.literal_eval(value)
    flags = [f"--{name}={one}" for name in _PIP_SETTINGS for one in settings.get(name, "").split()]
    return flags + ["--no-index"] * (settings.get("no-index", "").lower() in ("1", "true", "yes"))


def download(pins: Sequence[Requirement], target: Target, folder: Path) -> list[Path]:
    """Fetch exactly these wheels into a new folder."""
    folder.mkdir()
    if pins:
        flags = "--no-deps", f"--dest={folder}", *target.pip_flags()
        _run("a wheel cannot be downloaded", "pip", "download", *flags, *map(str, pins))
    return sorted(folder.iterdir())


def _run(failure: str, module: str, *arguments: str) -> str:
    run = subprocess.run([sys.executable, "-m", module, *arguments], capture_output=True, text=True)
    if run.returncode:
        raise KitError(f"{failure}. {module} said:\n{run.stderr.strip()[-2000:]}")
    return run.stdout
