"""The project's source distribution, and what its own files say that it needs."""

from __future__ import annotations

import re
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from build import ProjectBuilder
from packaging.metadata import Metadata
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tools.offline_kit.errors import KitError
from tools.offline_kit.target import Target


@dataclass(frozen=True, slots=True)
class Project:
    """The project's source distribution, with what it needs to be built and run.

    It travels as source, because its compiled extension must match the other machine's libraries.
    """

    sdist: Path
    metadata: Metadata
    build_requirements: tuple[Requirement, ...]

    def requirements(self, target: Target, extras: Sequence[str]) -> list[Requirement]:
        """Return what the project needs to build and run on the target, with these extras."""
        if (pythons := self.metadata.requires_python) and target.python not in pythons:
            raise KitError(f"the project needs Python {pythons}, and not {target.python}")
        offered = self.metadata.provides_extra or []
        if unknown := [extra for extra in extras if canonicalize_name(extra) not in offered]:
            raise KitError(
                f"there is no extra named {unknown[0]!r}; there are: {', '.join(offered)}"
            )
        on_target = {"sys_platform": "linux", "python_version": target.python_series}
        return [
            Requirement(str(one).partition(";")[0])
            for one in (*(self.metadata.requires_dist or ()), *self.build_requirements)
            if not one.marker
            or any(one.marker.evaluate(on_target | {"extra": e}) for e in ("", *extras))
        ]


def _build_tools(root: Path) -> list[str]:
    """What the build backend would fetch for itself, and what the kit's script uses."""
    oldest = re.findall(
        r"cmake_minimum_required\(VERSION (\d+\.\d+)", (root / "CMakeLists.txt").read_text()
    )
    return [f"cmake>={oldest[0]}", "ninja", "packaging", "pip"]


def build_source(root: Path, folder: Path) -> Project:
    """Build the source distribution of the checkout `root` into the empty folder."""
    command = [sys.executable, "-m", "build", "--sdist", f"--outdir={folder}", str(root)]
    run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if run.returncode:
        raise KitError(f"building the source distribution failed:\n{run.stdout.strip()[-2000:]}")
    [sdist] = folder.iterdir()
    with tarfile.open(sdist) as archive:
        described = archive.extractfile(f"{sdist.name.removesuffix('.tar.gz')}/PKG-INFO")
        assert described, "PKG-INFO is a plain file in every source distribution"
        metadata = Metadata.from_email(described.read(), validate=False)
    building = [*sorted(ProjectBuilder(root).build_system_requires), *_build_tools(root)]
    return Project(sdist, metadata, tuple(map(Requirement, building)))
