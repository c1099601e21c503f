"""Reading what the options name beside the model: a tokenizer, a chat template and an adapter."""

from __future__ import annotations

import dataclasses
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fd_backends.contract import ConfigError, ModelError, ModelInfo, ModelRunner, ModelSpec
from fd_backends.engine.lifecycle.finite_weights import require_finite
from fd_backends.engine.lifecycle.model_files import ModelFiles
from fd_backends.engine.lora.adapter import LoraAdapter, warn_of_unused_adapter
from fd_backends.engine.lora.base import BaseCheckpoint
from fd_backends.engine.lora.merging import MergedModel
from fd_backends.engine.options import EngineOptions
from fd_backends.support.checkpoint_files import write_checkpoint
from fd_backends.tokenizer.files import load_tokenizer


def chosen_tokenizer(model: str | Path, files: ModelFiles, options: EngineOptions) -> Any:
    """The transformers tokenizer that the options ask for, with their chat template. Or None."""
    name = options.tokenizer or model
    is_the_models = Path(name) == Path(model)
    if not is_the_models or options.tokenizer_revision:
        files = ModelFiles(name, options.tokenizer_revision)
    if (loaded := load_tokenizer(files.folder)) is None and not is_the_models:
        raise ModelError(f"tokenizer: {name} has no tokenizer files")
    if not (options.tokenizer or options.tokenizer_revision):
        loaded = _with_adapters_tokens(loaded, options.lora_adapter)
    if options.chat_template:
        if loaded is None:
            raise ConfigError("chat_template needs a tokenizer, and this model has none")
        loaded.chat_template = options.chat_template
    return loaded


def _with_adapters_tokens(tokenizer: Any, adapter: str | Path | LoraAdapter | None) -> Any:
    """The tokenizer that was saved beside an adapter, if it has other tokens than the model's."""
    if adapter is None or isinstance(adapter, LoraAdapter):
        return tokenizer
    own = load_tokenizer(ModelFiles(adapter, None).folder)
    if own is None or (tokenizer is not None and own.get_vocab() == tokenizer.get_vocab()):
        return tokenizer
    own.chat_template = own.chat_template or getattr(tokenizer, "chat_template", None)
    return own


def load_weights(
    files: ModelFiles, runner: ModelRunner[Any], spec: ModelSpec, options: EngineOptions
) -> tuple[ModelInfo, BaseCheckpoint]:
    """Have a runner load the model, with its adapter. Also returns the base for later adapters.

    Every runner can read a folder, so the merged model reaches it through a temporary one.
    """
    is_dummy, adapter = spec.load_format == "dummy", options.lora_adapter
    if adapter is None:
        warn_of_unused_adapter(files.folder)
        info = files.load_into(runner, spec)
        base = BaseCheckpoint(version=files.version, config=spec.config, is_current=not is_dummy)
        return info, base
    if is_dummy:
        raise ConfigError("lora_adapter needs real weights, and load_format is 'dummy'")
    if not isinstance(adapter, LoraAdapter):
        adapter_files = ModelFiles(adapter, None)
        adapter_files.fetch_adapter()
        adapter = LoraAdapter.from_folder(adapter_files.folder)
    files.fetch_for(runner, spec)
    base = BaseCheckpoint(version=files.version, config=spec.config)
    merged = MergedModel(adapter, base, options.dtype)

    def finite_tensors() -> Iterator[tuple[str, NDArray[Any]]]:
        for done, (name, tensor) in enumerate(merged.tensors(), start=1):
            require_finite({name: tensor}, options.dtype)
            yield name, tensor
            if spec.on_progress:
                spec.on_progress(done, merged.num_tensors)

    with tempfile.TemporaryDirectory(prefix="fd-backends-merged-") as folder:
        write_checkpoint(finite_tensors(), Path(folder))
        base.version.require_unchanged()
        Path(folder, "config.json").write_text(json.dumps(merged.config, default=str))
        spec = dataclasses.replace(spec, folder=Path(folder), config=merged.config)
        info = runner.load_model(spec)
    return info, dataclasses.replace(base, is_current=not merged.brings_its_base)
