"""The tiny checkpoints that another server is to serve, and the commands that serve them.

They keep to what both vLLM and FastDeploy load: heads of 128, the only size that FastDeploy's
attention has; bfloat16; `torch_dtype` and `rope_theta` as transformers 4 spells them; and a Qwen2
tokenizer with a padding token and a text for every id.
"""

from __future__ import annotations

import itertools
import json
import shlex
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

import numpy as np
import tokenizers

from conformance_tests.kit.models.checkpoints import Model, write_checkpoint
from conformance_tests.kit.models.recipes import Recipe
from fd_backends.contract import ConfigError

MAX_MODEL_LEN: Final = 640
CHUNK: Final = 128
CACHE_SLOTS: Final = 1024
"""FastDeploy wants room for the longest sequence and two more of its blocks of 64."""

_NOTE_FILE: Final = "fd-backends-conformance.json"
_VOCAB_SIZE: Final = 512
_SPECIAL: Final = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
WORD_IDS: Final = range(256, _VOCAB_SIZE - len(_SPECIAL))
"""The ids of words, each a space and one or two letters. The models draw no others."""
_TEMPLATE: Final = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_PAD, _START, _END = range(WORD_IDS.stop, _VOCAB_SIZE)
_HEAD_DIM: Final = 128
_SHARED: Final = {
    "vocab_size": _VOCAB_SIZE, "hidden_size": 4 * _HEAD_DIM, "intermediate_size": 256,
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
    "head_dim": _HEAD_DIM, "max_position_embeddings": 2048, "hidden_act": "silu",
    "rms_norm_eps": 1e-6, "rope_theta": 10000.0, "tie_word_embeddings": False,
    "torch_dtype": "bfloat16", "bos_token_id": _PAD, "pad_token_id": _PAD, "eos_token_id": _END,
}  # fmt: skip
# With one layer, a near-tie in the router changes only its own row.
_EXPERTS: Final = {
    "num_hidden_layers": 1, "num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True,
    "moe_intermediate_size": 256, "decoder_sparse_step": 1, "mlp_only_layers": [],
}  # fmt: skip
FAMILIES: Final[Mapping[str, Mapping[str, Any]]] = {
    "qwen3": {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"},
    "qwen2": {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"},
    "qwen3-moe": {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", **_EXPERTS},
}


def write_for_servers(root: Path) -> None:
    """Write each family's checkpoint into a new folder under `root`."""
    if taken := [name for name in FAMILIES if (root / name).exists()]:
        raise ConfigError(f"{root / taken[0]} exists already; name another folder")
    try:
        for name in FAMILIES:
            write_family(name, root / name)
    except OSError as error:
        raise ConfigError(f"cannot write the checkpoints into {root}: {error}") from error


def write_family(name: str, folder: Path) -> None:
    """Write one family's checkpoint."""
    write_checkpoint(Recipe(name, {**_SHARED, **FAMILIES[name]}, craft=_craft), folder)
    _write_tokenizer(folder)
    (folder / _NOTE_FILE).write_text(json.dumps({"family": name}))


def served_checkpoint(name: str) -> Model | None:
    """Return the model in a folder that `write_family` has written. None for any other model."""
    folder = Path(name).expanduser()
    return Model(name, folder) if (folder / _NOTE_FILE).is_file() else None


def serving_guide(root: Path) -> str:
    """Say how to serve the checkpoints under `root`, in a cache so small that it must preempt."""
    first, *others = FAMILIES
    model = shlex.quote(str(root / first))
    sizes = f"--max-model-len {MAX_MODEL_LEN} --max-num-batched-tokens {CHUNK} --max-num-seqs 8"
    return f"""\
Wrote {", ".join(FAMILIES)} into {root}. Serve one in a cache of {CACHE_SLOTS:,} slots, such as:

  vllm serve {model} --host 127.0.0.1 --port 8000 --dtype bfloat16 \\
    {sizes} \\
    --block-size 16 --num-gpu-blocks-override {CACHE_SLOTS // 16} \\
    --enable-prefix-caching --enable-prompt-tokens-details

  python -m fastdeploy.entrypoints.openai.api_server --model {model} \\
    --host 127.0.0.1 --port 8000 --metrics-port 8000 --enable-logprob \\
    {sizes} \\
    --block-size 64 --num-gpu-blocks-override {CACHE_SLOTS // 64} \\
    --enable-prefix-caching --enable-chunked-prefill --guided-decoding-backend auto

With another block size, give as many blocks as hold {CACHE_SLOTS:,} slots. Then check it:

  fd-backends conform --url http://127.0.0.1:8000 --model {model} --dtype bfloat16

Repeat that for {" and ".join(others)}. If the server can compute in float16 or float32, use that on
both sides: the limits are then far tighter.
"""


def _craft(weights: dict[str, Any], config: Mapping[str, Any]) -> None:
    """Make a fault in one slot of the cache show in 16 bits, and keep replies to plain words.

    Channel 0 of the residual stream is a constant. From it, the first key head and its query heads
    get one shared vector. RoPE then makes their attention fall with distance, so that the newest
    keys count however long the context is. The other heads attend by content.
    """
    shared = 0.7 * np.random.default_rng(0).choice([-1, 1], _HEAD_DIM) / 8
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[0] = 0
            weight *= 1.5 if "o_proj" in name else 1
        elif name.endswith(("q_proj.weight", "k_proj.weight")):
            heads = 2 if "q_proj" in name else 1
            weight[: heads * _HEAD_DIM] *= 0.5
            weight[:, 0] = 0
            weight[: heads * _HEAD_DIM, 0] = 2 * np.tile(shared, heads)
        elif name.endswith(("v_proj.weight", "up_proj.weight", "gate_proj.weight", "gate.weight")):
            weight[:, 0] = 0
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding /= embedding.std()
    embedding[:, 0] = 8
    head[:, 0] = 0
    others = np.delete(np.arange(config["vocab_size"]), WORD_IDS)
    head[others, 0] = -4


def _write_tokenizer(folder: Path) -> None:
    """Replace the suite's usual tokenizer. Older loaders read `vocab.json` and `merges.txt`."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters = string.ascii_lowercase
    starts = ["Ġ", *(f"Ġ{letter}" for letter in letters)]  # Ġ is a space.
    merges = [*itertools.product(starts, letters)][: len(WORD_IDS)]
    tokens = [*sorted(byte_level.alphabet()), *map("".join, merges)]
    vocabulary = {token: id_ for id_, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([*_SPECIAL])
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer.model.save(str(folder))
    added = {_PAD + at: {"content": text, "special": True} for at, text in enumerate(_SPECIAL)}
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "Qwen2Tokenizer",
            "added_tokens_decoder": added,
            "eos_token": _SPECIAL[2],
            "pad_token": _SPECIAL[0],
            "unk_token": None,
            "model_max_length": _SHARED["max_position_embeddings"],
            "chat_template": _TEMPLATE,
        },
        "generation_config.json": {"eos_token_id": [_END, _PAD], "pad_token_id": _PAD},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
