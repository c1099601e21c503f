"""Files that a command writes when its work is done."""

from __future__ import annotations

import os
from pathlib import Path

from fd_backends.contract import ConfigError


def check_writable(*paths: Path | None) -> None:
    """Find a bad path out now, and not after a long run."""
    for path in filter(None, paths):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ConfigError(f"cannot write {path}: name a file in a folder that exists")


def write_text(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", errors="backslashreplace")
