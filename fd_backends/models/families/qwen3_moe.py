"""The Qwen3 models with experts."""

from __future__ import annotations

from typing import Any

from fd_backends.contract import ModelError
from fd_backends.models import Attention, DecoderLayer, ModelFamily
from fd_backends.models.families.qwen2_moe import qwen_mlp


class Qwen3Moe(ModelFamily):
    """Qwen3's attention, with one window for all layers, and experts without a shared one."""

    config_class = "Qwen3MoeConfig"
    unused_options = ("max_window_layers", "use_qk_norm")

    def layer(self, config: Any, index: int) -> DecoderLayer:
        if getattr(config, "use_qk_norm", None) is False:
            raise ModelError("config.json sets use_qk_norm=false, but Qwen3 always has those norms")
        attention = Attention.from_config(
            config,
            qkv_bias=bool(config.attention_bias),
            output_bias=bool(config.attention_bias),
            head_norm_eps=config.rms_norm_eps,
            sliding_window=config.sliding_window,
        )
        return DecoderLayer.from_config(config, attention, qwen_mlp(config, index))
