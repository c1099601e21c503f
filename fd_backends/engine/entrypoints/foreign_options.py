"""The options of vLLM and FastDeploy that this engine lacks, for `LLM` and for `serve` alike."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final

from fd_backends.contract import ConfigError

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ForeignOption:
    """Says what becomes of one such option."""

    kind: type
    """The type of its flag."""
    reason: str
    """What this engine does instead."""
    usual: tuple[Any, ...] = ()
    """The values that describe this engine, and so are accepted without a word. None always is."""
    is_refused: bool = False
    """Whether another value would change results or devices. If not, it only gets a warning."""
    flag_default: Any = None
    refused: tuple[Any, ...] = ()
    """Single values that are refused, of an option whose others only get a warning."""

    def check(self, name: str, value: Any) -> None:
        """Accept a value, warn that it has no effect, or raise `ConfigError`."""
        if value is None or value in self.usual:
            return
        if self.is_refused or value in self.refused:
            raise ConfigError(f"{name}={value!r:.60} is not supported: {self.reason}")
        logger.warning("%s has no effect: %s", name, self.reason)


def _unneeded(kind: type, reason: str = "this engine has no such setting") -> ForeignOption:
    return ForeignOption(kind, reason)


def _lacking(kind: type, reason: str, *usual: Any) -> ForeignOption:
    return ForeignOption(kind, reason, usual, is_refused=True)


_ALWAYS_ON: Final = ForeignOption(bool, "it is always on", (True,), flag_default=True)
_ONE_ADAPTER: Final = "one adapter can be merged into the weights, with lora_adapter"
_TEXT_ONLY: Final = "the models that run here take only text"
_FLOAT32_STATE: Final = "recurrent state is always float32"
_GENERATES: Final = "this engine only generates and scores text"
_IN_REQUESTS: Final = "give these values in each request"
_IN_OVERRIDES: Final = "give it in hf_overrides"

FOREIGN_OPTIONS: Final[Mapping[str, ForeignOption]] = {
    "enable_auto_tool_choice": _ALWAYS_ON,
    "enable_chunked_prefill": _ALWAYS_ON,
    "enable_entropy": _ALWAYS_ON,
    "enable_logprob": _ALWAYS_ON,
    "enable_sleep_mode": _ALWAYS_ON,
    "enable_return_routed_experts": _ALWAYS_ON,
    "enable_tokenizer_info_endpoint": _ALWAYS_ON,
    "language_model_only": ForeignOption(bool, _TEXT_ONLY, (True,)),
    # These mean nothing here.
    "trust_remote_code": ForeignOption(
        bool, "a model's own code is never run", (False,), flag_default=False
    ),
    "tokenizer_mode": ForeignOption(
        str, "a tokenizer is read as its files describe", ("auto", "hf")
    ),
    "skip_tokenizer_init": ForeignOption(bool, "a model's tokenizer is always read", (False,)),
    "model_impl": ForeignOption(str, "each family has one implementation", ("auto",)),
    "config_format": ForeignOption(str, "config.json is read", ("auto", "hf")),
    "cpu_offload_gb": ForeignOption(float, "all weights are on the device", (0,)),
    "enable_expert_parallel": ForeignOption(bool, "each expert is sharded instead", (False,)),
    "scheduling_policy": ForeignOption(str, "requests run in the order they came", ("fcfs",)),
    "disable_log_stats": ForeignOption(bool, "only the server logs statistics", (True,)),
    "disable_log_requests": ForeignOption(bool, "only the server logs requests", (True,)),
    "code_revision": _unneeded(str, "a model's own code is never run"),
    "swap_space": _unneeded(float, "a preempted request is computed again, and never swapped"),
    "download_dir": _unneeded(str, "set the environment variable HF_HUB_CACHE"),
    "hf_token": _unneeded(str, "set the environment variable HF_TOKEN"),
    "distributed_executor_backend": ForeignOption(
        str,
        "the engine starts its own ranks on this machine; under torchrun, give each process "
        "device=LOCAL_RANK",
        ("mp", "uni"),
        refused=("external_launcher",),
    ),
    "max_logprobs": _unneeded(int, "only the server limits the top tokens"),
    "served_model_name": _unneeded(str, "only the server names its model"),
    "reasoning_parser": _unneeded(str, "thinking ends at the model's mark, or reasoning_end"),
    "max_loras": _unneeded(int, _ONE_ADAPTER),
    "max_cpu_loras": _unneeded(int, _ONE_ADAPTER),
    "max_lora_rank": _unneeded(int, _ONE_ADAPTER),
    "limit_mm_per_prompt": _unneeded(str, _TEXT_ONLY),
    "mm_processor_kwargs": _unneeded(str, _TEXT_ONLY),
    "mm_processor_cache_gb": _unneeded(float, _TEXT_ONLY),
    "mm_processor_cache_type": _unneeded(str, _TEXT_ONLY),
    "mm_encoder_tp_mode": _unneeded(str, _TEXT_ONLY),
    "skip_mm_profiling": _unneeded(bool, _TEXT_ONLY),
    "mamba_cache_mode": _unneeded(str, "recurrent state follows enable_prefix_caching"),
    "disable_mm_preprocessor_cache": _unneeded(bool, _TEXT_ONLY),
    "allowed_local_media_path": _unneeded(str, _TEXT_ONLY),
    "attention_backend": _unneeded(str, "each backend has its own kernels"),
    "uvicorn_log_level": _unneeded(str, "uvicorn logs only its warnings, and each request"),
    "disable_frontend_multiprocessing": _unneeded(bool),
    "compilation_config": _unneeded(str),
    "disable_cascade_attn": _unneeded(bool),
    "disable_custom_all_reduce": _unneeded(bool),
    "use_tqdm_on_load": _unneeded(bool),
    "use_v2_block_manager": _unneeded(bool),
    "max_parallel_loading_workers": _unneeded(int),
    "max_seq_len_to_capture": _unneeded(int),
    "num_scheduler_steps": _unneeded(int),
    "cache_queue_port": _unneeded(float),
    "engine_worker_queue_port": _unneeded(float),
    "kv_cache_ratio": _unneeded(float),
    "max_num_partial_prefills": _unneeded(float),
    "load_choices": _unneeded(str, "there is one loader"),
    "graph_optimization_config": _unneeded(str, "graphs are on unless enforce_eager is set"),
    "static_decode_blocks": _unneeded(int, "blocks are taken as a reply needs them"),
    # These would change results, or which devices are used.
    "data_parallel_size": ForeignOption(
        int, "start several engines, as --replicas does", (1,), is_refused=True, flag_default=1
    ),
    "scheduler_name": _lacking(str, "each engine has a scheduler of its own", "local"),
    "pipeline_parallel_size": _lacking(int, "shard the model with tensor_parallel_size", 1),
    "mamba_cache_dtype": _lacking(str, _FLOAT32_STATE, "auto", "float32"),
    "mamba_ssm_cache_dtype": _lacking(str, _FLOAT32_STATE, "auto", "float32"),
    "calculate_kv_scales": _lacking(
        bool, "an int8 cache has a scale for each token and head", False
    ),
    "disable_sliding_window": _lacking(bool, "remove the window with hf_overrides", False),
    "enable_lora": _lacking(bool, _ONE_ADAPTER, False),
    "enable_prompt_embeds": _lacking(bool, "a prompt is text or token ids", False),
    "task": _lacking(str, _GENERATES, "auto", "generate"),
    "runner": _lacking(str, _GENERATES, "auto", "generate"),
    "convert": _lacking(str, _GENERATES, "auto", "none"),
    "pooler_config": _lacking(str, _GENERATES),
    "override_generation_config": _lacking(str, _IN_REQUESTS, {}),
    "rope_scaling": _lacking(str, _IN_OVERRIDES, {}),
    "rope_theta": _lacking(float, _IN_OVERRIDES),
    "logits_processors": _lacking(str, "give them in SamplingParams", [], ()),
    "structured_outputs_config": _lacking(str, "use guided_decoding_backend", {}),
    "worker_extension_cls": _lacking(str, "send weights with begin_weight_update", ""),
}
_FOREIGN_ARGUMENTS: Final[Mapping[str, ForeignOption]] = {
    "lora_request": _lacking(str, _ONE_ADAPTER),
    "priority": _lacking(int, "requests run in the order they came"),
    "chat_template_content_format": _lacking(str, "the template's own form is used", "auto"),
    "mm_processor_kwargs": _unneeded(str, _TEXT_ONLY),
}


def check_foreign_arguments(method: str, arguments: Mapping[str, Any]) -> None:
    """Judge the keywords that only vLLM's `generate` and `chat` have a use for."""
    for name, value in arguments.items():
        if name not in _FOREIGN_ARGUMENTS:
            raise TypeError(f"{method}() got an unexpected keyword argument {name!r}")
        _FOREIGN_ARGUMENTS[name].check(name, value)
