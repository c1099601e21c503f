"""Refusing the options of `config.json` that would change the model and that nothing here reads."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Final

from transformers import GenerationConfig

from fd_backends.contract import ModelError

# Aliases that transformers folds into a field, or that every architecture takes here.
_ALSO_READ: Final = {
    "rope_scaling", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings",
    "head_dim", "torch_dtype",
}  # fmt: skip
# Notes from training and exporting tools, which say nothing about the forward pass.
_NOTE: Final = re.compile(
    r"^(_|unsloth|transformers|is_\w+_config$|use_(flash|sdpa|cache|recompute|bfloat16)|fuse_)"
    r"|^output_(attentions|hidden_states|past)$"
    r"|(_version|_token_id|dropout|_dropout_prob|_pdrop|_implementation|_length|_seq_len)$"
    r"|^(pretraining_tp|gradient_checkpointing|initializer_range|tie_encoder_decoder|use_rmsnorm|is_causal)$"
)
_ARITHMETIC: Final = re.compile(
    r"rope|rotary|attn|attention|norm|scal|softcap|logit|window|expert|moe|bias|activation|alibi"
    r"|layer|head|embed|mlp|clip|residual|quant|position"
)


def refuse_unread_options(raw: Mapping[str, Any], config_class: Any) -> None:
    """Raise for an unknown option that is on, and is a number or is named like arithmetic."""
    known = {field.name for field in dataclasses.fields(config_class)} | _ALSO_READ
    known |= {*config_class.attribute_map, *config_class.attribute_map.values()}
    known |= vars(GenerationConfig()).keys()  # Old checkpoints keep sampling defaults here too.
    for key in ("is_causal", "use_rmsnorm"):
        if raw.get(key) is False:
            raise ModelError(f"config.json sets {key}=false, which is not supported")
    for key, value in raw.items():
        if not value or key in known or _NOTE.search(key):
            continue
        if isinstance(value, int | float) or _ARITHMETIC.search(key):
            raise ModelError(
                f"config.json sets {key}={value!r:.60}, which {config_class.model_type} models "
                f'would ignore. If it does not matter, pass hf_overrides={{"{key}": null}}'
            )
