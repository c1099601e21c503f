"""The name that GGUF has for each tensor of a transformers checkpoint."""

from __future__ import annotations

import re
from typing import Final, NamedTuple

_OUTSIDE_LAYERS: Final = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}
_MODULES: Final = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "post_self_attn_layernorm": "post_attention_norm",
    "post_mlp_layernorm": "post_ffw_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "router.proj": "ffn_gate_inp",
    "block_sparse_moe.gate": "ffn_gate_inp",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "shared_mlp.input_linear": "ffn_gate_up_shexp",  # No file has it whole.
    "shared_mlp.output_linear": "ffn_down_shexp",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
} | {
    f"{module}.{part}_proj": f"ffn_{part}{ending}"
    for module, ending in (
        ("mlp", ""),
        ("mlp.shared_expert", "_shexp"),
        ("mlp.shared_experts", "_shexp"),
    )
    for part in ("gate", "up", "down")
}
_BARE_TENSORS: Final = {
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.moe_statics.e_score_correction_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
}
_NO_FFN_NORM: Final = (
    "olmo2", "gemma3", "gemma4", "glm4moe", "gpt-oss", "qwen3next", "qwen35", "qwen35moe",
)  # fmt: skip
"""The architectures that keep transformers' name for `post_attention_layernorm`."""
_PROJECTIONS: Final = {"w1": "gate", "w3": "up", "w2": "down"}
_LAYER: Final = re.compile(r"model\.layers\.(\d+)\.(.+)")
_EXPERT: Final = re.compile(r"(?:.+\.)?experts\.(\d+)\.(\w+?)(?:_proj)?")


class GgufName(NamedTuple):
    """A tensor's name, such as "blk.3." + "attn_q" + ".weight"."""

    layer: str
    module: str
    ending: str
    expert: int | None = None
    """Its place in a stack of all experts."""

    def __str__(self) -> str:
        return self.layer + self.module + self.ending

    def beside(self, module: str) -> str:
        """The name of the same kind of tensor in another of the layer's modules."""
        return self.layer + module + self.ending


def gguf_name(name: str, architecture: str) -> GgufName:
    """Translate a name. One that GGUF lacks stays as it is, and is then not found."""
    layer = ""
    if found := _LAYER.fullmatch(name):
        layer, name = f"blk.{found[1]}.", found[2]
    if name in _BARE_TENSORS:
        module, dot, ending = _BARE_TENSORS[name].partition(".")
        return GgufName(layer, module, dot + ending)
    module, _, ending = name.rpartition(".")
    if found := _EXPERT.fullmatch(module):
        stack = f"ffn_{_PROJECTIONS.get(found[2], found[2])}_exps"
        return GgufName(layer, stack, f".{ending}", int(found[1]))
    if module == "post_attention_layernorm" and architecture in _NO_FFN_NORM:
        return GgufName(layer, "post_attention_norm", f".{ending}")
    return GgufName(
        layer, (_MODULES if layer else _OUTSIDE_LAYERS).get(module, module), f".{ending}"
    )
