"""Installs this kit with no network, and starts the checks of its backend.

Run it with the Python that has the machine's packages. That Python is never changed: everything
goes into one folder, which PYTHONPATH then names. Any other options go to the checks.
"""

# This file is copied into each kit, where it can count on the standard library alone.

from __future__ import annotations

import argparse
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Any

KIT = Path(__file__).resolve().parent


def check_machine(manifest: dict[str, Any]) -> None:
    """Stop if the kit is for another machine, or was not copied whole."""
    wanted = manifest["python"], manifest["machine"]
    found = ".".join(platform.python_version_tuple()[:2]), platform.machine()
    if found != wanted:
        sys.exit(
            f"This kit is for Python {' on '.join(wanted)}, and {sys.executable} is Python "
            f"{' on '.join(found)}. Run it with another Python, or make another kit."
        )
    for name in ("source.tar.gz", *(f"wheels/{wheel}" for wheel in manifest["wheels"])):
        if not (KIT / name).is_file():
            sys.exit(f"The kit lacks {name}. Copy its whole folder again.")


def check_packages(expected: dict[str, str], site: Path) -> None:
    """Stop if a package that the kit left out is not on this machine in a version that fits."""
    sys.path.insert(0, str(site))  # The kit carries `packaging` if the machine's list lacked it.
    problems = []
    for name, versions in expected.items():
        try:
            version = metadata.version(name)
            from packaging.specifiers import SpecifierSet
        except ImportError as error:  # PackageNotFoundError is one.
            problems.append(f"{error.name} is not installed")
            continue
        if versions and not SpecifierSet(versions).contains(version, prereleases=True):
            problems.append(f"{name} is {version}, and {versions} is needed")
    if problems:
        sys.exit(
            f"The kit left out packages that {sys.executable} lacks: "
            f"{'; '.join(dict.fromkeys(problems))}. Make it again from this Python's `pip list`."
        )


def search_paths(site: Path) -> dict[str, str]:
    """Return the environment variables that lead to the installed packages and commands."""
    return {
        name: os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))
        for name, folder in (("PYTHONPATH", site), ("PATH", site / "bin"))
    }


def pip_install(site: Path, into: Path, *sources: Path) -> None:
    """Install wheels or source folders into the folder `into`, with no network."""
    # The machine's own settings for pip, such as its indexes and constraints, do not apply.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    environment.update(
        search_paths(site), PIP_CONFIG_FILE=os.devnull, PIP_ROOT_USER_ACTION="ignore"
    )
    for wheel in KIT.glob("wheels/pip-*.whl"):  # pip can run from inside its own wheel.
        environment["PYTHONPATH"] = os.pathsep.join([str(wheel), environment["PYTHONPATH"]])
    command = [
        sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check",
        "--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--no-cache-dir",
        f"--target={into}", *map(str, sources),
    ]  # fmt: skip
    if status := subprocess.call(command, env=environment, stdout=sys.stderr):
        sys.exit(f"Installing failed: pip's exit status was {status}, and its messages are above.")


def install(manifest: dict[str, Any], folder: Path) -> Path:
    """Install the kit under `folder`, unless that is done already. Return the packages' folder."""
    site, owner, done = folder / "site", folder / "made-by-offline-kit", folder / "finished"
    identity = f"{manifest['id']} {sys.executable}"
    if done.exists() and done.read_text() == identity:
        return site
    if folder.exists() and any(folder.iterdir()) and not owner.exists():
        sys.exit(f"{folder} holds other files. Name a new or empty folder with --into.")
    try:
        done.unlink(missing_ok=True)
        if site.exists():
            shutil.rmtree(site)
        site.mkdir(parents=True)
        owner.touch()
    except OSError as error:
        sys.exit(f"Cannot install into {folder}: {error}. Name another folder with --into.")
    print(f"Installing into {folder}, and compiling the `cpu` backend.", file=sys.stderr)
    if wheels := [KIT / "wheels" / name for name in manifest["wheels"]]:
        pip_install(site, site, *wheels)
    check_packages(manifest["expected"], site)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        with tarfile.open(KIT / "source.tar.gz") as archive:
            if hasattr(tarfile, "data_filter"):
                archive.extraction_filter = tarfile.data_filter
            archive.extractall(scratch)
        [source] = Path(scratch).iterdir()
        built = Path(scratch, "built")  # pip would not add to the `bin` that the wheels have made.
        pip_install(site, built, source)
        shutil.copytree(built, site, dirs_exist_ok=True)
        shutil.copytree(source / "benchmarks", site / "benchmarks")  # It is not in the wheel.
    done.write_text(identity)
    return site


def checks(backend: str, results: Path) -> list[str]:
    """Return the command that checks a backend, and leaves its reports in the folder `results`."""
    if backend == "gpu":
        return [sys.executable, "-m", "benchmarks.gpu", str(results)]
    flags = f"--backend={backend}", f"--report={results / backend}.json"
    return [sys.executable, "-m", "fd_backends", "conform", *flags]


def main() -> None:
    """Install the kit, and then start the checks or print the variables to set."""
    parser = argparse.ArgumentParser(
        usage="%(prog)s (RESULTS [options of the checks] | --install-only) [--into FOLDER]",
        description=__doc__,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--into", type=Path, default=KIT / "installed", metavar="FOLDER", help="where to install")
    add("--install-only", action="store_true", help="install, and print the variables to set")
    arguments, rest = parser.parse_known_args()
    if arguments.install_only and rest:
        parser.error(f"--install-only starts no checks, so it cannot use {shlex.join(rest)}")
    if not arguments.install_only and (not rest or rest[0].startswith("-")):
        parser.error("name the folder for the results first")
    manifest = json.loads((KIT / "kit.json").read_text())
    check_machine(manifest)
    variables = search_paths(install(manifest, arguments.into.resolve()))
    if arguments.install_only:
        print(*(f"export {n}={shlex.quote(value)}" for n, value in variables.items()), sep="\n")
        return
    (results := Path(rest[0])).mkdir(parents=True, exist_ok=True)
    command = [*checks(manifest["backend"], results), *rest[1:]]
    os.execve(command[0], command, {**os.environ, **variables})  # Signals then reach the checks.


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"error: {error}")
