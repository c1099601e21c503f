"""The engine's options. `LLM`'s keyword arguments and the command line's flags come from here."""

from __future__ import annotations

import dataclasses
import os
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Final, Literal

from fd_backends.contract import ConfigError, InvalidRequestError, KvCacheDtype, QuantizationMode
from fd_backends.engine.lora.adapter import LoraAdapter
from fd_backends.engine.speculation.config import read_speculative_config
from fd_backends.sampling import LogprobsMode
from fd_backends.support import checks
from fd_backends.tool_calls.detection import check_parser_name

CheckpointFormat = Literal[
    "gptq", "gptq_marlin", "awq", "awq_marlin", "compressed-tensors", "fp8", "mxfp4", "gguf"
]  # fmt: skip
"""vLLM's names for quantized checkpoints. As `quantization`, one must describe the checkpoint."""

_DTYPE_ALIASES: Final = {"half": "float16", "float": "float32"}
SIZE_OPTIONS: Final = ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes")
"""As in vLLM, these may be written as 32k for 32,000, or as 32K for 32,768."""


def _option(default: Any, help_: str, low: int = 1, high: int = 2**31 - 1) -> Any:
    return dataclasses.field(default=default, metadata={"help": help_, "range": (low, high)})


@dataclass(frozen=True, kw_only=True, slots=True)
class EngineOptions:
    """The choices that are made once for an engine. docs/usage.md describes each."""

    backend: str = _option("auto", "A name from `fd-backends list`; auto takes the best available.")
    dtype: str = _option("auto", "The type to compute in; auto takes the backend's default.")
    device: int = _option(0, "Which of the backend's devices to use.", low=0)
    tensor_parallel_size: int = _option(1, "Shard the model over this many devices.", high=64)
    num_threads: int | None = _option(
        None, "CPU threads; by default, as many as the process may use.", high=4096
    )
    emulate: bool = _option(False, "Run the backend's code without its chip.")
    revision: str | None = _option(None, "The hub branch, tag or commit.")
    tokenizer: str | None = _option(None, "A hub name or a folder; by default, the model's.")
    tokenizer_revision: str | None = _option(None, "The tokenizer's hub branch, tag or commit.")
    load_format: Literal["auto", "safetensors", "gguf", "dummy"] = _option(
        "safetensors",
        "dummy makes random weights from the config; the others load the model's files.",
    )
    lora_adapter: str | LoraAdapter | None = _option(  # noqa: RUF009
        None, "The folder of a PEFT LoRA adapter, which is merged into the weights."
    )
    hf_overrides: Mapping[str, Any] | None = _option(
        None, "JSON values that replace config.json's; null removes one."
    )
    max_model_len: int | None = _option(
        None, "The longest prompt plus reply; by default, the model's limit."
    )
    max_num_seqs: int | None = _option(
        None, "The most sequences that run at once; by default, the backend's.", high=1 << 16
    )
    max_num_batched_tokens: int | None = _option(
        None, "The most tokens in one step; by default, the backend's.", high=1 << 20
    )
    block_size: int | None = _option(
        None, "Tokens per cache block; by default, the backend's own size, or else 16.", high=4096
    )
    num_blocks: int | None = _option(None, "Cache blocks; by default, from free memory.")
    num_state_slots: int | None = _option(
        None, "Slots for a model's recurrent state; by default, from free memory."
    )
    gpu_memory_utilization: float | None = _option(
        None, "The share of the device's memory that this engine may take, with its weights."
    )
    kv_cache_memory_bytes: int | None = _option(
        None, "The size of the cache on each device, in place of a share.", high=2**60
    )
    kv_cache_dtype: Literal["auto", "float32", KvCacheDtype] = _option(
        "auto", "The cache's type; auto is dtype, or a narrower one where activations are rounded."
    )
    enable_prefix_caching: bool = _option(True, "Reuse the cache and scores of shared prefixes.")
    async_scheduling: bool | None = _option(
        None, "Schedule a step while the last one runs; by default, where the backend can."
    )
    deterministic: bool = _option(False, "Give each request the same bits under every schedule.")
    enforce_eager: bool = _option(False, "Launch every op, and replay no captured graph.")
    seed: int | None = _option(
        None, "Gives their seeds to requests that have none.", low=0, high=2**64 - 1
    )
    generation_config: Literal["auto", "vllm"] = _option(
        "auto", "auto takes the model's sampling defaults where none are given; vllm takes none."
    )
    guided_decoding_backend: Literal["auto", "xgrammar", "guidance"] = _option(
        "auto", "The grammar engine; auto takes one that is exact and bounded."
    )
    reasoning_start: str | None = _option(
        None, "The mark that opens thinking; by default <think>, if the model uses it."
    )
    reasoning_end: str | None = _option(
        None, "The mark that ends thinking; by default </think>, if the model uses it."
    )
    logprobs_mode: LogprobsMode = _option(  # noqa: RUF009
        "raw_logprobs", "Which values are reported as logprobs, unless a request chooses."
    )
    chat_template: str | None = _option(None, "A Jinja template, or its file, for the model's own.")
    tool_call_parser: str = _option(
        "auto", "The format of tool calls, such as hermes; auto reads it from the chat template."
    )
    trust_control_tokens: bool = _option(
        False,
        "Let a user's or a tool's text in a chat become control tokens, as transformers does.",
    )
    quantization: Literal[QuantizationMode, "convert", CheckpointFormat] | None = _option(
        None,
        "Round float weights while loading. A quantized checkpoint needs no option, but with "
        "convert it is rounded to a format that the chip multiplies.",
    )
    speculative_config: Mapping[str, Any] | None = _option(
        None, 'JSON that turns speculative decoding on, such as {"method": "ngram"}.'
    )

    def __post_init__(self) -> None:
        hints = typing.get_type_hints(EngineOptions)
        for field in dataclasses.fields(self):
            if (value := getattr(self, field.name)) is not None or field.default is not None:
                try:
                    object.__setattr__(self, field.name, _checked(field, hints[field.name], value))
                except InvalidRequestError as error:
                    raise ConfigError(str(error)) from None
        check_parser_name(self.tool_call_parser)


def _size(text: str) -> int | str:
    """Text that is no size is returned as it is, for the option's own check to refuse."""
    if not (found := re.fullmatch(r"(\d{1,19}(?:\.\d{1,9})?)([kmgtKMGT]?)", text.strip())):
        return text
    number, unit = Fraction(found[1]), found[2]
    size = number * (1024 if unit.isupper() else 1000) ** " kmgt".index(unit.lower())
    return int(size) if size.denominator == 1 else text


def _usual_spelling(name: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if name in ("dtype", "kv_cache_dtype") and (
        isinstance(value, str) or type(value).__module__ == "torch"
    ):
        dtype = str(value).removeprefix("torch.")
        return _DTYPE_ALIASES.get(dtype, dtype)
    if name in SIZE_OPTIONS and isinstance(value, str):
        return _size(value)
    if name == "load_format" and value == "auto":
        return "safetensors"
    return value


def _checked(field: dataclasses.Field[Any], hint: Any, value: Any) -> Any:
    value = _usual_spelling(field.name, value)
    if field.name == "lora_adapter" and isinstance(value, LoraAdapter):
        return value
    kind = hint if typing.get_origin(hint) is Literal else (typing.get_args(hint) or (hint,))[0]
    if typing.get_origin(kind) is Literal:
        return checks.one_of(field.name, value, typing.get_args(kind))
    if kind is int:
        return checks.integer(field.name, value, *field.metadata["range"])
    if kind is float:
        return checks.number(field.name, value, 0.01, 1)
    if kind is bool:
        return checks.boolean(field.name, value)
    if kind is str:
        return checks.text(field.name, value)
    if not isinstance(value, Mapping):
        raise checks.refuse(field.name, "a dict", value)
    if field.name == "speculative_config":
        read_speculative_config(value)
    return value
