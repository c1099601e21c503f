"""The ERNIE 4.5 models with experts."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any

from fd_backends.contract import ModelError, RouterOptions
from fd_backends.models import Decoder, GatedMLP, Layer, Location, MixtureOfExperts, Router
from fd_backends.models.families.ernie4_5 import Ernie45

_BIAS = "moe_statics.e_score_correction_bias"


class Ernie45Moe(Ernie45):
    """ERNIE 4.5 with experts in a range of layers, chosen by biased softmax scores."""

    config_class = "Ernie4_5_MoeConfig"
    # Only training reads `moe_capacity`. The next two are read below, but not by transformers.
    unused_options = ("moe_capacity", "moe_gate", "moe_use_aux_free", "num_nextn_predict_layers")
    option_defaults = MappingProxyType({"moe_num_shared_experts": 0})

    def mlp(self, config: Any, index: int) -> Layer:
        if (gate := getattr(config, "moe_gate", None)) not in (None, "topk"):
            raise ModelError(f"moe_gate={gate!r} is not supported; only topk is")
        in_range = config.moe_layer_start_index <= index <= config.moe_layer_end_index
        if not in_range or (index + 1) % config.moe_layer_interval:
            return super().mlp(config, index)
        count = config.moe_num_experts
        biases = [Location(f"{module}.{_BIAS}", (1, count), 0) for module in ("mlp", "mlp.gate")]
        router = Router(
            hidden_size=config.hidden_size,
            num_experts=count,
            options=RouterOptions(
                top_k=config.moe_k, renormalize=True, least_sum=float(config.moe_norm_min)
            ),
            correction_bias=tuple(biases) if getattr(config, "moe_use_aux_free", True) else (),
        )
        shared = GatedMLP.from_config(
            config,
            module="mlp.shared_experts",
            intermediate_size=config.moe_intermediate_size * config.moe_num_shared_experts,
            size_option="moe_intermediate_size x moe_num_shared_experts",
            mlp_bias=bool(config.use_bias),
        )
        return MixtureOfExperts.from_config(
            config, router, shared_expert=shared if config.moe_num_shared_experts else None
        )

    def decoder(self, config: Any) -> Decoder:
        layers = super().decoder(config).layers
        return Decoder.from_config(config, layers, head_bias=bool(config.use_bias))

    def skipped_prefixes(self, config: Any) -> tuple[str, ...]:
        return "model.mtp_", "ernie.mtp_"
