"""The routers and experts of published models, and values for them as extreme as trained ones."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from conformance_tests.kit.cases.ops import noise
from conformance_tests.kit.models.recipes import Recipe
from fd_backends.contract import (
    MXFP4,
    PLAIN_EXPERTS,
    ClampedSwiglu,
    ExpertOptions,
    QuantizedFormat,
    RouterOptions,
)

_INT4: Final = QuantizedFormat(codes="int4", group_size=32)
_GPTQ: Final = QuantizedFormat(codes="int4", group_size=128, scale_format="float16", has_zeros=True)
_FP8: Final = QuantizedFormat(codes="fp8", group_size=128, scale_format="float32")
_DEEPSEEK: Final = ("deepseek-v3", "glm4.5")
_ROUTER: Final = re.compile(r"\.(gate|router)\.")


class Mixture(NamedTuple):
    """A layer with experts, as a published model's `config.json` has it."""

    recipes: tuple[str, ...]
    """The suite's families that have such a router, the model's own first."""
    experts: int
    hidden: int
    inner: int
    router: RouterOptions
    has_bias: bool = False
    has_expert_scales: bool = False
    options: ExpertOptions = PLAIN_EXPERTS
    format: QuantizedFormat = _GPTQ
    """That of its published experts if they are quantized, and otherwise a common one."""


def _softmax(top_k: int, **options: Any) -> RouterOptions:
    return RouterOptions(top_k=top_k, renormalize=True, **options)


def _sigmoid(top_k: int, **options: Any) -> RouterOptions:
    return RouterOptions(scoring="sigmoid", top_k=top_k, renormalize=True, **options)


MIXTURES: Final = {
    "DeepSeek-V2-Lite": Mixture(
        ("deepseek-v2", "qwen2-moe"), 64, 2048, 1408, RouterOptions(top_k=6)
    ),
    "DeepSeek-V3": Mixture(
        _DEEPSEEK,
        *(256, 7168, 2048),
        _sigmoid(8, num_groups=8, top_groups=4, scale=2.5),
        has_bias=True,
        format=_FP8,
    ),
    "ERNIE-4.5-21B": Mixture(
        ("ernie4.5-moe",), 64, 2560, 1536, _softmax(6, least_sum=1e-12), has_bias=True
    ),
    "gemma-4-26B": Mixture(
        ("gemma4-moe",),
        *(128, 2816, 704),
        _softmax(8),
        has_expert_scales=True,
        options=ExpertOptions(gate_activation="gelu_tanh"),
    ),
    "GLM-4.5-Air": Mixture(("glm4.5",), 128, 4096, 1408, _sigmoid(8), has_bias=True),
    "gpt-oss-20b": Mixture(
        ("gpt-oss",),
        *(32, 2880, 2880),
        _softmax(4, bias_on_logits=True),
        has_bias=True,
        options=ExpertOptions(clamped_swiglu=ClampedSwiglu(limit=7, alpha=1.702), expert_bias=True),
        format=MXFP4,
    ),
    "granite-3.1-1b": Mixture(("granite-moe",), 32, 1024, 512, _softmax(8)),
    "Kimi-K2.5": Mixture(
        _DEEPSEEK, 384, 7168, 2048, _sigmoid(8, scale=2.827), has_bias=True, format=_INT4
    ),
    "Mixtral-8x7B": Mixture(("mixtral",), 8, 4096, 14336, _softmax(2)),
    "Qwen3-30B": Mixture(("qwen3-moe",), 128, 2048, 768, _softmax(8), format=_FP8),
    "Qwen3-Coder-Next": Mixture(("qwen2-moe",), 512, 2048, 512, _softmax(10)),
    "Qwen3.5-35B": Mixture(("qwen2-moe",), 256, 2048, 512, _softmax(8)),
}


def biases(mixture: Mixture) -> Mapping[str, NDArray[Any] | None]:
    """By its description, each kind of bias that training gives such a router.

    Balancing moves all of a layer's correction biases together, and only their differences count.
    """
    if not mixture.has_bias:
        return {"no bias": None}
    router = mixture.router
    size = 1 if router.bias_on_logits else 0.05 if router.scoring == "sigmoid" else 0.01
    spread = size * noise(mixture.experts)
    return {
        "a bias near 0": spread,
        "a bias near 20": spread + 20,
        "a bias near -3": spread - 3,
        "a bias that outweighs the scores": spread * 40,
    }


def extreme_logits(count: int, top_k: int) -> Mapping[str, NDArray[Any]]:
    """By its description, each row of logits."""
    rows, lone, last = iter(noise(16, count)), np.zeros(count), np.linspace(-4, 4, count)
    lone[count // 3] = 120  # Every other expert's softmax is then 0.
    neighbours = next(rows).copy()
    neighbours[-top_k - 1 :] += 6
    found = {f"logits spread by {size}": size * next(rows) for size in (2**-8, 1, 8, 30)}
    # A sigmoid is 1 from 17 on. Below 0 it keeps its precision, until it underflows near -100.
    found |= {f"logits near {mean}": mean + next(rows) for mean in (12, 95, -8, -17, -30, -110)}
    found |= {"one logit of 120": lone, "rising logits": last, "the best side by side": neighbours}
    return {about: row.astype(np.float32) for about, row in found.items()}


def tied_logits(count: int, top_k: int) -> NDArray[Any]:
    """Rows in which more experts share the top than can be chosen: all, and some far apart."""
    rows = np.zeros((3, count), np.float32)
    rows[1, np.linspace(1, count - 1, min(top_k + 3, count - 1)).astype(int)] = 2
    rows[2, 1::2] = 2
    return rows


def with_router_of(mixture: Mixture, name: str, recipe: Recipe, gain: float) -> Recipe:
    """A recipe's one sparse layer with the mixture's router, whose logits are `gain` times as wide.

    For a third of the tokens all logits lie near -20, and a correction bias lies near 8.
    """
    router = mixture.router
    counts = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    facts = dict.fromkeys(counts, mixture.experts) | {
        **dict.fromkeys(("num_experts_per_tok", "moe_k", "top_k_experts"), router.top_k),
        "norm_topk_prob": router.renormalize,
        "n_group": router.num_groups,
        "topk_group": router.top_groups,
        "routed_scaling_factor": router.scale,
        "topk_method": "greedy",  # Only DeepSeek-V2's recipe has it.
        "moe_intermediate_size": 8,
    }
    own = {key: value for key, value in facts.items() if key in recipe.config}
    recipe = recipe.with_one_sparse_layer().but(f"{name}-{gain:g}", **own)
    return replace(recipe, stored="float32", craft=partial(_train_router, mixture.experts, gain))


def _train_router(count: int, gain: float, weights: dict[str, Any], config: Any) -> None:
    weights["model.embed_tokens.weight"][:, 0] = 0
    weights["model.embed_tokens.weight"][::3, 0] = 8
    for name, weight in weights.items():
        if name.endswith("e_score_correction_bias"):
            weight += 8 * (weight.ndim == 1)  # A softmax's bias, a matrix here, stays small.
        elif weight.shape == (count, config["hidden_size"]) and _ROUTER.search(name):
            weight *= gain
            weight[:, 0] = -4
