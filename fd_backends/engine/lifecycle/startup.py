"""From a model's name and the options to a runner that is ready for its first step."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast, get_args

from fd_backends.contract import (
    Backend,
    Feature,
    KvCacheDtype,
    ModelError,
    ModelInfo,
    ModelRunner,
    ModelSpec,
    Probe,
    QuantizationMode,
    RunnerOptions,
    UnsupportedError,
)
from fd_backends.distributed.sharded import create_runner
from fd_backends.engine.cache.manager import CacheManager
from fd_backends.engine.inputs.model_defaults import read_defaults
from fd_backends.engine.inputs.processor import InputProcessor
from fd_backends.engine.lifecycle import runner_limits
from fd_backends.engine.lifecycle.cache_sizing import (
    allocate_cache,
    describe_cache,
    max_cache_groups,
    size_cache,
    with_cache_size,
)
from fd_backends.engine.lifecycle.model_files import ModelFiles
from fd_backends.engine.lifecycle.side_files import chosen_tokenizer, load_weights
from fd_backends.engine.lifecycle.speculation import DraftModel, max_sampled_rows, start_speculator
from fd_backends.engine.lora.base import BaseCheckpoint
from fd_backends.engine.options import CheckpointFormat, EngineOptions
from fd_backends.engine.speculation.config import read_speculative_config
from fd_backends.engine.speculation.speculator import Speculator
from fd_backends.plugins import Plugins, discover
from fd_backends.plugins.selection import (
    check_devices,
    choose_backend,
    choose_block_size,
    probe,
    require_feature,
)
from fd_backends.support.multimodal import text_options
from fd_backends.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True, slots=True)
class Started:
    """A runner that is ready for its first step, and what start-up has found out."""

    runner: ModelRunner[Any]
    inputs: InputProcessor
    options: EngineOptions
    """With every automatic choice filled in."""
    backend: Backend
    device: str
    info: ModelInfo
    vocab_size: int
    cache: CacheManager
    speculator: Speculator | None
    draft_runner: ModelRunner[Any] | None
    base: BaseCheckpoint | None


def start(
    model: str | Path,
    options: EngineOptions,
    plugins: Plugins | None,
    on_progress: Callable[[int, int], None] | None,
    make_runner: Callable[[Backend, RunnerOptions], ModelRunner[Any]] | None = None,
) -> Started:
    """Choose the backend, load the model, and size and warm up the cache.

    `make_runner` takes the place of the backend's `create_runner`, for the workbench. That lays out
    its own steps, with one block table.
    """
    plugins = plugins or discover()
    for failure in plugins.failures:
        logger.warning("%s", failure)
    backend, found = choose_backend(plugins, options.backend, emulate=options.emulate)
    _check_dtype(options.dtype, backend, plugins)
    asked_seqs, options = options.max_num_seqs, _fit_to_backend(options, backend, found)
    assert options.max_num_batched_tokens
    max_rows, limits = options.max_num_batched_tokens, backend.capabilities.limits
    files = ModelFiles(model, options.revision)
    if options.load_format == "gguf" and not files.is_gguf:
        raise ModelError(f"load_format='gguf', but {model} is no GGUF file")
    whole_config = files.config(options.hf_overrides)
    config = text_options(whole_config)
    options = _without_checkpoint_format(options, config)
    defaults = read_defaults(
        files.read("generation_config.json"),
        config,
        only_stop_ids=options.generation_config == "vllm",
    )
    one_table = make_runner is not None
    make_runner = make_runner or partial(create_runner, ranks=options.tensor_parallel_size)
    asked = options.speculative_config
    speculation = None if asked is None else read_speculative_config(asked)
    sampled_rows = max_sampled_rows(options, speculation, backend)
    runner_options, draft = _runner_options(options, backend, plugins), None
    with contextlib.ExitStack() as on_failure:
        runner = make_runner(backend, runner_options)
        on_failure.callback(runner.close)
        _check_model(config, options.quantization, runner, backend)
        context = runner_limits.context_to_ask_for(options, config, backend)
        options = dataclasses.replace(options, max_model_len=context)
        loaded = chosen_tokenizer(model, files, options)
        # Chat templates end turns with the tokenizer's own stop token.
        if loaded is not None and loaded.eos_token_id is not None:
            defaults = dataclasses.replace(
                defaults, eos_ids=defaults.eos_ids | {loaded.eos_token_id}
            )
        if speculation and speculation.method == "draft_model":
            draft_runner = backend.create_runner(runner_options)
            on_failure.callback(draft_runner.close)
            draft = DraftModel(speculation, draft_runner)
            draft.check_tokenizer(str(model), loaded, config)
            _check_model(draft.config, draft.quantization, draft_runner, backend)
        groups = 1 if one_table else max_cache_groups(limits, has_draft_model=draft is not None)
        spec = _spec(files.folder, whole_config, options, sampled_rows, groups, on_progress)
        spec = dataclasses.replace(spec, kv_cache_dtype=_cache_dtype(options, runner, backend))
        info, base = load_weights(files, runner, spec, options)
        info = runner_limits.with_context_limit(info, backend)
        models = [(runner, info)]
        if draft:
            draft.load(spec, info, backend)
            models.append((draft.runner, draft.info))
        size = size_cache(models, options, backend.capabilities)
        cache = CacheManager(
            size,
            max_rows=max_rows,
            caches_prefixes=options.enable_prefix_caching,
            experts=info.experts,
            has_states=info.state_bytes > 0,
            drafter_has_states=draft is not None and draft.info.state_bytes > 0,
        )
        inputs = InputProcessor(
            options=options,
            tokenizer=Tokenizer(
                loaded, info.vocab_size, trust_control_tokens=options.trust_control_tokens
            ),
            defaults=defaults,
            hooks=plugins.sampling_hooks,
            max_model_len=info.max_model_len,
            cache_slots=size.max_positions(info.max_model_len),
            experts=info.experts,
            max_logprobs=limits.max_logprobs,
        )
        allocate_cache(cache, runner, draft.runner if draft else None)
        cache_dtype: Any = info.kv_cache_dtype or options.dtype
        options = dataclasses.replace(
            options, max_model_len=info.max_model_len, kv_cache_dtype=cache_dtype
        )
        options = with_cache_size(options, size, asked_seqs=asked_seqs)
        speculator = None
        if speculation:
            table, buckets = inputs.tokenizer.table, backend.capabilities.buckets
            speculator = start_speculator(
                speculation, options, runner, draft, cache, table, sampled_rows, buckets
            )
        on_failure.pop_all()
    device = found.devices[options.device] + (" (emulated)" if options.emulate else "")
    logger.info(
        "%s runs on the backend %s (%s) in %s, with %s",
        model,
        options.backend,
        device,
        options.dtype,
        describe_cache(size, [one for _, one in models]),
    )
    return Started(
        runner=runner,
        inputs=inputs,
        options=options,
        backend=backend,
        device=device,
        info=info,
        vocab_size=info.vocab_size,
        cache=cache,
        speculator=speculator,
        draft_runner=draft.runner if draft else None,
        base=base,
    )


def _runner_options(options: EngineOptions, backend: Backend, plugins: Plugins) -> RunnerOptions:
    """A backend that is always batch invariant, or has no graphs, need not be told."""
    features = backend.capabilities.features
    return RunnerOptions(
        dtype=options.dtype,
        device=options.device,
        num_threads=options.num_threads,
        deterministic=options.deterministic and Feature.DETERMINISTIC in features,
        enforce_eager=options.enforce_eager and Feature.GRAPHS in features,
        models=plugins.models,
    )


def _spec(
    folder: Path,
    config: Mapping[str, Any],
    options: EngineOptions,
    sampled_rows: int,
    cache_groups: int,
    on_progress: Callable[[int, int], None] | None,
) -> ModelSpec:
    assert options.block_size and options.max_num_batched_tokens and options.max_num_seqs
    return ModelSpec(
        folder=folder,
        config=config,
        load_format="dummy" if options.load_format == "dummy" else "safetensors",
        max_model_len=options.max_model_len,
        block_size=options.block_size,
        max_num_batched_tokens=options.max_num_batched_tokens,
        max_num_seqs=options.max_num_seqs,
        max_draft_rows=sampled_rows - options.max_num_seqs,
        max_cache_groups=cache_groups,
        on_progress=on_progress,
        quantization=cast(Any, options.quantization),
    )


def _cache_dtype(
    options: EngineOptions, runner: ModelRunner[Any], backend: Backend
) -> Literal[KvCacheDtype, "auto"] | None:
    """Return `ModelSpec.kv_cache_dtype`. Any runner can keep the type that it computes in."""
    asked = options.kv_cache_dtype
    if asked == options.dtype or (asked == "auto" and not runner.narrows_cache):
        return None
    if asked == "float32":
        raise UnsupportedError(
            f"kv_cache_dtype='float32' is wider than dtype={options.dtype!r}; leave the option out"
        )
    if not runner.narrows_cache:
        raise UnsupportedError(
            f"kv_cache_dtype={asked!r}: the backend {backend.name!r} has a runner of its own, "
            f"which keeps its cache in {options.dtype}; leave the option out"
        )
    return asked


def _check_dtype(dtype: str, backend: Backend, plugins: Plugins) -> None:
    if dtype in ("auto", *(own := backend.capabilities.dtypes)):
        return
    others = [one for one in plugins.backends.values() if dtype in one.capabilities.dtypes]
    if usable := [one for one in others if probe(one).devices]:
        advice = f"backend={usable[0].name!r} has it"
    elif others:
        advice = f"backend={others[0].name!r} has it, but cannot run on this machine"
    else:
        advice = "no installed backend has it"
    raise UnsupportedError(
        f"dtype={dtype!r}: the backend {backend.name!r} computes in {', '.join(own)}; {advice}"
    )


def _without_checkpoint_format(options: EngineOptions, config: Mapping[str, Any]) -> EngineOptions:
    """A format's name asks for no rounding. It only says what the checkpoint must be."""
    if not (name := options.quantization) or name not in get_args(CheckpointFormat):
        return options
    described = config.get("quantization_config")
    method = described.get("quant_method") if isinstance(described, Mapping) else None
    if str(method).lower() != name.removesuffix("_marlin"):
        raise UnsupportedError(
            f"quantization={name!r} describes a checkpoint, and this one is "
            + (
                f"{method!r}; leave the option out"
                if method
                else f"not quantized; round it with {', '.join(get_args(QuantizationMode))}"
            )
        )
    return dataclasses.replace(options, quantization=None)


def _fit_to_backend(options: EngineOptions, backend: Backend, found: Probe) -> EngineOptions:
    dtypes, features = backend.capabilities.dtypes, backend.capabilities.features
    check_devices(backend, found, options.device, options.tensor_parallel_size)
    if options.deterministic and options.tensor_parallel_size > 1:
        raise UnsupportedError(
            "deterministic: the order in which ranks are summed follows the batch, so it needs "
            "tensor_parallel_size=1"
        )
    for option, feature in (
        ("num_threads", Feature.NUM_THREADS),
        ("async_scheduling", Feature.OVERLAP),
        *[("deterministic", Feature.DETERMINISTIC)] * (Feature.BATCH_INVARIANT not in features),
    ):
        if getattr(options, option):
            require_feature(backend, feature, option)
    if options.quantization in ("w8a8", "w4a8") and Feature.INT8_ACTIVATIONS not in features:
        raise UnsupportedError(
            f"quantization={options.quantization!r}: the backend {backend.name!r} does not declare "
            f"{Feature.INT8_ACTIVATIONS}; 'wint{options.quantization[1]}' keeps float activations"
        )
    if options.enforce_eager and backend.capabilities.buckets:
        logger.warning(
            "enforce_eager has no effect: the backend %r has only compiled steps", backend.name
        )
    limits = backend.capabilities.limits
    options = dataclasses.replace(
        options,
        backend=backend.name,
        block_size=choose_block_size(backend, options.block_size),
        dtype=dtypes[0] if options.dtype == "auto" else options.dtype,
        max_num_seqs=options.max_num_seqs or _capped(backend.max_num_seqs, limits.max_num_seqs),
        max_num_batched_tokens=options.max_num_batched_tokens
        or _capped(backend.max_num_batched_tokens, limits.max_num_batched_tokens),
        async_scheduling=Feature.OVERLAP in features and options.async_scheduling is not False,
    )
    runner_limits.check_options(options, backend)
    return options


def _capped(value: int, limit: int | None) -> int:
    return min(value, limit or value)


def _check_model(
    config: Mapping[str, Any], quantization: str | None, runner: ModelRunner[Any], backend: Backend
) -> None:
    named = config.get("architectures")
    if not (
        isinstance(named, list)
        and named
        and isinstance(named[0], str)
        and named[0] in runner.architectures
    ):
        raise ModelError(
            f"config.json has architectures={named!r}; the backend {backend.name!r} runs "
            f"{', '.join(runner.architectures)}"
        )
    if quantization and not runner.quantizes:
        raise UnsupportedError(
            f"quantization={quantization!r}: the backend {backend.name!r} has a runner of its own, "
            "which does not round weights"
        )
    runner_limits.check_model(config, backend)
