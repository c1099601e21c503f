"""Published models' shapes, and the work that every contender gets. Nothing is downloaded."""

from __future__ import annotations

import json
import random
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import tokenizers

from benchmarks.features import SCHEMA
from fd_backends import GuidedDecodingParams

LLAMA_8B: Final[dict[str, Any]] = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 128_256,
    "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    "max_position_embeddings": 131_072, "rope_theta": 500_000.0, "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False, "dtype": "bfloat16",
}  # fmt: skip
QWEN_06B: Final[dict[str, Any]] = {
    "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "vocab_size": 151_936,
    "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28,
    "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128,
    "max_position_embeddings": 40_960, "rope_theta": 1_000_000.0, "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True, "dtype": "bfloat16",
}  # fmt: skip
QWEN_30B_A3B: Final[dict[str, Any]] = {
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "vocab_size": 151_936,
    "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 48,
    "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    "norm_topk_prob": True, "max_position_embeddings": 40_960, "rope_theta": 1_000_000.0,
    "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "dtype": "bfloat16",
}  # fmt: skip
QWEN_35B_A3B: Final[dict[str, Any]] = {
    "architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text",
    "vocab_size": 248_320, "hidden_size": 2048, "num_hidden_layers": 40,
    "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
    "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_num_key_heads": 16,
    "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512, "max_position_embeddings": 262_144,
    "rope_theta": 10_000_000.0, "partial_rotary_factor": 0.25, "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False, "dtype": "bfloat16",
}  # fmt: skip
SMOL_135M: Final[dict[str, Any]] = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 49_152,
    "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
    "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64,
    "max_position_embeddings": 8192, "rope_theta": 100_000.0, "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True, "dtype": "bfloat16",
}  # fmt: skip
_SHRUNK: Final[dict[str, Any]] = {
    "vocab_size": 512, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16,
    "max_position_embeddings": 128,
}  # fmt: skip
_FEW_EXPERTS: Final = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SMALL_STATES: Final = {
    "num_hidden_layers": 2, "full_attention_interval": 2, "linear_num_key_heads": 1,
    "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    "shared_expert_intermediate_size": 16,
}  # fmt: skip
_QWEN_TOKENS: Final = 151_669  # Fewer than the model's outputs.
TEMPERATURE: Final = 0.6
VARIANTS: Final[dict[str, dict[str, Any]]] = {
    "plain": {},
    "guided": {"guided_decoding": GuidedDecodingParams(json=SCHEMA)},
    "logprobs": {"logprobs": 5, "entropy": True},
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Workload:
    """The models and the amounts of work: full-sized on a GPU, and tiny in a rehearsal."""

    emulated: bool
    dtype: str
    large: dict[str, Any]
    """The model that decodes and prefills one sequence."""
    small: dict[str, Any]
    """The model that serves a batch."""
    sparse: dict[str, Any]
    """The model with experts, which also runs one sequence."""
    recurrent: dict[str, Any]
    """The model with gated delta nets and experts, which does too."""
    on_cpu: dict[str, Any]
    """The model of the stages `cpu` and `jax`."""
    context: int
    new_tokens: int
    prefill: int
    requests: int
    lengths: tuple[int, int]
    """The least and the most tokens in a request's prompt, and in its reply."""
    rounds: int
    """How often a figure is measured, after one round to warm up."""

    @property
    def device(self) -> str:
        """Where torch keeps the tensors."""
        return "cpu" if self.emulated else "cuda"

    def batch_requests(self, round_: int) -> list[tuple[list[int], int]]:
        """Return a round's prompts with their output lengths.

        Every round has the same lengths, but other tokens.
        """
        lengths, tokens = random.Random(0), random.Random(round_)
        ids = range(min(10_000, self.small["vocab_size"] - 1))
        return [
            (tokens.choices(ids, k=lengths.randint(*self.lengths)), lengths.randint(*self.lengths))
            for _ in range(self.requests)
        ]


FULL: Final = Workload(
    emulated=False, dtype="bfloat16", large=LLAMA_8B, small=QWEN_06B, sparse=QWEN_30B_A3B,
    recurrent=QWEN_35B_A3B, on_cpu=SMOL_135M, context=128, new_tokens=256, prefill=8192,
    requests=256, lengths=(100, 1024), rounds=3,
)  # fmt: skip
REHEARSAL: Final = Workload(
    emulated=True, dtype="float16", large=LLAMA_8B | _SHRUNK, small=QWEN_06B | _SHRUNK,
    sparse=QWEN_30B_A3B | _SHRUNK | _FEW_EXPERTS, on_cpu=SMOL_135M | _SHRUNK,
    recurrent=QWEN_35B_A3B | _SHRUNK | _FEW_EXPERTS | _SMALL_STATES, context=4,
    new_tokens=2, prefill=16, requests=2, lengths=(2, 4), rounds=1,
)  # fmt: skip


def write_model(folder: Path, config: dict[str, Any], *, tokenizer: bool = False) -> Path:
    """Write a model folder without weights, with a made-up tokenizer if one is asked for."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if tokenizer:
        size = min(_QWEN_TOKENS, config["vocab_size"])
        _made_up_tokenizer(size).save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text('{"eos_token": "<|end|>"}')
    return folder


def _made_up_tokenizer(size: int) -> tokenizers.Tokenizer:
    """Every byte, then random words; one token in 25 is punctuation, and may end a JSON string."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    seeded, tokens = random.Random(0), dict.fromkeys(sorted(byte_level.alphabet()))
    while len(tokens) < size - 1:
        letters = string.punctuation if seeded.random() < 0.04 else string.ascii_lowercase
        word = "".join(seeded.choices(letters, k=seeded.randint(2, 9 if "a" in letters else 4)))
        tokens[seeded.choice(["", "Ġ"]) + word] = None
    made = tokenizers.Tokenizer(tokenizers.models.BPE({t: id_ for id_, t in enumerate(tokens)}, []))
    made.pre_tokenizer = byte_level(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<|end|>"])
    return made


def _attention_layers(c: dict[str, Any]) -> int:
    return int(c["num_hidden_layers"] // c.get("full_attention_interval", 1))


def _delta_nets(c: dict[str, Any]) -> tuple[int, int]:
    """The weights and the state's values in all layers that have no attention."""
    if not (layers := c["num_hidden_layers"] - _attention_layers(c)):
        return 0, 0
    heads, key_dim = c["linear_num_value_heads"], c["linear_key_head_dim"]
    keys, values = c["linear_num_key_heads"] * key_dim, heads * c["linear_value_head_dim"]
    return layers * c["hidden_size"] * (2 * (keys + heads) + 3 * values), layers * key_dim * values


def _layer_weights(c: dict[str, Any]) -> int:
    """The weights that one token passes through: of the experts, only those that it is sent to."""
    heads = 2 * (c["num_attention_heads"] + c["num_key_value_heads"]) * c["head_dim"]
    if "full_attention_interval" in c:  # Each query head has a gate.
        heads += c["num_attention_heads"] * c["head_dim"]
    if "num_experts" in c:
        mlp = c["num_experts"] + 3 * c["num_experts_per_tok"] * c["moe_intermediate_size"]
        mlp += 3 * c.get("shared_expert_intermediate_size", 0)
    else:
        mlp = 3 * c["intermediate_size"]
    rows = _attention_layers(c) * heads + c["num_hidden_layers"] * mlp
    return int(c["hidden_size"] * rows + _delta_nets(c)[0])


def decode_bytes(c: dict[str, Any], context: int) -> int:
    """Return the bytes that a decode step must move: the layers, the head, cache and states."""
    states = 8 * _delta_nets(c)[1]  # They are float32, and are read and written.
    cached = 2 * _attention_layers(c) * c["num_key_value_heads"] * c["head_dim"] * context
    return int(2 * (_layer_weights(c) + c["vocab_size"] * c["hidden_size"] + cached) + states)


def prefill_flops(c: dict[str, Any], length: int) -> int:
    """Return a prefill's FLOPs: the layers' products, and the causal half of attention."""
    attention = _attention_layers(c) * c["num_attention_heads"] * c["head_dim"] * length
    return int(2 * length * (_layer_weights(c) + attention))
