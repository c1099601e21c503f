"""A model's files, in a folder or on the hub. Weights are fetched once the rest is known to fit."""

from __future__ import annotations

import contextlib
import glob
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Final

from fd_backends.contract import (
    ConfigError,
    ModelError,
    ModelInfo,
    ModelRunner,
    ModelSpec,
    UnsupportedError,
    weight_files,
)
from fd_backends.engine.lifecycle.config_overrides import with_overrides
from fd_backends.engine.lifecycle.gguf_on_hub import cached_snapshot, choose_gguf, split_hub_name
from fd_backends.engine.lora.adapter import holds_adapter
from fd_backends.support.checkpoint_files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILES,
    INDEX_FILE,
    SINGLE_FILE,
    is_gguf,
    real_path,
)
from fd_backends.support.folder_version import FolderVersion
from fd_backends.support.gguf.config import read_gguf_config
from fd_backends.support.gguf.file import GgufFile
from fd_backends.support.gguf.generation import read_gguf_generation
from fd_backends.support.multimodal import text_options

logger = logging.getLogger(__name__)

SMALL_FILES: Final = (
    "*config.json", "tokenizer.*", "special_tokens_map.json", "added_tokens.json", "vocab.*",
    "merges.txt", "*.model", "*.tiktoken", "tekken.json", "chat_template.*",
    "additional_chat_templates/*",
)  # fmt: skip
"""Patterns for all that the engine, or transformers' tokenizers, may read beside the weights."""
_USUAL_SMALL_FILES: Final = (
    *(name for name in SMALL_FILES if "*" not in name), "generation_config.json",
    "quantize_config.json", ADAPTER_CONFIG_FILE, INDEX_FILE, "tokenizer.json", "tokenizer.model",
    "tokenizer_config.json", "vocab.json", "chat_template.jinja", "chat_template.json",
    "tiktoken.model",
)  # fmt: skip
"""The names that those patterns usually stand for, for a mirror that lists no files."""


class _NotFetchedError(ModelError):
    """The hub did not hand over some files, so the local cache is all that there is."""


class ModelFiles:
    """Finds a model's files, and downloads them if it is on the hub.

    A GGUF file stands in for a folder. It has the config within it, and so is downloaded at once.
    """

    def __init__(self, model: str | Path, revision: str | None) -> None:
        if not isinstance(model, str | Path):
            raise ModelError(f"the model must be a hub name or a folder, not {model!r:.60}")
        self._name, self._revision = str(model), revision
        self._described_by, tag = "config.json", None
        path = Path(model).expanduser()
        self._local = bool(self._name) and (path.is_dir() or (path.exists() and is_gguf(path)))
        if self._local and revision is not None:
            kind = "folder" if path.is_dir() else "file"
            raise ConfigError(f"revision={revision!r} is for hub models, and {model} is a {kind}")
        if not self._local:
            self._name, tag = split_hub_name(self._name)
            if is_gguf(path) and not tag:
                raise ModelError(
                    f"there is no file {model}; for the hub's, write owner/repo:Q4_K_M"
                )
        if not self._local and (
            isinstance(model, Path)
            or path.is_absolute()
            or path.is_file()
            or self._name.startswith(".")
        ):
            raise ModelError(
                f"{model} is not a folder; name the folder that holds config.json, a GGUF file "
                "or a hub model"
            )
        self.commit: str | None = None
        """The hub's commit that the files are from, or None for a folder."""
        if self._local:
            self.folder = real_path(path)
        elif tag:
            root, self._described_by = self._fetch_gguf(tag)
            self.folder, self.commit = root / self._described_by, root.name
        else:
            self.folder = self._fetch_small_files()
            self.commit = self.folder.name
        self.is_gguf = is_gguf(self.folder)
        self._version = FolderVersion(self.folder) if self._local or self.is_gguf else None

    @cached_property
    def gguf(self) -> GgufFile:
        """The model's GGUF file, if `is_gguf`."""
        return GgufFile(self.version)

    @property
    def version(self) -> FolderVersion:
        """The files' versions from before any was read. A hub model's only ever gains files."""
        return self._version or FolderVersion(self.folder)

    def require_latest(self) -> None:
        """Raise unless the hub names this commit. Out of reach, it leaves whichever is cached."""
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        if self.commit in (None, self._revision) or constants.HF_HUB_OFFLINE:
            return
        is_model = self.is_gguf or (self.folder / "config.json").exists()
        name = self._described_by if is_model else ADAPTER_CONFIG_FILE
        try:
            found = get_hf_file_metadata(hf_hub_url(self._name, name, revision=self._revision))
        except Exception as error:  # Its HTTP client's errors share no base with its own.
            raise ModelError(
                f"the hub cannot tell whether the cached {self._name} is its latest commit "
                f"({_first_line(error)}); to take it anyway, give the folder {self.folder}"
            ) from error
        if found.commit_hash != self.commit:
            raise ModelError(f"{self._name} on the hub has moved on from {self.commit}; try again")

    def config(self, overrides: Mapping[str, Any] | None) -> dict[str, Any]:
        """`config.json`, with the user's overrides. An override of None removes its key."""
        if (config := self.read("config.json")) is None:
            hint = "; give an adapter as lora_adapter, beside its base model"
            hint *= holds_adapter(self.folder)
            if "gguf" in self._name.lower() or any(self.folder.glob("*.gguf")):
                hint += "; name one GGUF file, by its path or as owner/repo:Q4_K_M"
            raise ModelError(f"{self._name} has no config.json{hint}")
        if not text_options(config).get("quantization_config") and (
            apart := self.read("quantize_config.json")
        ):
            # AutoGPTQ wrote it in a file of its own.
            config["quantization_config"] = {"quant_method": "gptq"} | apart
        return with_overrides(config, overrides or {})

    def read(self, name: str) -> dict[str, Any] | None:
        """A JSON file's object, or None if the model has no such file."""
        if self.is_gguf and name == "config.json":
            return read_gguf_config(self.gguf)
        if self.is_gguf and name == "generation_config.json":
            return read_gguf_generation(self.gguf.metadata)
        if not (path := self.folder / name).exists():
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise ModelError(f"cannot read {path}: {error}") from error
        if not isinstance(content, dict):
            raise ModelError(f"{path} must hold a JSON object")
        return content

    @property
    def lacks_weights(self) -> bool:
        """Whether it is a hub model whose weights have yet to be downloaded."""
        return not (self._local or self.is_gguf) and bool(self._missing_weights())

    def load_into(self, runner: ModelRunner[Any], spec: ModelSpec) -> ModelInfo:
        """Have a runner load the model. Its weights are downloaded first, if they can fit."""
        if self.is_gguf and not runner.quantizes:
            raise UnsupportedError(
                f"{self._name} is a GGUF file, which this backend's own runner does not read"
            )
        if spec.load_format == "dummy":
            return runner.load_model(spec)
        self.fetch_for(runner, spec)
        info = runner.load_model(spec)
        if self._version:
            self._version.require_unchanged()
        return info

    def fetch_for(self, runner: ModelRunner[Any], spec: ModelSpec) -> None:
        """Download the weights, unless the runner can tell beforehand that they will not fit."""
        if self.lacks_weights:
            runner.check_before_download(spec)
        self.fetch_weights()

    def fetch_weights(self) -> None:
        """Download the weights that would be read from a folder: the single file, or the shards."""
        if self._local or self.is_gguf or (self.folder / SINGLE_FILE).exists():
            return
        self._revision = self.folder.name  # The commit, in case the branch has moved since.
        if (self.folder / INDEX_FILE).exists():
            # A repository may hold a single file beside an index, and the single file then wins.
            # The hub warns if no pattern matches, so the index is named too.
            with contextlib.suppress(_NotFetchedError):  # Offline, the cached shards will do.
                self._download([SINGLE_FILE, INDEX_FILE], quiet=not self.lacks_weights)
        if missing := self._missing_weights():
            self._download([glob.escape(name) for name in missing], quiet=False)

    def fetch_adapter(self) -> None:
        """Download an adapter's tensors."""
        if self.is_gguf:
            raise ModelError(f"{self._name} is a GGUF file, and an adapter must be PEFT's")
        if not (self._local or all((self.folder / name).exists() for name in ADAPTER_FILES)):
            self._revision = self.folder.name
            self._download(ADAPTER_FILES, quiet=False)

    def _missing_weights(self) -> list[str]:
        if not any((self.folder / name).exists() for name in (SINGLE_FILE, INDEX_FILE)):
            return [SINGLE_FILE]
        paths = weight_files(self.folder)
        return [os.path.relpath(path, self.folder) for path in paths if not path.exists()]

    def _fetch_small_files(self) -> Path:
        """Without the hub, use whichever files are cached, as transformers does."""
        from huggingface_hub import try_to_load_from_cache

        try:
            return self._download([*SMALL_FILES, INDEX_FILE], quiet=True)
        except _NotFetchedError as error:
            if folder := self._fetch_by_name(error.__cause__):
                return folder
            cached = (
                try_to_load_from_cache(self._name, name, revision=self._revision)
                for name in ("config.json", ADAPTER_CONFIG_FILE)
            )
            if not (config := next((path for path in cached if isinstance(path, str)), None)):
                raise
            logger.warning(
                "using the cached files of %s, because the hub cannot supply the others (%s)",
                self._name,
                _first_line(error.__cause__ or error),
            )
            return Path(config).parent

    def _fetch_gguf(self, tag: str) -> tuple[Path, str]:
        """Returns the commit's folder and the first part's name. Offline, the cache is searched."""
        from huggingface_hub import HfApi

        try:
            with self._hub_errors():
                info = HfApi().model_info(self._name, revision=self._revision)
            parts = choose_gguf(self._name, tag, (one.rfilename for one in info.siblings or ()))
            return self._download([*map(glob.escape, parts)], quiet=False), parts[0]
        except _NotFetchedError as error:
            if not (root := cached_snapshot(self._name, self._revision)):
                raise
            cached = [path.relative_to(root).as_posix() for path in root.rglob("*.gguf")]
            cause = _first_line(error.__cause__ or error)
            [first, *_] = choose_gguf(
                f"the hub is out of reach, and the cached {self._name}", tag, cached
            )
            logger.warning(
                "using the cached %s, because the hub cannot be asked (%s)", first, cause
            )
            return root, first

    def _fetch_by_name(self, failure: BaseException | None) -> Path | None:
        """Some mirrors serve a model's files, and do not list them. Returns None for any other."""
        from huggingface_hub import errors, hf_hub_download

        response = getattr(failure and (failure.__cause__ or failure), "response", None)
        if response is None or response.status_code != 404:
            return None
        logger.warning("the hub lists no files of %s, so the usual ones are asked for", self._name)
        try:
            folder = Path(
                hf_hub_download(self._name, "config.json", revision=self._revision)
            ).parent
            for name in _USUAL_SMALL_FILES:
                with contextlib.suppress(errors.EntryNotFoundError):
                    hf_hub_download(self._name, name, revision=folder.name)
        except (OSError, errors.HfHubHTTPError):
            return None
        return folder

    def _download(self, patterns: Sequence[str], *, quiet: bool) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class Silent(tqdm):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs | {"disable": True})  # type: ignore[no-untyped-call]

        with self._hub_errors():
            return Path(
                snapshot_download(
                    self._name,
                    revision=self._revision,
                    allow_patterns=list(patterns),
                    tqdm_class=Silent if quiet else None,
                )
            )

    @contextlib.contextmanager
    def _hub_errors(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            raise _NotFetchedError(
                f"{self._name} is gated; accept its terms on the hub, then run `hf auth login`"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise ModelError(
                f"{self._name!r} is neither a folder nor a model that the hub lets you read"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise ModelError(f"{self._name} has no revision {self._revision!r}") from error
        except Exception as error:  # Its HTTP client's errors share no base with its own.
            cause = _first_line(error.__cause__ or error)
            raise _NotFetchedError(
                f"{self._name!r} is not a folder, is not downloaded, "
                f"and cannot be fetched from the hub; check its name and the network ({cause})"
            ) from error


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
