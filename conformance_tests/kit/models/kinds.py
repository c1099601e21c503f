"""The table of the kinds of model in which features meet.

Each kind goes through updates and every level of sleep, is replayed from graphs, and is sharded.
Every family's recipe is a kind, which brings its weights, caches and ops to those checks. Only a
way to quantize, or a narrow cache, needs an entry of its own.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

import pytest

from conformance_tests.kit.models.checkpoints import Model
from conformance_tests.kit.models.gguf_files import gguf_twin, with_whole_groups
from conformance_tests.kit.models.quantized import quantized_checkpoint
from conformance_tests.kit.models.recipes import ALL_RECIPES, MOE_RECIPES, RECIPES, Recipe
from conformance_tests.kit.subject import Subject
from fd_backends.models.families import fd_backends_get_models


@dataclass(frozen=True, slots=True)
class Kind:
    """A family's tiny model, with float weights or quantized in one way."""

    families: tuple[str, ...]
    """Names of recipes. The first that the backend runs is used."""
    aligned: bool = False
    """Whether its products have the sides that most quantized kernels need."""
    mode: str | None = None
    """The value of the option `quantization`."""
    stored: str | None = None
    """Or a format that `quantized_checkpoint` writes, or "gguf", for which a mode only chooses
    the activations."""
    cache: str | None = None
    """Or the value of the option `kv_cache_dtype`."""

    def model(self, subject: Subject) -> Model:
        """The checkpoint with its reference. The check skips if the backend cannot run it."""
        return self._quantized(subject, self._recipe(subject))

    def other_model(self, subject: Subject) -> Model:
        """The same config, with other values in every weight, bias, zero point and permutation."""
        return self._quantized(subject, self._recipe(subject).reseeded())

    def _recipe(self, subject: Subject) -> Recipe:
        recipes = {name: subject.family(name) for name in self.families}
        runnable = [name for name in recipes if recipes[name].architecture in subject.architectures]
        if not runnable:
            lacking = dict.fromkeys(recipe.architecture for recipe in recipes.values())
            pytest.skip(f"the backend's architectures lack {', '.join(lacking)}")
        recipe = recipes[name := runnable[0]]
        recipe = recipe.aligned() if self.aligned else recipe
        family = fd_backends_get_models().get(recipe.architecture)
        if subject.dtype == "float16" and family and family.overflows_float16:
            pytest.skip("this family's published models overflow float16")
        if name in MOE_RECIPES and (
            subject.precision[0] != "float32" or self.cache or self.mode in ("w8a8", "w4a8")
        ):
            return recipe.with_one_sparse_layer()  # Many rows are then near a tie.
        return recipe

    def _quantized(self, subject: Subject, recipe: Recipe) -> Model:
        if self.cache:
            return subject.with_cache(subject.model_of(recipe), self.cache)
        if self.stored == "gguf":
            subject.require_quantization(str(self.mode))
            twin = gguf_twin(subject.model_of(with_whole_groups(recipe)))
            twin.quantization = self.mode
            return twin
        if self.mode:
            return subject.rounded(recipe, self.mode)
        if self.stored:
            subject.require_quantization("wint8")
            return quantized_checkpoint(subject.model_of(recipe), self.stored)
        return subject.model_of(recipe)


# The first of each has the most that can come with a weight: a bias on every product, and a tied
# head or a head of its own; or a shared expert and a router's correction bias.
_TIED: Final = ("llama3", "qwen2", *RECIPES)
_UNTIED: Final = ("granite", "glm", *RECIPES)
_SPARSE: Final = ("glm4.5", "qwen3-moe", "qwen2-moe")

KINDS: Final = {name: Kind((name,)) for name in ALL_RECIPES} | {
    "wint8": Kind(_UNTIED, mode="wint8"),
    "wint4": Kind(_TIED, mode="wint4"),
    "w8a8": Kind(_TIED, mode="w8a8"),
    "w4a8": Kind(_UNTIED, mode="w4a8"),
    "gptq": Kind(_TIED, stored="gptq"),
    "int8": Kind(_TIED, stored="int8"),
    "fp8": Kind(_TIED, stored="fp8"),
    "aligned-wint8": Kind(_TIED, aligned=True, mode="wint8"),
    "aligned-gptq": Kind(_TIED, aligned=True, stored="gptq-128"),
    "aligned-fp8": Kind(_TIED, aligned=True, stored="fp8-128"),
    "aligned-gptq-experts": Kind(_SPARSE, aligned=True, stored="gptq-128"),
    "aligned-fp8-experts": Kind(_SPARSE, aligned=True, stored="fp8-128"),
    "fp8-qwen3-next": Kind(("qwen3-next",), stored="fp8"),
    "wint4-experts": Kind(_SPARSE, mode="wint4"),
    "w8a8-experts": Kind(_SPARSE, mode="w8a8"),
    "gptq-experts": Kind(_SPARSE, stored="gptq"),
    "fp8-experts": Kind(_SPARSE, stored="fp8"),
    "fp8-deepseek-v3": Kind(("deepseek-v3",), stored="fp8"),
    "wint4-deepseek-v2": Kind(("deepseek-v2",), mode="wint4"),
    "wint4-gemma4": Kind(("gemma4",), mode="wint4"),
    "wint4-recurrent": Kind(("qwen3.5",), mode="wint4"),
    "wint4-gpt-oss": Kind(("gpt-oss",), mode="wint4"),
    "mxfp4": Kind(("gpt-oss",), stored="mxfp4"),
    "float16-cache": Kind(_TIED, cache="float16"),
    "int8-cache": Kind(_TIED, cache="int8"),
    "bfloat16-cache-gemma4": Kind(("gemma4",), cache="bfloat16"),
    "int8-cache-gpt-oss": Kind(("gpt-oss",), cache="int8"),
    "int8-cache-deepseek-v3": Kind(("deepseek-v3",), cache="int8"),
    "gguf": Kind(("llama3", "qwen2"), mode="wint8", stored="gguf"),
    "gguf-experts": Kind(("glm4.5", "qwen2-moe"), mode="wint8", stored="gguf"),
}
_QUICK: Final = ("llama3", "gemma3", "gptq", "glm4.5")

each_kind: Final = pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, id=name, marks=() if name in _QUICK else pytest.mark.size)
        for name, kind in KINDS.items()
    ],
)
"""Runs a check once for each kind. `--quick` keeps a few."""
