"""Collects what a machine with no network needs to install the project and check a backend."""

from __future__ import annotations

import argparse
import json
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from packaging.utils import canonicalize_name
from packaging.version import Version

from tools.offline_kit.errors import KitError
from tools.offline_kit.installed import Installed, read_installed
from tools.offline_kit.project import Project, build_source
from tools.offline_kit.selection import Selection, Selector
from tools.offline_kit.target import Target
from tools.offline_kit.wheels import Downloader, tested_versions

_ROOT: Final = Path(__file__).resolve().parents[2]
_KIT_FILES: Final = {"installed", "kit.json", "run.py", "source.tar.gz", "wheels"}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.offline_kit", description=__doc__)
    add = parser.add_argument
    add("--python", required=True, help="the machine's Python, such as 3.12")
    add("--backend", required=True, help="the backend to check; its extra is included")
    add("--installed", type=Path, help="the machine's `pip list` or `pip freeze`, in a file")
    add("--extras", default="", help="more extras of the project, separated by commas")
    add("--machine", default="x86_64", help="what `uname -m` prints there (x86_64)")
    add("--glibc", default="2.31", help="what `ldd --version` prints there, or less (2.31)")
    add("--output", type=Path, default=Path("dist/offline-kit"), help="the kit's folder")
    arguments = parser.parse_args()
    for name, pattern, example in (
        ("python", r"3\.\d+(\.\d+)?", "3.12"),
        ("glibc", r"2\.\d+", "2.31"),
        ("machine", r"\w+", "x86_64"),
    ):
        if not re.fullmatch(pattern, value := getattr(arguments, name)):
            parser.error(f"--{name} takes a value such as {example}, and not {value!r}")
    return arguments


def _check_backend(name: str) -> None:
    from fd_backends.plugins import discover

    if name not in (known := discover().backends):
        raise KitError(f"there is no backend named {name!r}; there are: {', '.join(sorted(known))}")


def _check_output(folder: Path) -> None:
    """An earlier kit is replaced, but no file of the user's own is ever removed."""
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if foreign := sorted(names - _KIT_FILES if "kit.json" in names else names):
        raise KitError(
            f"{folder} holds {foreign[0]}, which is no part of a kit; choose another folder"
        )


def write_kit(
    folder: Path, project: Project, selection: Selection, target: Target, backend: str
) -> None:
    """Make the kit in `folder`, in place of an earlier one."""
    _check_output(folder)
    for name in ("installed", "wheels"):
        if (folder / name).exists():
            shutil.rmtree(folder / name)
    (folder / "wheels").mkdir(parents=True)
    manifest = {
        "id": uuid.uuid4().hex,
        "python": target.python_series,
        "machine": target.machine,
        "backend": backend,
        "wheels": sorted(wheel.path.name for wheel in selection.carried.values()),
        "expected": {name: str(versions) for name, versions in sorted(selection.expected.items())},
    }
    (folder / "kit.json").write_text(json.dumps(manifest, indent=1) + "\n")
    for wheel in selection.carried.values():
        shutil.copy(wheel.path, folder / "wheels")
    shutil.copy(project.sdist, folder / "source.tar.gz")
    shutil.copy(Path(__file__).with_name("run.py"), folder)


def _describe(folder: Path, selection: Selection, installed: Installed) -> Sequence[str]:
    lines = [
        f"{wheel.path.stat().st_size / 2**20:7.1f} MiB  {name} {wheel.version}"
        + (f", in place of the machine's {installed[name]}" if name in installed else "")
        for name, wheel in sorted(selection.carried.items())
    ]
    lines.append(f"Left out, because the machine has them: {len(selection.expected)} packages.")
    if unsure := [f"{n}{v}" for n, v in selection.expected.items() if v and not installed[n]]:
        lines.append(
            "The list gives no version for these, so run.py will check them on the machine: "
            + " ".join(sorted(unsure))
        )
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return [
        *lines,
        f"The kit in {folder} takes {size / 2**20:.1f} MiB. Copy it to the machine, and run:",
        f"  python3 {folder.resolve().name}/run.py results",
    ]


def make_kit(arguments: argparse.Namespace, scratch: Path) -> None:
    """Build the source, download the wheels that the target lacks, and write the kit."""
    target = Target(
        python=Version(arguments.python), machine=arguments.machine, glibc=Version(arguments.glibc)
    )
    installed = read_installed(arguments.installed) if arguments.installed else {}
    _check_output(arguments.output)
    _check_backend(arguments.backend)
    project = build_source(_ROOT, scratch / "source")
    extras = arguments.extras.replace(",", " ").split()
    if canonicalize_name(arguments.backend) in (project.metadata.provides_extra or ()):
        extras.append(arguments.backend)
    requirements = project.requirements(target, extras)
    downloader = Downloader(target, scratch, tested_versions(_ROOT / "constraints.txt", target))
    selection = Selector(target, installed, downloader.fetch).select(requirements)
    write_kit(arguments.output, project, selection, target, arguments.backend)
    print(*_describe(arguments.output, selection, installed), sep="\n")


if __name__ == "__main__":
    try:
        with tempfile.TemporaryDirectory() as temporary:
            make_kit(_parse_arguments(), Path(temporary))
    except (KitError, OSError) as error:
        sys.exit(f"error: {error}")
