"""`DiskCache`: results that a later process may take instead of importing the code behind them."""

from __future__ import annotations

import hashlib
import importlib.util
import logging
import os
import pickle
import stat
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Final, TypeVar

import psutil

from fd_backends.support.folder_version import FileVersion

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")
_MAX_ENTRIES: Final = 64


class DiskCache:
    """Keeps a pure function's results in the folder `name` of the user's cache.

    As with Python's bytecode, an entry holds only while its sources are unchanged. These are the
    files of all modules that had been imported from `packages` when the result was computed.
    A cache that cannot be used costs time, and changes no result.
    """

    def __init__(self, name: str, packages: Collection[str]) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._folder = Path(home, "fd-backends", name)
        self._packages = packages

    def get(self, key: object, compute: Callable[[], _Result]) -> _Result:
        """Return the result that is stored for `key`, or else compute and store it."""
        path = None
        try:
            path = self._path(key)
            stored: _Result = _read(path)
        except Exception as error:  # A damaged pickle can raise anything.
            logger.debug("%s has no usable entry: %r", self._folder, error)
        else:
            return stored
        result = compute()
        try:
            if path:
                self._write(path, result)
        except Exception as error:
            logger.debug("cannot store an entry in %s: %r", self._folder, error)
        return result

    def _path(self, key: object) -> Path:
        if not self._folder.is_absolute():
            raise ValueError("the user has no home folder")
        # Another environment has other sources, though those of the first are unchanged.
        places = [spec and spec.origin for spec in map(importlib.util.find_spec, self._packages)]
        return self._folder / hashlib.sha256(pickle.dumps((key, places, sys.version))).hexdigest()

    def _write(self, path: Path, result: object) -> None:
        entry = pickle.dumps((self._sources(), pickle.dumps(result)))
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, unfinished = tempfile.mkstemp(dir=self._folder)
        with open(descriptor, "wb") as file:
            file.write(entry)
        os.replace(unfinished, path)
        for old in sorted(self._folder.iterdir(), key=os.path.getmtime)[:-_MAX_ENTRIES]:
            old.unlink()

    def _sources(self) -> dict[str, FileVersion | None]:
        modules = (m for n, m in sys.modules.copy().items() if n.split(".")[0] in self._packages)
        # A lazy module would take a missing attribute for something to import.
        files = filter(
            None, (getattr(module, "__dict__", {}).get("__file__") for module in modules)
        )
        sources = {file: FileVersion.of(Path(file)) for file in files}
        started = psutil.Process().create_time()
        for file, version in sources.items():
            if version and version.changed_ns > started * 1e9:
                raise ValueError(f"{file} may have changed since this process imported it")
        return sources


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        found = os.fstat(file.fileno())
        if found.st_uid != os.getuid() or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError("another user could have written it, and a pickle runs code")
        sources, result = pickle.load(file)
    for source, version in sources.items():
        if FileVersion.of(Path(source)) != version:
            raise ValueError(f"{source} has changed")
    return pickle.loads(result)
