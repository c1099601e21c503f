"""Configs of models with recurrent and latent attention, which are timed with random weights."""

from typing import Any, Final

SHAPES: Final[dict[str, dict[str, Any]]] = {
    "Qwen3.5-2B": {
        "architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text",
        "vocab_size": 248_320, "hidden_size": 2048, "intermediate_size": 6144,
        "num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2,
        "head_dim": 256, "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16, "linear_num_value_heads": 16, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "max_position_embeddings": 8192, "rope_theta": 1e7,
        "partial_rotary_factor": 0.25, "rms_norm_eps": 1e-6, "tie_word_embeddings": True,
        "dtype": "bfloat16",
    },
    "DeepSeek-V2-Lite": {
        "architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2",
        "vocab_size": 102_400, "hidden_size": 2048, "intermediate_size": 10_944,
        "num_hidden_layers": 27, "num_attention_heads": 16, "num_key_value_heads": 16,
        "q_lora_rank": None, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
        "v_head_dim": 128, "first_k_dense_replace": 1, "n_routed_experts": 64,
        "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408,
        "max_position_embeddings": 8192, "rope_theta": 1e4, "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False, "dtype": "bfloat16",
    },
}  # fmt: skip
