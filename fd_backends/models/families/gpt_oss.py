"""gpt-oss."""

from __future__ import annotations

import math
from types import MappingProxyType
from typing import Any

from fd_backends.contract import ClampedSwiglu, ExpertOptions, ModelError, RouterOptions
from fd_backends.models import Attention, DecoderLayer, MixtureOfExperts, ModelFamily, Router


class GptOss(ModelFamily):
    """Attention with sinks, and experts with biases and a clamped activation in every layer."""

    config_class = "GptOssConfig"
    option_defaults = MappingProxyType({"swiglu_limit": 7.0, "swiglu_alpha": 1.702})
    # Its own code reads the first two. Older versions of the config class lack the others.
    unused_options = ("experts_per_token", "initial_context_length", *option_defaults)

    def layer(self, config: Any, index: int) -> DecoderLayer:
        for option in self.option_defaults:
            if not 0 < (value := getattr(config, option)) < math.inf:
                raise ModelError(f"config.json sets {option}={value}, which must be positive")
        attention = Attention.from_config(
            config,
            qkv_bias=bool(config.attention_bias),
            output_bias=bool(config.attention_bias),
            sliding_window=Attention.window_by_layer_type(config, index),
            sinks=True,
        )
        top_k = config.num_experts_per_tok
        router = Router(
            hidden_size=config.hidden_size,
            num_experts=config.num_local_experts,
            options=RouterOptions(top_k=top_k, renormalize=True, bias_on_logits=True),
            modules=("mlp.router",),
        )
        clamp = ClampedSwiglu(limit=config.swiglu_limit, alpha=config.swiglu_alpha)
        experts = MixtureOfExperts.from_config(
            config,
            router,
            size_option="intermediate_size",
            options=ExpertOptions(clamped_swiglu=clamp, expert_bias=True),
            fused_by_input=True,
        )
        return DecoderLayer.from_config(config, attention, experts)
