"""Which version of a model, its tokenizer and its adapter a job or a server's replicas run."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Final

from fd_backends.cli.engine_flags import Load
from fd_backends.contract import ModelError, weight_files
from fd_backends.engine.lifecycle.model_files import SMALL_FILES, ModelFiles
from fd_backends.support.checkpoint_files import ADAPTER_FILES, is_gguf
from fd_backends.support.folder_version import FileVersion

_CHUNK_BYTES: Final = 1 << 20
_HASHING_THREADS: Final = 8


class ModelVersion:
    """The files that a command's engines load.

    Making one pins `load` to the hub's present commits, and to the folders that links lead to now.
    """

    def __init__(self, load: Load) -> None:
        self._folders: dict[str, Path] = {}
        self._commits: dict[str, str] = {}
        options = load.options
        tokenizer = options.tokenizer or load.model
        is_apart = Path(tokenizer) != Path(load.model) or options.tokenizer_revision
        load.model, commit = self._add("model", load.model, options.revision)
        load.take(model=None, revision=commit, tokenizer=options.tokenizer and load.model)
        if is_apart:
            tokenizer, commit = self._add("tokenizer", tokenizer, options.tokenizer_revision)
            load.take(model=None, tokenizer=tokenizer, tokenizer_revision=commit)
        if isinstance(options.lora_adapter, str | Path):
            # No option names an adapter's revision, so one from the hub is given as its folder.
            (adapter := ModelFiles(options.lora_adapter, None)).fetch_adapter()
            self._folders["lora_adapter"] = adapter.folder
            load.take(model=None, lora_adapter=str(adapter.folder))
        self._stamps = self._present_stamps()

    def _add(self, option: str, name: str, revision: str | None) -> tuple[str, str | None]:
        """Returns a hub name and its commit, or a folder's real path and None."""
        files = ModelFiles(name, revision)
        if files.commit:
            self._commits[option] = files.commit + f" {files.folder.name}" * files.is_gguf
            return name, files.commit
        self._folders[option] = files.folder
        return str(files.folder), None

    def fingerprints(self) -> dict[str, str]:
        """By option, the hub's commit or a hash of the folder's files, which are read for it."""
        found = {option: f"commit {commit}" for option, commit in self._commits.items()}
        with ThreadPoolExecutor(_HASHING_THREADS) as pool:
            for option, folder in self._folders.items():
                hashes = b"".join(pool.map(_hash, _files(option, folder)))
                found[option] = f"sha256 {hashlib.sha256(hashes).hexdigest()}"
        return found

    def check_fingerprints(self, earlier: Mapping[str, str]) -> None:
        """Raise if the files differ from those of `earlier`, which may be another machine's."""
        for option, fingerprint in self.fingerprints().items():
            if fingerprint != earlier[option]:
                raise ModelError(
                    f"{self._folders[option]} holds another version than the server started with; "
                    "restore its files, or restart the server"
                )

    def check_unchanged(self) -> None:
        """Raise if an engine that has started by now may have loaded another version."""
        for option, stamps in self._present_stamps().items():
            if stamps != self._stamps[option]:
                raise ModelError(
                    f"the files in {self._folders[option]} changed while the job needed them; "
                    "give it a copy that nothing writes to"
                )

    def _present_stamps(self) -> dict[str, list[FileVersion | None]]:
        return {
            option: [FileVersion.of(path) for path in _files(option, folder)]
            for option, folder in self._folders.items()
        }


def _files(option: str, folder: Path) -> list[Path]:
    """The files that an engine may read. A trainer's state and a job's own files are left out."""
    paths = {path for pattern in (*SMALL_FILES, *ADAPTER_FILES) for path in folder.glob(pattern)}
    if option == "model" or is_gguf(folder):
        with contextlib.suppress(ModelError):  # Dummy weights need no file.
            paths.update(weight_files(folder))
    return sorted(filter(os.path.isfile, paths))


def _hash(path: Path) -> bytes:
    digest = hashlib.sha256(os.fsencode(path.name))
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.digest()
