"""The tiny models. Between them they use every option, stored type and config spelling."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Final

VOCAB_SIZE: Final = 331  # Wider than the tokenizer, and no multiple of 32.
WIDE_VOCAB_SIZE: Final = 152_003
LARGEST_VOCAB_SIZE: Final = 262_144
POISON: Final = VOCAB_SIZE - 1
"""In a poisoned model, this id's embedding is NaN."""

_SIZES: Final = {
    "vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 104, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048,
    "hidden_act": "silu", "rms_norm_eps": 1e-3, "tie_word_embeddings": False, "pad_token_id": None,
    "bos_token_id": None, "eos_token_id": None,
}  # fmt: skip


def head_dim_of(config: Mapping[str, Any]) -> int:
    """The size of one attention head in a model's config."""
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


@dataclass(frozen=True, slots=True)
class Recipe:
    """How to write one checkpoint. Recipes with the same name must be the same."""

    name: str
    config: Mapping[str, Any]
    stored: str = "bfloat16"
    shards: int = 1
    poisoned: bool = False
    seed: str = ""
    craft: Callable[[dict[str, Any], Mapping[str, Any]], None] | None = None
    """Changes the random weights in place. It gets them by name, and the config."""
    tokenizer: str = "byte-level"

    @property
    def architecture(self) -> str:
        """The name of the model's class in transformers."""
        return str(self.config["architectures"][0])

    def with_poison(self) -> Recipe:
        """This model with one token whose embedding is NaN."""
        return replace(self.but("poisoned", tie_word_embeddings=False), poisoned=True)

    def with_sentencepiece(self) -> Recipe:
        """This model with a SentencePiece tokenizer."""
        return replace(self.but("sentencepiece"), tokenizer="sentencepiece")

    def retrained(self) -> Recipe:
        """This model with other weights, as after a step of training."""
        return replace(self.but("retrained", tie_word_embeddings=False), seed="retrained")

    def reseeded(self) -> Recipe:
        """This very config with other weights. A tied head stays tied."""
        return replace(self.but("reseeded"), seed="reseeded")

    @property
    def heads(self) -> tuple[int, int, int]:
        """The number of query heads and of key heads, and their size."""
        config = self.config
        return config["num_attention_heads"], config["num_key_value_heads"], head_dim_of(config)

    def with_heads(self, heads: int, kv_heads: int, dim: int, hidden: int = 64) -> Recipe:
        """transformers wants a hidden size that the number of heads divides."""
        return self.but(
            f"{heads}-{kv_heads}-{dim}",
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            head_dim=dim,
            hidden_size=hidden + -hidden % math.lcm(heads, 8),
        )

    def aligned(self) -> Recipe:
        """This model with products whose sides are multiples of 128, on each of two ranks too.

        Most quantized kernels take no others. The heads keep their size if that divides 128. A
        model with experts keeps one layer, to stay small.
        """
        dim = self.heads[2] if 128 % self.heads[2] == 0 else 64
        widths = [key for key in self.config if key.endswith("intermediate_size")]
        heads = self.with_heads(256 // dim, 128 // dim + (dim == 128), dim, hidden=256)
        model = heads.but("aligned", **dict.fromkeys(widths, 256))
        return model.with_one_sparse_layer() if len(widths) > 1 else model

    def but(self, name: str, **changes: Any) -> Recipe:
        """This model under a longer name, with some keys of its config changed."""
        return replace(self, name=f"{self.name}-{name}", config={**self.config, **changes})

    def one_layer(self, name: str, **changes: Any) -> Recipe:
        """A model for a check of size. Every dtype holds its weights as they are stored."""
        usual = {"num_hidden_layers": 1, "tie_word_embeddings": False}
        return replace(self.but(name, **usual | changes), stored="bfloat16", shards=1)

    def with_one_sparse_layer(self) -> Recipe:
        """This model with a single layer, which has experts.

        A row that a near-tie routes otherwise then has no effect on any other row.
        """
        sparse = {"first_k_dense_replace": 0, "moe_layer_start_index": 0, "mlp_only_layers": []}
        changes = {key: value for key, value in sparse.items() if key in self.config}
        if "global_head_dim" in self.config:  # Gemma 4 always ends with a full layer.
            changes["layer_types"] = ["full_attention"]
        return self.one_layer("sparse", **changes)

    def with_plain_rope(self, theta: float, positions: int) -> Recipe:
        """This model without RoPE scaling, and with another base and context length."""
        config = {key: value for key, value in self.config.items() if not key.startswith("rope_")}
        return replace(self, config=config).but(
            f"{positions}-positions", rope_theta=theta, max_position_embeddings=positions
        )

    def with_window(self, window: int | None) -> Recipe:
        """The model with this window in every layer, if its family has windows."""
        if self.config["model_type"] in ("qwen2", "qwen3"):
            switches = {"use_sliding_window": bool(window), "max_window_layers": 0}
        elif self.config["model_type"] in ("mistral", "mixtral", "phi3"):
            switches = {}
        else:
            return self
        return self.but(f"window-{window}", sliding_window=window, **switches)


def _recipe(
    name: str, family: str, stored: str = "bfloat16", shards: int = 1, **options: Any
) -> Recipe:
    """`rope_theta` and `rope_scaling` are transformers 4's spelling; `rope_parameters` is 5's."""
    spelling = (
        {"dtype": stored}
        if "rope_parameters" in options
        else {"torch_dtype": stored, "rope_theta": 500.0}
    )
    identity = {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower()}
    return Recipe(name, identity | _SIZES | spelling | options, stored, shards)


_ORIGINAL: Final = {"original_max_position_embeddings": 64}
_MULTIPLIERS: Final[dict[str, Any]] = {
    "embedding_multiplier": 1.5, "residual_multiplier": 0.6, "attention_multiplier": 0.3,
    "logits_scaling": 1.2,
}  # fmt: skip
_MIXED_WINDOWS: Final[dict[str, Any]] = {
    "sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"],
}  # fmt: skip
_GEMMA4: Final[dict[str, Any]] = {
    "model_type": "gemma4_text", "sliding_window": 10, "head_dim": 32, "global_head_dim": 64,
    "final_logit_softcapping": 5.0, "tie_word_embeddings": True, "hidden_size": 72,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {
            "rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.25,
        },
    },
}  # fmt: skip
_LATENT: Final[dict[str, Any]] = {
    "num_key_value_heads": 4, "kv_lora_rank": 40, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16,
    "v_head_dim": 32, "first_k_dense_replace": 1, "n_routed_experts": 12, "num_experts_per_tok": 3,
    "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5,
}  # fmt: skip
RECIPES: Final = {
    recipe.name: recipe
    for recipe in (
        _recipe("llama", "Llama", "float32"),
        _recipe(
            "llama3",
            "Llama",
            shards=3,
            tie_word_embeddings=True,
            attention_bias=True,
            mlp_bias=True,
            rope_scaling={
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **_ORIGINAL,
            },
        ),
        _recipe(
            "llama-linear",
            "Llama",
            num_key_value_heads=4,
            rope_scaling={"type": "linear", "factor": 3.0},
        ),
        _recipe(
            "mistral", "Mistral", "float16", sliding_window=11, head_dim=32, num_key_value_heads=1
        ),
        _recipe(
            "qwen2",
            "Qwen2",
            tie_word_embeddings=True,
            use_sliding_window=True,
            sliding_window=9,
            max_window_layers=1,
        ),
        _recipe(
            "qwen3",
            "Qwen3",
            head_dim=32,
            rope_parameters={"rope_type": "yarn", "rope_theta": 900.0, "factor": 32.0, **_ORIGINAL},
        ),
        _recipe(
            "ernie4.5",
            "Ernie4_5",
            head_dim=32,
            use_bias=True,
            tie_word_embeddings=True,
            rope_parameters={"rope_type": "default", "rope_theta": 300.0},
        ),
        _recipe("glm", "Glm", head_dim=32, partial_rotary_factor=0.5, attention_bias=True),
        _recipe("glm4", "Glm4", head_dim=16, partial_rotary_factor=0.5, attention_bias=False),
        _recipe("phi3", "Phi3", partial_rotary_factor=0.75, sliding_window=13),
        _recipe("granite", "Granite", attention_bias=True, **_MULTIPLIERS),
        _recipe(
            "granite4",
            "GraniteMoeHybrid",
            **_MULTIPLIERS,
            layer_types=["attention"] * 2,
            position_embedding_type="rope",
            shared_intermediate_size=88,
            num_local_experts=0,
            num_experts_per_tok=0,
            mamba_n_heads=1,
            tie_word_embeddings=True,
        ),
        _recipe("olmo2", "Olmo2", attention_bias=True, num_key_value_heads=1),
        _recipe(
            "olmo3",
            "Olmo3",
            **_MIXED_WINDOWS,
            rope_scaling={"rope_type": "yarn", "factor": 32.0, **_ORIGINAL},
        ),
        _recipe(
            "gemma3",
            "Gemma3",
            model_type="gemma3_text",
            **_MIXED_WINDOWS,
            hidden_size=72,  # No 16-bit type holds its square root.
            head_dim=32,
            query_pre_attn_scalar=24,
            final_logit_softcapping=5.0,
            tie_word_embeddings=True,
            rope_parameters={
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
                "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0},
            },
        ),
        _recipe(
            "gemma4",
            "Gemma4",
            **_GEMMA4,
            num_hidden_layers=5,
            layer_types=["sliding_attention", "sliding_attention", "full_attention"]
            + _MIXED_WINDOWS["layer_types"],
            num_kv_shared_layers=2,
            use_double_wide_mlp=True,
            hidden_size_per_layer_input=24,
            vocab_size_per_layer_input=VOCAB_SIZE,
        ),
    )
}
_EXPERTS: Final[dict[str, Any]] = {"num_hidden_layers": 3, "moe_intermediate_size": 24}
MOE_RECIPES: Final = {
    recipe.name: recipe
    for recipe in (
        _recipe(
            "qwen3-moe",
            "Qwen3Moe",
            model_type="qwen3_moe",
            **_EXPERTS,
            num_experts=8,
            num_experts_per_tok=3,
            norm_topk_prob=True,
            mlp_only_layers=[1],
        ),
        _recipe(
            "qwen2-moe",
            "Qwen2Moe",
            "float16",
            model_type="qwen2_moe",
            moe_intermediate_size=20,
            shared_expert_intermediate_size=56,
            num_experts=6,
            num_experts_per_tok=2,
            norm_topk_prob=False,
        ),
        _recipe(
            "mixtral",
            "Mixtral",
            shards=2,
            intermediate_size=40,
            num_local_experts=4,
            num_experts_per_tok=2,
            sliding_window=11,
        ),
        _recipe(
            "granite-moe",
            "GraniteMoe",
            **_MULTIPLIERS,
            intermediate_size=24,
            num_local_experts=5,
            num_experts_per_tok=2,
            tie_word_embeddings=True,
        ),
        _recipe(
            "ernie4.5-moe",
            "Ernie4_5_Moe",
            model_type="ernie4_5_moe",
            **_EXPERTS,
            moe_num_experts=8,
            moe_k=2,
            moe_num_shared_experts=2,
            moe_layer_start_index=1,
            use_bias=True,
        ),
        _recipe(
            "glm4.5",
            "Glm4Moe",
            model_type="glm4_moe",
            **_EXPERTS,
            n_routed_experts=12,
            num_experts_per_tok=3,
            n_group=4,
            topk_group=2,
            routed_scaling_factor=2.5,
            first_k_dense_replace=1,
            head_dim=32,
            partial_rotary_factor=0.5,
            attention_bias=True,
            use_qk_norm=True,
        ),
        _recipe(
            "gpt-oss",
            "GptOss",
            model_type="gpt_oss",
            intermediate_size=96,  # Two ranks cut through one of MXFP4's three groups.
            num_local_experts=6,
            num_experts_per_tok=2,
            head_dim=32,
            sliding_window=10,
            swiglu_limit=1.5,
            rope_scaling={"rope_type": "yarn", "factor": 32.0, "truncate": False, **_ORIGINAL},
        ),
        _recipe(
            "deepseek-v2",
            "DeepseekV2",
            model_type="deepseek_v2",
            **_EXPERTS | _LATENT,
            q_lora_rank=None,
            topk_method="group_limited_greedy",
            rope_scaling={"type": "yarn", "factor": 32, "mscale": 0.9, "mscale_all_dim": 0.7}
            | _ORIGINAL,
        ),
        _recipe(
            "deepseek-v3",
            "DeepseekV3",
            model_type="deepseek_v3",
            **_EXPERTS | _LATENT,
            q_lora_rank=48,
            attention_bias=True,
        ),
        _recipe(
            "gemma4-moe",
            "Gemma4",
            **_GEMMA4 | _EXPERTS,
            layer_types=["sliding_attention", *_MIXED_WINDOWS["layer_types"]],
            attention_k_eq_v=True,
            num_global_key_value_heads=1,
            hidden_size_per_layer_input=0,
            enable_moe_block=True,
            num_experts=8,
            top_k_experts=3,
        ),
    )
}
"""The families with experts. Between them they use every option of the router."""
_DELTA_NETS: Final[dict[str, Any]] = {
    "num_hidden_layers": 3, "head_dim": 32, "linear_conv_kernel_dim": 4,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}  # fmt: skip
_GATED_EXPERTS: Final[dict[str, Any]] = {
    "moe_intermediate_size": 24, "shared_expert_intermediate_size": 40, "num_experts": 6,
    "num_experts_per_tok": 2,
}  # fmt: skip
_MROPE: Final = {
    "rope_type": "default", "rope_theta": 700.0, "partial_rotary_factor": 0.75,
    "mrope_section": [4, 4, 4], "mrope_interleaved": True,
}  # fmt: skip
RECURRENT_RECIPES: Final = {
    recipe.name: recipe
    for recipe in (
        _recipe(
            "qwen3.5", "Qwen3_5", model_type="qwen3_5_text", **_DELTA_NETS, rope_parameters=_MROPE
        ),
        _recipe(
            "qwen3.5-moe",
            "Qwen3_5Moe",
            model_type="qwen3_5_moe_text",
            **dict[str, Any](_DELTA_NETS, linear_num_value_heads=6, linear_conv_kernel_dim=3),
            **_GATED_EXPERTS,
            rope_parameters=_MROPE,
            tie_word_embeddings=True,
        ),
        _recipe(
            "qwen3-next",
            "Qwen3Next",
            model_type="qwen3_next",
            **dict[str, Any](_DELTA_NETS, layer_types=None),
            **_GATED_EXPERTS,
            full_attention_interval=2,
            partial_rotary_factor=0.5,
            attention_bias=True,
            norm_topk_prob=False,
            mlp_only_layers=[0],
        ),
    )
}
"""The families with recurrent layers. The first has no experts."""

ALL_RECIPES: Final = RECIPES | MOE_RECIPES | RECURRENT_RECIPES
