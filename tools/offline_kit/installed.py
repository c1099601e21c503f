"""Reading which packages a machine has, from the saved output of `pip list` or `pip freeze`."""

from __future__ import annotations

import codecs
import json
import re
from pathlib import Path
from typing import Final, TypeAlias

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from tools.offline_kit.errors import KitError

Installed: TypeAlias = dict[str, Version | None]
"""Each package's version, by its canonical name. None if the list does not give the version."""

# Comments, the head of `pip list`'s table, and what pip says beside its output.
_REMARK: Final = re.compile(
    r"#|Package\s+Version\b|[- ]+$|\[notice\]|(WARNING|DEPRECATION):|You should consider upgrading"
)
_ENTRIES: Final = tuple(
    re.compile(pattern)
    for pattern in (
        r"(?P<name>[\w.-]+)\s*===?\s*(?P<version>[^\s;#]+)(\s+#.*)?",  # pip freeze
        r"(?P<name>[\w.-]+)\s+@\s+\S+/[\w.]+-(?P<version>\d[^-/]*)-[^/]+\.whl(#\S*)?",
        r"(?P<name>[\w.-]+)\s+@\s+\S.*",  # How pip freeze shows a package from conda or a folder.
        r"-e\s.*[#&]egg=(?P<name>[\w.-]+).*",
        r"(?P<name>[\w.-]+)\s+(?P<version>\d\S*)(\s.*)?",  # pip list; a location may follow.
        r"(?P<name>[\w.-]+)",
    )
)
# pip freeze names an editable package that has no remote only in a comment above its path.
_EDITABLE: Final = re.compile(r"# Editable .*\((\S+==\S+)\)\s*\n-e .*")


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        # PowerShell's `>` writes UTF-16.
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return content.decode("utf-16" if is_wide else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise KitError(f"cannot read the list of packages in {path}: {error}") from error


def _lines(path: Path) -> list[str]:
    text = _read_text(path)
    if not re.match(r"\s*\[\s*[{\]]", text):
        return _EDITABLE.sub(r"\1\n", text).splitlines()
    try:
        packages = json.JSONDecoder().raw_decode(text.lstrip())[0]  # A notice may follow.
        return [f"{package['name']}=={package['version']}" for package in packages]
    except (ValueError, LookupError, TypeError) as error:
        raise KitError(f"{path} is not the output of `pip list --format=json`: {error}") from error


def _parse(line: str) -> tuple[str, Version | None]:
    for pattern in _ENTRIES:
        if match := pattern.fullmatch(line):
            name = canonicalize_name(match["name"], validate=True)
            version = match.groupdict().get("version")
            try:
                return name, Version(version.replace("%2B", "+")) if version else None
            except InvalidVersion:
                if not version or not version[0].isdigit():
                    raise
                return name, None  # Distributions ship versions such as 1.1build1.
    raise InvalidName(line)


def read_installed(path: Path) -> Installed:
    """Read the packages from a file that `pip list`, in any format, or `pip freeze` has written."""
    installed: Installed = {}
    for number, line in enumerate(map(str.strip, _lines(path)), 1):
        if not line or _REMARK.match(line):
            continue
        try:
            name, version = _parse(line)
        except (InvalidName, InvalidVersion) as error:
            raise KitError(
                f"{path}, line {number}: {line!r} is not a line of `pip list` or `pip freeze`"
            ) from error
        if version and installed.get(name) not in (None, version):
            raise KitError(f"{path} gives {name} two versions: {installed[name]} and {version}")
        installed[name] = version or installed.get(name)
    if not installed:
        raise KitError(f"{path} lists no package; for a machine that has none, give no list")
    return installed
