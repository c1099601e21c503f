"""Downloading one wheel at a time with pip, which brings the user's own indexes and proxies."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from tools.offline_kit.errors import KitError
from tools.offline_kit.target import Target


@dataclass(frozen=True, slots=True)
class Wheel:
    """A downloaded wheel, with its version and the packages that it requires."""

    path: Path
    version: Version
    requirements: tuple[Requirement, ...]


def _read_wheel(path: Path) -> Wheel:
    with zipfile.ZipFile(path) as archive:
        [name] = (
            name
            for name in archive.namelist()
            if name.endswith(".dist-info/METADATA") and name.count("/") == 1
        )
        fields = parse_email(archive.read(name))[0]
    requirements = tuple(map(Requirement, fields.get("requires_dist", ())))
    return Wheel(path, parse_wheel_filename(path.name)[1], requirements)


def tested_versions(constraints: Path, target: Target) -> dict[str, Version]:
    """Return the versions that a constraints file pins for the target. Of a range, its top."""
    lines = (line.partition("#")[0].strip() for line in constraints.read_text().splitlines())
    return {
        canonicalize_name(pin.name): Version(specifier.version)
        for pin in map(Requirement, filter(None, lines))
        for specifier in pin.specifier
        if specifier.operator in ("==", "<=") and target.needs(pin)
    }


class Downloader:
    """Fetches wheels for a target into a scratch folder, preferring the versions that CI tests."""

    def __init__(self, target: Target, scratch: Path, tested: Mapping[str, Version]) -> None:
        self._target, self._scratch, self._tested = target, scratch, tested

    def fetch(self, name: str, versions: SpecifierSet) -> Wheel:
        """Download a package's wheel in one of `versions`, and in the tested one if possible."""
        if (tested := self._tested.get(name)) and tested in versions:
            try:
                return self._download(f"{name}=={tested}")
            except KitError:
                print(f"{name} {tested}, which CI tests, cannot be had; taking another version")
        return self._download(f"{name}{versions}")

    def _download(self, requirement: str) -> Wheel:
        folder, target = Path(tempfile.mkdtemp(dir=self._scratch)), self._target
        command = [sys.executable, "-m", "pip", "download", "--no-deps", f"--dest={folder}"]
        run = subprocess.run(
            [*command, *target.pip_flags(), requirement], capture_output=True, text=True
        )
        if run.returncode:
            raise KitError(
                f"pip found no wheel of {requirement} for Python {target.python} on "
                f"{target.machine} with glibc {target.glibc}. If it comes from a vendor's index, "
                f"name that in PIP_EXTRA_INDEX_URL. pip said:\n{run.stderr.strip()[-2000:]}"
            )
        [path] = folder.iterdir()
        return _read_wheel(path)
