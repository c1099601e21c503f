"""MkDocs hooks that lay the site out like the repository, and add the API reference.

The pages are written for a git host, so they link to the README and to source files by relative
paths. Here each page and each linked file gets its repository path in the site too. No link has to
be rewritten, and MkDocs' own validation reports every link that leads nowhere.
"""

from __future__ import annotations

import ast
import json
import posixpath
import re
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

from mkdocs.structure.files import File, Files, InclusionLevel

ROOT: Final = Path(__file__).resolve().parent.parent
_DOCUMENTED: Final = runpy.run_path(str(ROOT / "tools" / "documented.py"))  # A hook is no package.
_LINK_TARGET: Final = re.compile(r"\]\(([^)#:\s]+)[)#]")
_NOT_PUBLIC: Final = ("fd_backends.cli",)  # Its interface is the command line.
_MAX_HIGHLIGHTED_CHARACTERS: Final = 40_000


class _SourcePage(File):  # type: ignore[misc]
    """A page that shows a file or folder of the repository, whatever its name ends with."""

    def is_documentation_page(self) -> bool:
        """Have MkDocs render this file as a page."""
        return True

    def is_static_page(self) -> bool:
        """Keep MkDocs from copying this file as it is."""
        return False


def _public_packages() -> list[str]:
    """The packages that have an `__all__`, each after its parent."""
    folders = sorted(
        path.parent.relative_to(ROOT)
        for path in ROOT.glob("fd_backends/**/__init__.py")
        if "__all__" in path.read_text(encoding="utf-8")
    )
    return [name for folder in folders if (name := ".".join(folder.parts)) not in _NOT_PUBLIC]


def _reference_page(package: str, shown: frozenset[str]) -> str:
    """The page of a package, which lists only the names that are public."""
    folder = ROOT.joinpath(*package.split("."))
    source = (folder / "__init__.py").read_text(encoding="utf-8")
    exported = ast.literal_eval(source[source.index("__all__ = ") + 10 :].partition("]")[0] + "]")
    options = {"members": [name for name in exported if name in shown]}
    if package != _DOCUMENTED["SPECIFIED_BY_DOCSTRINGS"]:
        options["filters"] = [f"^({'|'.join(sorted(filter(str.isidentifier, shown)))})$", "!^_"]
    return f"# {package}\n\n::: {package}\n    options: {json.dumps(options)}\n"


def _linked_paths(page: File) -> Iterator[Path]:
    """The existing files and folders of the repository that a page links to."""
    for target in _LINK_TARGET.findall(page.content_string):
        path = (ROOT / posixpath.dirname(page.src_uri) / target).resolve()
        if ROOT in path.parents and path.exists():
            yield path


def _entries(folder: Path) -> list[Path]:
    """A folder's contents, without what building and running leave there."""
    leftover = re.compile(r"\..*|__pycache__|build|.*\.egg-info")
    return [path for path in sorted(folder.iterdir()) if not leftover.fullmatch(path.name)]


def _source_page(config: Any, path: Path) -> File:
    """A page with a file's text, or with links to a folder's contents."""
    name = path.relative_to(ROOT).as_posix()
    if path.is_dir():
        body = "\n".join(f"- [`{one.name}`]({path.name}/{one.name})" for one in _entries(path))
    else:
        text = path.read_text(encoding="utf-8", errors="replace")
        language = path.suffix[1:] if len(text) <= _MAX_HIGHLIGHTED_CHARACTERS else ""
        body = f"``````{language}\n{text}\n``````"
    page = _SourcePage(name, None, config.site_dir, False, dest_uri=f"{name}.html")
    page.content_string = f"---\nsearch: {{exclude: true}}\n---\n# `{name}`\n\n{body}\n"
    page.inclusion = InclusionLevel.NOT_IN_NAV
    return page


def on_config(config: Any) -> None:
    """Add the API reference to the navigation."""
    pages = [{package: f"api/{package}.md"} for package in _public_packages()]
    config.nav.append({"API reference": pages})


def on_files(files: Files, config: Any) -> Files:
    """Move the pages to their repository paths, and add the generated ones."""
    names = ["README.md", "CHANGELOG.md"]
    for file in list(files):
        if file.src_dir == config.docs_dir:
            files.remove(file)
            names.append(f"docs/{file.src_uri}")
    for name in names:
        files.append(File(name, str(ROOT), config.site_dir, False))

    linked = [path for page in files.documentation_pages() for path in _linked_paths(page)]
    while linked:
        path = linked.pop()
        if files.get_file_from_path(path.relative_to(ROOT).as_posix()) is None:
            files.append(_source_page(config, path))
            linked += _entries(path) if path.is_dir() else []

    shown = _DOCUMENTED["shown_words"]() | _DOCUMENTED["promised_words"]()
    for package in _public_packages():
        content = _reference_page(package, shown)
        files.append(File.generated(config, f"api/{package}.md", content=content))
    return files
