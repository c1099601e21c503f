"""The Granite models with experts."""

from __future__ import annotations

from typing import Any

from fd_backends.contract import RouterOptions
from fd_backends.models import Layer, MixtureOfExperts, Router
from fd_backends.models.families.granite import Granite

_BLOCK = "block_sparse_moe"


class GraniteMoe(Granite):
    """Granite with experts in every layer, which its checkpoints store fused."""

    config_class = "GraniteMoeConfig"
    unused_options = ("activation_function",)  # Early checkpoints have it beside `hidden_act`.

    def mlp(self, config: Any) -> Layer:
        router = Router(
            hidden_size=config.hidden_size,
            num_experts=config.num_local_experts,
            # A softmax over the chosen logits equals one over all of them, renormalised.
            options=RouterOptions(top_k=config.num_experts_per_tok, renormalize=True),
            modules=(f"{_BLOCK}.router.layer", f"{_BLOCK}.router"),
        )
        return MixtureOfExperts.from_config(
            config,
            router,
            size_option="intermediate_size",
            module=f"{_BLOCK}.experts",
            fused_tensors=(
                (f"{_BLOCK}.input_linear.weight", f"{_BLOCK}.output_linear.weight"),
                (f"{_BLOCK}.experts.gate_up_proj", f"{_BLOCK}.experts.down_proj"),
            ),
        )
