"""An entry is used only while nothing that it came from has changed."""

import itertools
import os
import sys
import time
from types import ModuleType

import psutil
import pytest

from fd_backends.support import disk_cache
from fd_backends.support.disk_cache import DiskCache


@pytest.fixture
def source(tmp_path, monkeypatch):
    """The file of the imported module `json.extra`, which is older than this process."""
    (path := tmp_path / "extra.py").write_text("a = 1")
    (module := ModuleType("json.extra")).__file__ = str(path)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(psutil.Process, "create_time", lambda self: time.time() + 1)
    return path


@pytest.fixture
def get(source, tmp_path, monkeypatch):
    """Ask a new cache for a key. Each computation gives the next number, from 0."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    numbers = itertools.count()
    return lambda key="key": DiskCache("numbers", ["json"]).get(key, lambda: next(numbers))


def test_each_key_is_computed_once_and_the_oldest_entries_go(get, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MAX_ENTRIES", 2)
    assert get("a") == 0
    os.utime(*tmp_path.glob("*/numbers/*"), (0, 0))
    assert [*map(get, "babcba")] == [1, 0, 1, 2, 1, 3]


@pytest.mark.parametrize(
    "change",
    [
        lambda source, entry: source.write_text("a = 22"),
        lambda source, entry: source.unlink(),
        lambda source, entry: entry.write_bytes(entry.read_bytes()[:-9]),
        lambda source, entry: entry.chmod(0o666),
    ],
    ids=["source-edited", "source-removed", "entry-damaged", "entry-open-to-others"],
)
def test_an_entry_that_cannot_be_trusted_is_replaced(get, source, tmp_path, change):
    assert get() == 0
    change(source, *tmp_path.glob("*/numbers/*"))
    assert (get(), get()) == (1, 1)


def test_nothing_is_stored_by_a_process_that_is_older_than_a_source(get, monkeypatch):
    monkeypatch.setattr(psutil.Process, "create_time", lambda self: time.time() - 60)
    assert (get(), get()) == (0, 1)


def test_without_a_folder_or_a_key_that_pickles_it_only_computes(get, source, monkeypatch):
    assert (get(get), get(get)) == (0, 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))
    assert (get(), get()) == (2, 3)
