"""The sizes at which chips break: those of real loads, and the shapes of published models."""

from __future__ import annotations

from typing import Final, NamedTuple


class Sizes(NamedTuple):
    """Most lie a little past a power of two, so that a last, partial tile is there too."""

    context: int
    """A context that is really prefilled, or has real heads."""
    sparse_context: int
    """A context of which only a few rows are computed, with narrow heads."""
    step_rows: int
    sequences: int
    cache_bytes: int
    """The size of the large cache. It has over 2^17 slots in any case."""
    soak_steps: int
    expert_values: int
    """The most weights in a case with experts of a published model's own widths."""
    collective_bytes: int
    """Each rank's largest message is a little over this."""


USUAL: Final = Sizes(
    context=16_500,
    sparse_context=66_000,
    step_rows=8_229,
    sequences=1_030,
    cache_bytes=136 << 20,
    soak_steps=2_100,
    expert_values=18 << 20,
    collective_bytes=64 << 20,
)
THOROUGH: Final = Sizes(
    context=131_072,
    sparse_context=263_000,
    step_rows=32_805,
    sequences=4_100,
    cache_bytes=17 << 30,  # Keys and values then each have over 2^31 elements.
    soak_steps=66_000,
    expert_values=340 << 20,  # Two experts of Mixtral.
    collective_bytes=512 << 20,
)


class Shape(NamedTuple):
    """A layer's sizes in a published model's `config.json`."""

    recipe: str
    """The suite's family that is most like it."""
    hidden: int
    intermediate: int
    expert: int | None
    """The width of one expert."""
    heads: int
    kv_heads: int
    head_dim: int
    rotary_share: float = 1


# Latent attention has keys of 192 and values of 128, so both sizes stand here for those models.
SHAPES: Final = {
    "DeepSeek-V2-Lite": Shape("llama", 2048, 10944, 1408, 16, 16, 192),
    "DeepSeek-V3": Shape("llama", 7168, 18432, 2048, 128, 128, 128),
    "ERNIE-4.5-0.3B": Shape("ernie4.5", 1024, 3072, None, 16, 2, 128),
    "ERNIE-4.5-21B": Shape("ernie4.5", 2560, 12288, 1536, 20, 4, 128),
    "gemma-4-26B": Shape("qwen3", 2816, 2112, 704, 16, 8, 256),
    "gemma-4-26B-global": Shape("qwen3", 2816, 2112, 704, 16, 2, 512),
    "GLM-4.5-Air": Shape("glm", 4096, 10944, 1408, 96, 8, 128, 0.5),
    "gpt-oss-20b": Shape("mistral", 2880, 2880, None, 64, 8, 64),
    "granite-3.1-1b": Shape("llama", 1024, 512, None, 16, 8, 64),
    "Kimi-K2.5": Shape("llama", 7168, 18432, 2048, 64, 64, 192),
    "Llama-3.1-8B": Shape("llama3", 4096, 14336, None, 32, 8, 128),
    "phi-4": Shape("llama", 5120, 17920, None, 40, 10, 128),
    "Qwen2.5-7B": Shape("qwen2", 3584, 18944, None, 28, 4, 128),
    "Qwen3-0.6B": Shape("qwen3", 1024, 3072, None, 16, 8, 128),
    "Qwen3-30B": Shape("qwen3", 2048, 6144, 768, 32, 4, 128),
    "Qwen3-32B": Shape("qwen3", 5120, 25600, None, 64, 8, 128),
    "Qwen3-Coder-Next": Shape("glm4", 2048, 5120, 512, 16, 2, 256, 0.25),
    "Qwen3.5-27B": Shape("qwen3", 5120, 17408, None, 24, 4, 256),
    "SmolLM2-1.7B": Shape("llama", 2048, 8192, None, 32, 32, 64),
}
HIDDEN_SIZES: Final = sorted({shape.hidden for shape in SHAPES.values()})
MLP_WIDTHS: Final = sorted(
    {width for shape in SHAPES.values() for width in (shape.intermediate, shape.expert) if width}
)
ODD_HEAD_DIMS: Final = (80, 96, 112)
LONG_HEADS: Final = {
    (4, 2, 64): 4_200,
    (2, 1, 80): 4_200,
    (2, 1, 256): 4_200,
    (32, 4, 128): 1_100,
}
"""Query heads, key heads and head size, each with a context for it. Kernels differ by these."""
WINDOWS: Final = (128, 1024, 4096)


def landmarks(length: int, count: int) -> list[int]:
    """`count` positions below `length`: the first, both sides of each power of two from 256 on,
    and others spread evenly. Tiles and splits begin and end at such places."""
    edges = [2**power + side for power in range(8, length.bit_length()) for side in (-1, 0)]
    chosen = dict.fromkeys([0, *(edge for edge in reversed(edges) if edge < length)][:count])
    spare = count - len(chosen)
    for number in range(1, spare + 1):
        position = number * (length - 1) // spare
        while position in chosen:
            position -= 1
        chosen[position] = None
    return sorted(chosen)


def large_cache_blocks(sizes: Sizes, block_size: int, block_bytes: int, free_bytes: int) -> int:
    """As many blocks as the run's `cache_bytes` and half of the free memory allow."""
    fitting = min(sizes.cache_bytes, free_bytes // 2) // block_bytes
    return min(max(fitting, 2**17 // block_size + 8), (2**31 - 1) // block_size)
