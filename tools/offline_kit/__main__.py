"""Collects what a machine with no network needs to install the project and check a backend."""

from __future__ import annotations

import argparse
import json
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Final

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from tools.offline_kit.errors import KitError
from tools.offline_kit.installed import Installed, read_installed
from tools.offline_kit.project import Project, build_source
from tools.offline_kit.target import Target
from tools.offline_kit.wheels import download, resolve

_ROOT: Final = Path(__file__).resolve().parents[2]
_KIT_FILES: Final = {"installed", "kit.json", "run.py", "source.tar.gz", "wheels"}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.offline_kit", description=__doc__)
    add = parser.add_argument
    add("--python", required=True, help="the machine's Python, such as 3.12")
    add("--backend", required=True, help="the backend to check; its extra is included")
    add("--installed", type=Path, help="the machine's `pip list` or `pip freeze`, in a file")
    add("--wheels", type=Path, help="a folder of wheels to carry, such as a vendor's Paddle")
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


def _check_backend(name: str, at_hand: Collection[str]) -> None:
    """A vendor's build of Paddle is never asked of an index, where anyone could take its name."""
    from fd_backends.plugins import discover

    if name not in (known := discover().backends):
        raise KitError(f"there is no backend named {name!r}; there are: {', '.join(sorted(known))}")
    if (build := getattr(known[name], "distribution", None)) and build not in at_hand:
        raise KitError(
            f"the backend {name!r} needs {build}, which the machine's list lacks; download it from "
            "its vendor into a folder, and name that in WHEELS (see docs/installing.md)"
        )


def _own_wheels(folder: Path | None) -> dict[str, Path]:
    if folder is None:
        return {}
    if not (paths := sorted(folder.resolve().glob("*.whl"))):
        raise KitError(f"{folder} holds no wheel")
    return {parse_wheel_filename(path.name)[0]: path for path in paths}


def _check_output(folder: Path) -> None:
    """An earlier kit is replaced, but no file of the user's own is ever removed."""
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if foreign := sorted(names - _KIT_FILES if "kit.json" in names else names):
        raise KitError(
            f"{folder} holds {foreign[0]}, which is no part of a kit; choose another folder"
        )


def write_kit(
    folder: Path,
    project: Project,
    wheels: Sequence[Path],
    expected: Mapping[str, str],
    target: Target,
    backend: str,
) -> None:
    """Make the kit in `folder`, in place of an earlier one.

    `expected` gives each package that is left out, with the versions that would do.
    """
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
        "wheels": [wheel.name for wheel in wheels],
        "expected": dict(expected),
    }
    (folder / "kit.json").write_text(json.dumps(manifest, indent=1) + "\n")
    for wheel in wheels:
        shutil.copy(wheel, folder / "wheels")
    shutil.copy(project.sdist, folder / "source.tar.gz")
    shutil.copy(Path(__file__).with_name("run.py"), folder)


def _describe(
    folder: Path, wheels: Sequence[Path], expected: Mapping[str, str], installed: Installed
) -> Sequence[str]:
    lines = []
    for wheel in wheels:
        name, version, *_ = parse_wheel_filename(wheel.name)
        replaced = f", in place of the machine's {installed[name]}" if name in installed else ""
        lines.append(f"{wheel.stat().st_size / 2**20:7.1f} MiB  {name} {version}{replaced}")
    lines.append(f"Left out, because the machine has them: {len(expected)} packages.")
    if unsure := [f"{name}{fit}" for name, fit in expected.items() if fit and not installed[name]]:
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
    own = _own_wheels(arguments.wheels)
    _check_backend(arguments.backend, {*installed, *own})
    project = build_source(_ROOT, scratch / "source")
    extras = arguments.extras.replace(",", " ").split()
    if canonicalize_name(arguments.backend) in (project.metadata.provides_extra or ()):
        extras.append(arguments.backend)
    requirements = project.requirements(target, extras)
    wanted = [*map(str, requirements), *(f"{name} @ {path.as_uri()}" for name, path in own.items())]
    kept = {name: version for name, version in installed.items() if name not in own}
    resolution = resolve(wanted, target, kept, (_ROOT / "constraints.txt").read_text(), scratch)
    wheels = download(resolution.carried, target, scratch / "wheels")
    expected = {
        name: str(SpecifierSet(",".join(str(r.specifier) for r in requirements if r.name == name)))
        for name in resolution.expected
    }
    write_kit(arguments.output, project, wheels, expected, target, arguments.backend)
    print(*_describe(arguments.output, wheels, expected, installed), sep="\n")


if __name__ == "__main__":
    try:
        with tempfile.TemporaryDirectory() as temporary:
            make_kit(_parse_arguments(), Path(temporary))
    except (KitError, OSError) as error:
        sys.exit(f"error: {error}")
