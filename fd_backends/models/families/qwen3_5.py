"""The text models of Qwen3.5, dense and with experts."""

from __future__ import annotations

import copy
from typing import Any

from fd_backends.models import GatedMLP, Layer, Rotary
from fd_backends.models.families.qwen2_moe import gated_shared_expert, qwen_experts
from fd_backends.models.families.qwen3_next import Qwen3Next


class Qwen35(Qwen3Next):
    """Qwen3-Next with plain MLPs, and with the delta net's projections stored apart."""

    config_class = "Qwen3_5TextConfig"
    unused_options = (*Qwen3Next.unused_options, "mtp_use_dedicated_embeddings")
    towers = ("visual",)
    grouped_by_key_head = False

    def mlp(self, config: Any, index: int) -> Layer:
        return GatedMLP.from_config(config)

    def rotary(self, config: Any) -> Rotary:
        # These share the angles out among three axes, on all of which text has the same position.
        config = copy.copy(config)
        unread = dict.fromkeys(("mrope_section", "mrope_interleaved"))
        config.rope_parameters = config.rope_parameters | unread
        return super().rotary(config)


class Qwen35Moe(Qwen35):
    """Qwen3.5 with experts in every layer, whose weights are always renormalized."""

    config_class = "Qwen3_5MoeTextConfig"
    unused_options = (*Qwen35.unused_options, "intermediate_size")

    def mlp(self, config: Any, index: int) -> Layer:
        return qwen_experts(config, renormalize=True, **gated_shared_expert(config))
