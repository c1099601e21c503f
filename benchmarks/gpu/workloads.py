"""Published models' shapes, and the work that every contender gets. Nothing is downloaded."""

from __future__ import annotations

import json
import random
import string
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
CONTEXT, NEW_TOKENS, PREFILL = 128, 256, 8192
_QWEN_TOKENS: Final = 151_669  # Fewer than the model's outputs.
TEMPERATURE: Final = 0.6
VARIANTS: Final[dict[str, dict[str, Any]]] = {
    "plain": {},
    "guided": {"guided_decoding": GuidedDecodingParams(json=SCHEMA)},
    "logprobs": {"logprobs": 5, "entropy": True},
}


def write_model(folder: Path, config: dict[str, Any], *, tokenizer: bool = False) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if tokenizer:
        _made_up_tokenizer(_QWEN_TOKENS).save(str(folder / "tokenizer.json"))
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


def batch_requests(round_: int) -> list[tuple[list[int], int]]:
    """256 prompts with their output lengths. Each round has the same lengths and new tokens."""
    lengths, tokens = random.Random(0), random.Random(round_)
    return [
        (tokens.choices(range(10_000), k=lengths.randint(100, 1024)), lengths.randint(100, 1024))
        for _ in range(256)
    ]


def _layer_weights(c: dict[str, Any]) -> int:
    heads = 2 * (c["num_attention_heads"] + c["num_key_value_heads"]) * c["head_dim"]
    return int(c["num_hidden_layers"] * c["hidden_size"] * (heads + 3 * c["intermediate_size"]))


def decode_bytes(c: dict[str, Any], context: int) -> int:
    """What one step must read: the layers, the head, and the keys and values."""
    cached = 2 * c["num_hidden_layers"] * c["num_key_value_heads"] * c["head_dim"] * context
    return int(2 * (_layer_weights(c) + c["vocab_size"] * c["hidden_size"] + cached))


def prefill_flops(c: dict[str, Any], length: int) -> int:
    """The layers' products, and the causal half of attention."""
    attention = c["num_hidden_layers"] * c["num_attention_heads"] * c["head_dim"] * length
    return int(2 * length * (_layer_weights(c) + attention))


def report(name: str, value: object) -> None:
    """Each contender is a process, and tells its figures as lines of JSON."""
    print(json.dumps({name: value}), flush=True)
