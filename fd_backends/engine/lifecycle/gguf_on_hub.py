"""Hub names such as `owner/repo:Q4_K_M`: choosing one of a repository's GGUF files."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Final

from fd_backends.contract import ModelError

_NAME: Final = re.compile(r"([\w.-]+/[\w.-]+):([\w./-]+)")
_ENDING: Final = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_NO_MODEL: Final = re.compile(r"mmproj|imatrix|^mtp-", re.IGNORECASE)


def split_hub_name(name: str) -> tuple[str, str | None]:
    """Return a hub name's repository, and the quantization or the file that follows a colon."""
    found = _NAME.fullmatch(name)
    return (found[1], found[2]) if found else (name, None)


def choose_gguf(repository: str, tag: str, files: Iterable[str]) -> list[str]:
    """Return the file that has this name, or whose name ends with this tag, or all of its parts."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if _ENDING.search(file) and not _NO_MODEL.search(PurePosixPath(file).name):
            models.setdefault(_ENDING.sub("", file), []).append(file)
    ending = re.compile(rf"(^|[-./_]){re.escape(_ENDING.sub('', tag))}$", re.IGNORECASE)
    named = [name for name, parts in models.items() if tag in parts]
    if len(matches := named or [*filter(ending.search, models)]) != 1:
        problem = "several GGUF files" if matches else "no GGUF file"
        known = ", ".join(models[name][0] for name in matches or models) or "none at all"
        raise ModelError(f"{repository} has {problem} for {tag!r}; it has {known}")
    parts = models[matches[0]]
    whole = [one for one in parts if one[: -len(".gguf")] == matches[0]]
    return whole or parts  # A repository may have both forms.


def cached_snapshot(repository: str, revision: str | None) -> Path | None:
    """Return the folder of whichever of a revision's files have been downloaded."""
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    branch = root / "refs" / (revision or "main")
    commit = branch.read_text().strip() if branch.is_file() else revision
    return folder if commit and (folder := root / "snapshots" / commit).is_dir() else None
