"""What `adapter_config.json`, or PEFT's `LoraConfig`, says about merging."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

from fd_backends.contract import InvalidRequestError, ModelError
from fd_backends.support import checks
from fd_backends.support.multimodal import PLAIN_PREFIX, with_prefix

_READ: Final = (
    "peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "use_dora",
    "modules_to_save", "init_lora_weights", "target_modules", "exclude_modules",
    "layers_to_transform", "ensure_weight_tying", "target_parameters", "trainable_token_indices",
)  # fmt: skip
_HARMLESS: Final = (
    "task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision",
    "inference_mode", "lora_dropout", "megatron_config", "megatron_core", "eva_config",
    "qalora_group_size", "runtime_config", "layers_pattern", "bias", "lora_bias",
    "modules_to_tie", "target_modules_to_tie",
)  # fmt: skip
"""Keys that concern only training, or that the adapter's tensors show by themselves."""
_PLAIN_INITIALIZATIONS: Final = (True, False, "gaussian", "eva", "orthogonal")
"""The ways to initialize an adapter that leave its base model as it is."""


@dataclass(frozen=True, kw_only=True, slots=True)
class LoraSettings:
    """The part of an adapter's config that merging needs."""

    rank: int
    alpha: float
    is_rank_stabilized: bool
    is_dora: bool
    ranks: Mapping[str, int]
    """The modules that have another rank, by a pattern for the end of their names."""
    alphas: Mapping[str, float]
    saved_modules: tuple[str, ...]
    """The ends of the names of modules that were trained whole."""
    keeps_tie: bool
    """Whether a tied head follows an embedding that was trained whole."""
    targets: re.Pattern[str]
    excluded: re.Pattern[str]
    layers: frozenset[int] | None
    parameters: re.Pattern[str]
    """The parameters that are adapted without being a linear module, such as fused experts."""
    transposes_experts: bool
    """Whether the factors of experts are for [in, out], as PEFT wrote them before 0.19.1."""
    token_ids: Mapping[str, tuple[int, ...]]
    """The rows that were trained whole, by the end of their module's name."""
    prefix: str = PLAIN_PREFIX
    """How the decoder's names began in the trained model, which the patterns are written for."""

    def trained_tokens(self, module: str) -> tuple[int, ...]:
        """The ids of the tokens whose rows in a module were trained whole."""
        module = with_prefix(module, self.prefix)
        return next((ids for end, ids in self.token_ids.items() if module.endswith(end)), ())

    def targets_parameter(self, name: str) -> bool:
        """Whether `target_parameters` names a parameter."""
        return bool(self.parameters.fullmatch(with_prefix(name, self.prefix)))

    def adapts_parameter(self, name: str, layer: int | None) -> bool:
        """Whether an adapter must have LoRA matrices for a parameter, which may lie in a layer."""
        module = name.rpartition(".")[0]
        is_left_out = self.trains_whole(module) or any(map(self._excludes, (name, module)))
        in_layers = self.layers is None or layer in self.layers
        return self.targets_parameter(name) and in_layers and not is_left_out

    def trains_whole(self, module: str) -> bool:
        """Whether a module is, or lies in, one of `modules_to_save`."""
        module = with_prefix(module, self.prefix)
        return any(f".{name}." in f".{module}." for name in self.saved_modules)

    def adapts(self, module: str, layer: int | None) -> bool:
        """Whether the config gives LoRA matrices to a module, which may lie in a layer."""
        is_left_out = self.trains_whole(module) or self._excludes(module)
        in_layers = self.layers is None or layer in self.layers
        is_target = bool(self.targets.fullmatch(with_prefix(module, self.prefix)))
        return is_target and in_layers and not is_left_out

    def _excludes(self, name: str) -> bool:
        return bool(self.excluded.fullmatch(with_prefix(name, self.prefix)))

    def rank_of(self, module: str) -> int:
        """The rank that a module's matrices must have."""
        return int(_by_pattern(self.ranks, with_prefix(module, self.prefix), self.rank))

    def scale_of(self, module: str) -> float:
        """The factor of a module's product B @ A."""
        rank = self.rank_of(module)
        alpha = _by_pattern(self.alphas, with_prefix(module, self.prefix), self.alpha)
        return alpha / (math.sqrt(rank) if self.is_rank_stabilized else rank)


def _by_pattern(values: Mapping[str, float], module: str, usual: float) -> float:
    found = (value for key, value in values.items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(found, usual)


def read_lora_config(config: Any) -> LoraSettings:
    """Check a config, given as a dict or as PEFT's object. Raises `ModelError`."""
    if isinstance(config, LoraSettings):
        return config
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise ModelError(f"an adapter's config must be a dict or a LoraConfig, not {config!r:.60}")
    if (kind := config.get("peft_type") or "LORA") != "LORA":
        raise ModelError(f"the adapter has peft_type={kind!s:.40}, and only LORA can be merged")
    if unknown := [key for key, value in config.items() if value and key not in _READ + _HARMLESS]:
        raise ModelError(
            f"the adapter sets {', '.join(map(str, unknown)):.200}, which this engine cannot "
            "merge; merge it with PEFT's merge_and_unload, and send that model"
        )
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_INITIALIZATIONS:
        raise ModelError(
            f"the adapter has init_lora_weights={start!r:.40}, which may have changed its base "
            "model; have PEFT convert it to a plain LoRA adapter, or merge it"
        )
    rank, alpha = partial(checks.integer, low=1), partial(checks.number, low=-1e9, high=1e9)
    try:
        saved = checks.items("modules_to_save", config.get("modules_to_save"), 10_000)
        return LoraSettings(
            rank=rank("r", config.get("r")),
            alpha=alpha("lora_alpha", config.get("lora_alpha")),
            is_rank_stabilized=checks.boolean("use_rslora", config.get("use_rslora", False)),
            is_dora=checks.boolean("use_dora", config.get("use_dora", False)),
            ranks=_patterns(config, "rank_pattern", rank),
            alphas=_patterns(config, "alpha_pattern", alpha),
            saved_modules=tuple(checks.text("modules_to_save", name) for name in saved),
            keeps_tie=bool(config.get("ensure_weight_tying")),
            targets=_module_pattern(config, "target_modules"),
            excluded=_module_pattern(config, "exclude_modules"),
            layers=_layers(config.get("layers_to_transform")),
            parameters=_module_pattern(config, "target_parameters"),
            transposes_experts=_is_older(config.get("peft_version"), (0, 19, 1)),
            token_ids=_token_ids(config.get("trainable_token_indices")),
        )
    except InvalidRequestError as error:
        raise ModelError(f"the adapter's config is not valid: {error}") from None


def _patterns(config: Mapping[str, Any], field: str, check: Any) -> dict[str, Any]:
    if not isinstance(patterns := config.get(field) or {}, Mapping):
        raise checks.refuse(field, "a dict", patterns)
    for key in patterns:
        _compiled(field, f"({checks.text(field, key)})")
    return {key: check(field, value) for key, value in patterns.items()}


def _module_pattern(config: Mapping[str, Any], field: str) -> re.Pattern[str]:
    """PEFT takes a pattern for a module's whole name, or a list of the ends of names."""
    if isinstance(given := config.get(field), str):
        return _compiled(field, r".*_proj" if given == "all-linear" else given)
    ends = [re.escape(checks.text(field, end)) for end in checks.items(field, given, 1 << 20)]
    return re.compile(rf"(.*\.)?({'|'.join(ends) or '(?!)'})")


def _layers(given: Any) -> frozenset[int] | None:
    field = "layers_to_transform"
    listed = checks.items(field, [given] if isinstance(given, int) else given, 1 << 20)
    return frozenset(checks.integer(field, layer, 0) for layer in listed) or None


def _is_older(version: Any, than: tuple[int, ...]) -> bool:
    numbers = tuple(map(int, re.findall(r"\d{1,9}", str(version))[:3]))
    return bool(numbers) and numbers < than


def _token_ids(given: Any) -> dict[str, tuple[int, ...]]:
    """PEFT takes the embedding's ids, or a dict from modules to their ids."""
    field = "trainable_token_indices"
    return {
        checks.text(field, module): tuple(
            checks.integer(field, id_, 0) for id_ in checks.items(field, ids, 1 << 24)
        )
        for module, ids in (
            given if isinstance(given, Mapping) else {"embed_tokens": given}
        ).items()
    }


def _compiled(field: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise InvalidRequestError(field, f"{pattern!r:.60} is no pattern: {error}") from None
