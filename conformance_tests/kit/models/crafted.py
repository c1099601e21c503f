"""Models whose weights are set so that one fault of size moves their logprobs a long way."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Final

import numpy as np

from conformance_tests.kit.models.recipes import Recipe, head_dim_of
from conformance_tests.kit.models.tokenizer import TOKENIZER_SIZE

NEEDLES: Final = range(64)
"""The tokens that probes look for. Needles n and n + 32 answer to the same code."""
PROBES: Final = range(64, 80)
"""The n-th of these attends to code n with its even heads, and to code n + 16 with its odd ones."""
REPELLED: Final = 80
"""A token whose score on its own key is as far below 0 as a probe's on its needle is above."""
BLANK: Final = 81
"""A token whose key is 0 at every position, so that one block of it can stand for many."""
_FILLERS: Final = range(82, TOKENIZER_SIZE - 1)

_LAYER: Final = "model.layers.0"
_Weights = dict[str, Any]
_Config = Mapping[str, Any]


def haystack(length: int, placed: Mapping[int, int]) -> list[int]:
    """`length + 1` tokens that neither look nor are looked for, with others at some positions.

    Early ones have even ids and late ones odd ids, so attention that is spread over all of them has
    a result that depends on both.
    """
    tokens = np.random.default_rng(length).choice(_FILLERS[::2], length + 1)
    tokens[length // 2 :] += 1
    tokens[[*placed]] = [*placed.values()]
    return list(tokens.tolist())


def needle_model(recipe: Recipe, positions: int, score: float = 24) -> Recipe:
    """A probe gives this score to its needles, however far away, and about 0 to other tokens.

    The default far outweighs any context. The codes lie in a head's last values, which so large a
    theta hardly turns. Its other values still turn, and set how two needles share the attention.
    """
    recipe = recipe.with_heads(*recipe.heads, hidden=96).with_plain_rope(1e10, positions)
    return replace(recipe.one_layer(f"needles-{score}"), craft=partial(_plant_needles, score))


def code_width(head_dim: int) -> int:
    """How many of a head's values hold a needle's code. So many codes are orthogonal."""
    return min(16, 1 << max(0, head_dim.bit_length() - 3))


def _plant_needles(score: float, weights: _Weights, config: _Config) -> None:
    dim, hidden = head_dim_of(config), config["hidden_size"]
    width = code_width(dim)
    hadamard = np.ones((1, 1))
    while len(hadamard) < width:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]])
    codes = np.resize(np.concatenate([hadamard, -hadamard]), (32, width))

    # A row of the embedding is its key's code, its even and odd queries' codes, and its content.
    # The content's mean is positive for even ids, and half as large and negative for odd ones.
    table = weights["model.embed_tokens.weight"]
    table[:] = np.where(table * math.sqrt(hidden) > np.resize([-2.3, 1], (len(table), 1)), 1, -1)
    key, even, odd = (table[:, part * width : (part + 1) * width] for part in range(3))
    key[:] = even[:] = odd[:] = 0
    key[NEEDLES] = np.tile(codes, (2, 1))
    even[PROBES], odd[PROBES] = codes[:16], codes[16:]
    key[REPELLED], even[REPELLED], odd[REPELLED] = codes[0], -codes[0], -codes[0]
    table /= 4
    table[BLANK] = 0
    weights.get(f"{_LAYER}.self_attn.k_proj.bias", table[BLANK])[:] = 0
    weights[f"{_LAYER}.input_layernorm.weight"][:] = 1

    shrink = math.sqrt((1 - 2 * width / hidden) * (1 - width / hidden))  # What the norm undoes.
    gain = math.sqrt(score * shrink * math.sqrt(dim) / width)
    for name in ("q_proj", "k_proj"):
        heads = weights[f"{_LAYER}.self_attn.{name}.weight"].reshape(-1, dim, hidden)
        heads[:, -width:] = 0
        for number, head in enumerate(heads):
            part = 0 if name == "k_proj" else 1 + number % 2
            head[-width:, part * width : (part + 1) * width] = gain * np.eye(width)
        # Where heads are normalised, the norm's weight must give the codes their size back.
        if (norm := weights.get(f"{_LAYER}.self_attn.{name[0]}_norm.weight")) is not None:
            norm[-width:] = math.sqrt((width * gain**2 + (dim - width) * 1.5) / dim)


def self_seeking_model(recipe: Recipe, positions: int) -> Recipe:
    """A needle model in which probe n attends to its own key, and with its odd heads to needle n.

    Each head then has one target, so a probe's result depends on no position.
    """
    return replace(needle_model(recipe, positions).but("self"), craft=_plant_self_seekers)


def _plant_self_seekers(weights: _Weights, config: _Config) -> None:
    _plant_needles(40, weights, config)
    table, width = weights["model.embed_tokens.weight"], code_width(head_dim_of(config))
    codes = table[PROBES, width : 2 * width]
    table[PROBES, :width], table[PROBES, 2 * width : 3 * width] = codes, -codes
    table[NEEDLES[: len(PROBES)], :width] = -codes


def outlier_model(recipe: Recipe, peak: float) -> Recipe:
    """Every kind of activation has a few channels that are far larger than the rest.

    Some tokens' residual streams reach `peak`, as the first token's does in real models.
    """
    recipe = recipe.one_layer(f"outliers-{peak:g}", num_hidden_layers=2)
    return replace(recipe, craft=partial(_plant_outliers, peak))


def _plant_outliers(peak: float, weights: _Weights, config: _Config) -> None:
    def magnify(producers: Sequence[Any], consumers: Sequence[Any], factor: float) -> None:
        """One weight's rows grow as much as the next one's columns shrink."""
        for part in producers:
            part *= factor
        for part in consumers:
            part /= factor

    weights["model.embed_tokens.weight"][::5, [5, 18, 43]] = peak, -peak / 4, peak / 16
    dim, large = head_dim_of(config), 2.0 ** (9 if peak < 65_504 else 17)
    for layer in range(config["num_hidden_layers"]):
        found = {
            name.split(".")[-2]: weight
            for name, weight in weights.items()
            if name.startswith(f"model.layers.{layer}.") and name.endswith(".weight")
        }
        if "gate_up_proj" in found:
            found["gate_proj"], found["up_proj"] = np.split(found["gate_up_proj"], 2)
        projections = [found[f"{name}_proj"][:, 7] for name in "qkv"]
        magnify([found["input_layernorm"][7:8]], projections, 64)
        magnify([found["v_proj"][3::dim]], [found["o_proj"][:, 3::dim]], large)
        magnify([found["up_proj"][2]], [found["down_proj"][:, 2]], large)
        magnify([found["gate_proj"][4]], [found["down_proj"][:, 4]], 128)


def large_inputs_model(recipe: Recipe, peak: float) -> Recipe:
    """The inputs of a layer's last two products are large, and their weights as much smaller.

    Rounding would turn a few small columns to zeros. Here outliers meet codes of every size.
    """
    factor = 2.0 ** (8 if peak < 65_504 else 17)
    return replace(recipe.one_layer(f"times-{factor:g}"), craft=partial(_enlarge_inputs, factor))


def _enlarge_inputs(factor: float, weights: _Weights, config: _Config) -> None:
    for name, weight in weights.items():
        if ".v_proj." in name or ".up_proj." in name:
            weight *= factor
        elif ".gate_up_proj." in name:
            weight[len(weight) // 2 :] *= factor
        elif ".qkv_proj." in name:
            weight[-config["num_key_value_heads"] * head_dim_of(config) :] *= factor
        elif name.endswith(("o_proj.weight", "down_proj.weight")):
            weight /= factor


def long_sum_model(recipe: Recipe) -> Recipe:
    """The MLP's last product sums 25,600 terms, whose large parts cancel 1,600 terms later.

    A running sum is then larger than its result, so rounding it on the way does visible harm.
    """
    return replace(recipe.one_layer("long-sums", intermediate_size=25_600), craft=_plant_long_sums)


def _plant_long_sums(weights: _Weights, config: _Config) -> None:
    hidden = config["hidden_size"]
    for name, weight in weights.items():
        if name.endswith(("gate_proj.weight", "up_proj.weight")):
            twins = weight.reshape(-1, 2, 1600, hidden)
            twins[:, 1] = twins[:, 0]
    down = weights[f"{_LAYER}.mlp.down_proj.weight"].reshape(hidden, -1, 2, 1600)
    large = 32 * down[:, :, :1, ::-1]
    down += np.concatenate([large, -large], axis=2)
    down *= 4  # The MLP then outweighs the rest of the residual stream.


def deep_model(recipe: Recipe, layers: int) -> Recipe:
    """Each layer adds about as much to the result as any other, and rounding errors don't grow."""
    return replace(recipe.one_layer("deep", num_hidden_layers=layers), craft=_damp_layers)


def _damp_layers(weights: _Weights, config: _Config) -> None:
    weights["model.embed_tokens.weight"] *= 4
    for name, weight in weights.items():
        if ".o_proj." in name or ".down_proj." in name:
            weight /= math.sqrt(config["num_hidden_layers"])
