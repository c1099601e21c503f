"""Recurrent and latent attention on `cpu`, beside llama.cpp: `python -m benchmarks.architectures`.

Both engines get random weights of the same shapes: ours in `w4a8`, and llama.cpp's in Q4_0.
"""

from __future__ import annotations

import contextlib
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Final

import typer

from benchmarks.contenders import Contender, LlamaCpp, Ours, Work
from benchmarks.quantized import WORKLOADS, best_medians
from fd_backends.ops import usable_cpus

CONFIGS: Final[dict[str, dict[str, Any]]] = {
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
_LONG_DECODE: Final = Work("Decode after 4,096 tokens", 4097, new_tokens=16, reuses_prompts=True)
_LONG_PREFILL: Final = Work("Prefill, 4,096 tokens", 4096)
_CACHE_BLOCKS: Final = 1024  # It holds every prompt, so that none is prefilled twice.


def main(
    model: Annotated[str, typer.Argument(help=f"One of {', '.join(CONFIGS)}.")],
    layers: Annotated[int | None, typer.Option(help="Keep so many, to fit in memory.")] = None,
    rounds: int = 5,
    long_context: bool = True,
) -> None:
    """Print each engine's tokens per second, and their ratio."""
    from benchmarks.random_gguf import write_random_gguf

    config = CONFIGS[model] | ({"num_hidden_layers": layers} if layers else {})
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        (folder := Path(scratch)).joinpath("config.json").write_text(json.dumps(config))
        write_random_gguf(config, path := folder / "Q4_0.gguf")
        dummy = partial(Ours, load_format="dummy", max_num_seqs=16)
        contenders = [Contender("w4a8", "", dummy, folder, "w4a8", _CACHE_BLOCKS)]
        contenders += (
            Contender("Q4_0", "flash" * flash, LlamaCpp, path, flash, usable_cpus())
            for flash in (False, True)
        )
        for contender in contenders:
            stack.callback(contender.close)
        print({one.peer: f"{one.weight_bytes() / 1e6:,.0f} MB" for one in contenders})
        for work in (*WORKLOADS, *((_LONG_DECODE, _LONG_PREFILL) if long_context else ())):
            is_slow = work is _LONG_PREFILL  # The long decode's prompt has warmed it up.
            best = best_medians(work, contenders, 1 if is_slow else rounds, warms_up=not is_slow)
            print(f"  {best['w4a8'] / best['Q4_0']:.2f}x", flush=True)


if __name__ == "__main__":
    typer.run(main)
