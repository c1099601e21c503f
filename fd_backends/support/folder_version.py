"""Telling whether a checkpoint's files are still the ones that were checked."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import signal
import sys
import time
from pathlib import Path
from typing import Final, NamedTuple

from fd_backends.errors import ModelError
from fd_backends.support.checkpoint_files import (
    ADAPTER_FILES,
    DESCRIBING_FILES,
    INDEX_FILE,
    SINGLE_FILE,
    real_path,
    weight_files,
)

_CLOCK_TICK_SECONDS: Final = 0.02  # Linux may give writes up to 10 ms apart the same time.
_QUIET_SECONDS: Final = 1.0  # The longest pause that a writer is expected to make between shards.
_LOCAL_FILE_SYSTEMS: Final = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay")


class FileVersion(NamedTuple):
    """What changes when a file is replaced or written to."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int
    """Unlike `modified_ns`, a writer cannot set it back."""
    attributes: tuple[int, ...]
    """Its mode, owners and number of links. A change in these moves `changed_ns` too."""

    @classmethod
    def of(cls, file: Path | int) -> FileVersion | None:
        """The version of a path or of an open descriptor. None if there is no such file."""
        try:
            stat = os.stat(file)
        except OSError:
            return None
        attributes = stat.st_mode, stat.st_uid, stat.st_gid, stat.st_nlink
        return cls(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, attributes)


def _is_same_save(now: FileVersion | None, then: FileVersion | None) -> bool:
    """Whether a file is untouched, or has only been given other attributes."""
    if now is None or then is None or now.attributes == then.attributes:
        return now == then
    return now[:3] == then[:3]


def changed_error(path: Path) -> ModelError:
    """The error for a file that is no longer the one that was checked."""
    return ModelError(
        f"{path} changed while the checkpoint was being read; try again once it has been saved"
    )


class FolderVersion:
    """The versions of a checkpoint's or an adapter's files at one moment.

    Make it before reading any of them, and call `require_unchanged` before using what was read.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = real_path(folder)
        self._files = {
            path: FileVersion.of(path) for path in map(self.folder.joinpath, DESCRIBING_FILES)
        }
        self._shards: list[Path] = []
        with contextlib.suppress(ModelError):  # Whoever needs the weights says what is wrong.
            self._shards = weight_files(self.folder)
        self._files = {path: FileVersion.of(path) for path in self._shards} | self._files
        newest = max((one.changed_ns for one in self._files.values() if one), default=0)
        if abs(time.time_ns() - newest) < _CLOCK_TICK_SECONDS * 1e9:
            time.sleep(_CLOCK_TICK_SECONDS)  # From then on, any write gives a new version.

    def __getitem__(self, path: Path) -> FileVersion | None:
        return self._files.get(path)

    def has_weights_of(self, earlier: FolderVersion) -> bool:
        """Whether the model's weights are still those of `earlier`. Other files may differ."""
        weights = self.folder / SINGLE_FILE, self.folder / INDEX_FILE, *self._shards
        return self.folder == earlier.folder and all(
            _is_same_save(self[path], earlier[path]) for path in weights
        )

    def has_new_adapter(self, earlier: FolderVersion) -> bool:
        """Whether an adapter's tensors have been saved here since `earlier`."""
        path = self.folder / ADAPTER_FILES[1]
        return self[path] is not None and not _is_same_save(self[path], earlier[path])

    def require_unchanged(self) -> None:
        """Raise `ModelError` if a file has changed, or is still being written."""
        for path in [*self._files, *self._next_shards()]:
            if _is_open_for_writing(path):
                raise ModelError(
                    f"{path} is open for writing; try again once it has been saved and closed"
                )
        for path, version in self._files.items():
            if FileVersion.of(path) != version:
                raise changed_error(path)

    def _next_shards(self) -> list[Path]:
        """If a sharded save may be under way, the temporary files that its next shard could be.

        transformers writes the index last, so a newer shard is a reason to wait and see.
        """
        index = self[self.folder / INDEX_FILE]
        times = [version.changed_ns for path in self._shards if (version := self[path])]
        if len(times) < 2 or not index or max(times) <= index.changed_ns:
            return []
        age = (time.time_ns() - max(times)) / 1e9
        time.sleep(min(_QUIET_SECONDS, max(0, _QUIET_SECONDS - age)))
        return [*self.folder.glob(".tmp*"), *self.folder.glob("*model*.safetensors?*")]

    def require_whole_save(self, earlier: FolderVersion) -> None:
        """Raise `ModelError` if only some of the shards have been saved again since `earlier`."""
        kept: list[str] = []
        saved: list[str] = []
        for path in self._shards:
            if (now := self[path]) and (then := earlier[path]):
                is_kept = now[:3] == then[:3]  # A new link or owner is no new save.
                (kept if is_kept else saved).append(path.name)
        if kept and saved:
            raise ModelError(
                f"{self.folder} mixes two checkpoints: {saved[0]} has been saved again since the "
                f"folder was last loaded, and {kept[0]} has not. Try again once every shard has "
                "been saved, or touch the shards that are meant to stay"
            )


def _is_open_for_writing(path: Path) -> bool:
    """Linux refuses a read lease on such a file. Where that cannot be asked, the answer is no."""
    if sys.platform != "linux":
        return False
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        # A writer that comes during the lease sends a signal. The usual SIGIO ends a process.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return error.errno == errno.EAGAIN and _is_local(os.fstat(descriptor).st_dev)
    finally:
        os.close(descriptor)
    return False


def _is_local(device: int) -> bool:
    """A network file system also refuses leases on files that nobody writes."""
    number = f"{os.major(device)}:{os.minor(device)}"
    with contextlib.suppress(OSError):
        for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if mount.split()[2] == number:
                return mount.partition(" - ")[2].split()[0] in _LOCAL_FILE_SYSTEMS
    return False
