"""`fd-backends new-backend`."""

from __future__ import annotations

import re
import shlex
from importlib import resources
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from fd_backends.contract import ConfigError
from fd_backends.plugins import discover
from fd_backends.support.safe_output import harmless


def new_backend(
    name: Annotated[str, Argument(help="The backend's name, such as acme.")],
    ops: Annotated[
        Literal["torch", "paddle"], Option(help="The portable Ops to build on.")
    ] = "torch",
    static: Annotated[
        bool, Option("--static", help="For a chip that compiles a program for each shape.")
    ] = False,
    output: Annotated[
        Path | None, Option(help="A new folder; by default, fd-backends-NAME.")
    ] = None,
) -> None:
    """Write a working backend package, to be made a vendor's own."""
    import jinja2

    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or len(name) > 40:
        raise ConfigError(
            f"the name {name!r} must be at most 40 lower-case letters and digits, "
            "joined by - or _, and start with a letter"
        )
    if static and ops != "torch":
        raise ConfigError(f"--static builds on the torch ops; leave out --ops {ops}")
    package = f"fd_backends_{name.replace('-', '_')}"
    plugins = discover()
    if name in ("auto", *plugins.backends) or package in {
        entry.partition(".")[0] for entry in plugins.entry_points.values()
    }:
        raise ConfigError(f"the name {name!r} is taken")
    folder = output or Path(f"fd-backends-{name}")
    if folder.exists() and any(folder.iterdir()):
        raise ConfigError(f"{folder} exists and is not empty; name another with --output")

    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    title = "".join(part.title() for part in re.split("[-_]", name))
    for target in (
        "README.md",
        "pyproject.toml",
        f"{package}/__init__.py",
        f"{package}/ops.py",
        "tests/test_conformance.py",
        ".github/workflows/conformance.yml",
    ):
        file = "static_ops.py" if static and target.endswith("/ops.py") else Path(target).name
        source = resources.files(__package__).joinpath("templates", f"{file}.jinja")
        template = environment.from_string(source.read_text(encoding="utf-8"))
        (folder / target).parent.mkdir(parents=True, exist_ok=True)
        (folder / target).write_text(
            template.render(name=name, title=title, package=package, framework=ops, static=static),
            encoding="utf-8",
        )
    install = f"pip install --no-deps -e {shlex.quote(str(folder.absolute()))}"
    print(harmless(f"Wrote {folder}. Next:\n  {install}\n  fd-backends conform --backend {name}"))
