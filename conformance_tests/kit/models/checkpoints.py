"""Checkpoints on disk, each with its reference: transformers, with float64 weights."""

from __future__ import annotations

import copy
import json
import math
import shutil
import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from conformance_tests.kit.models.published_names import as_published
from conformance_tests.kit.models.recipes import POISON, Recipe
from conformance_tests.kit.models.tokenizer import write_tokenizer
from fd_backends.engine.lifecycle.model_files import ModelFiles
from fd_backends.support.multimodal import text_options

if TYPE_CHECKING:
    from conformance_tests.kit.references.routing import Routing

Doubles = NDArray[np.float64]

_CORRECTION: Final = "e_score_correction_bias"


class Model:
    """A checkpoint, and the logits that it should give."""

    def __init__(
        self,
        name: str,
        folder: Path,
        *,
        real: bool = False,
        recipe: Recipe | None = None,
        reference_folder: Path | None = None,
    ) -> None:
        self._reference_folder = reference_folder or folder
        self.quantization: Any = None
        """The mode in which a runner is to round the weights."""
        self.kv_cache_dtype: Any = None
        """The narrow type in which a runner is to keep its cache."""
        self.name = name
        self.folder = folder
        self.real = real
        self.recipe = recipe
        self.config: dict[str, Any] = json.loads((folder / "config.json").read_bytes())
        self._known: dict[object, Doubles] = {}
        self._routings: dict[tuple[int, ...], Routing] = {}
        self.has_experts = any("experts" in key and value for key, value in self.config.items())

    @cached_property
    def _reference(self) -> Any:
        import transformers

        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_pretrained(
            self._reference_folder,
            dtype="float64",
            use_safetensors=True,
            trust_remote_code=False,
            experts_implementation="eager",  # The grouped product has no float64.
        )
        # Before it read this key, transformers clamped gpt-oss's experts at 7 whatever it said.
        if model.config.model_type == "gpt_oss" and (limit := self.config.get("swiglu_limit")):
            for layer in model.model.layers:
                layer.mlp.experts.limit = limit
        return model

    def logits(
        self, tokens: Sequence[int], rows: Sequence[int] = (), rounded_to: str | None = None
    ) -> Doubles:
        """[len(tokens), V], or only the given rows, from one pass with no cache.

        With `rounded_to`, they have the errors of a correct implementation in that type.
        """
        if (key := (tuple(tokens), tuple(rows), rounded_to)) not in self._known:
            from conformance_tests.kit.references.model import reference_logits

            self._known[key] = reference_logits(self._reference, *key)
        return self._known[key]

    def routing(self, tokens: Sequence[int]) -> Routing:
        """The experts that the reference sends each token to, and how near each is to a tie."""
        if (key := tuple(tokens)) not in self._routings:
            from conformance_tests.kit.references.routing import reference_routing

            self._routings[key] = reference_routing(self._reference, key)
        return self._routings[key]

    def unload(self) -> None:
        """Free the reference's weights. The logits that it has given are kept."""
        vars(self).pop("_reference", None)


def load_real_model(name: str) -> Model:
    """Fetch a published checkpoint, and load its reference."""
    files = ModelFiles(name, None)
    files.fetch_weights()
    model = Model(name, files.folder, real=True)
    model.config = text_options(model.config)
    model.logits([0])  # Now, so that a model which transformers refuses is known at once.
    return model


class Models:
    """Builds each recipe once, under one folder."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._built: dict[str, Model] = {}

    def __getitem__(self, recipe: Recipe) -> Model:
        if recipe.name not in self._built:
            write_checkpoint(recipe, folder := self._root / recipe.name)
            self._built[recipe.name] = Model(recipe.name, folder, recipe=recipe)
        return self._built[recipe.name]

    def discard(self, recipe: Recipe) -> None:
        """Free the memory and the disk that a large model takes."""
        if model := self._built.pop(recipe.name, None):
            model.unload()
            shutil.rmtree(model.folder)


def write_checkpoint(recipe: Recipe, folder: Path) -> None:
    """Write a recipe's config, tokenizer and seeded weights into a new folder."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(dict(recipe.config)))
    write_tokenizer(folder, recipe.tokenizer)
    weights = {
        name: seeded_weight(recipe.seed + name, shape) for name, shape in _shapes(recipe).items()
    }
    if recipe.config["model_type"] == "gemma4_text":  # Its scores have no scale but these norms.
        weights |= {name: one / 5 for name, one in weights.items() if ".q_norm." in name}
    if recipe.config["model_type"] == "gemma3_text":  # Its norms add 1 to their weights.
        weights |= {name: one - 1 for name, one in weights.items() if name.endswith("norm.weight")}
    if "linear_num_key_heads" in recipe.config:  # So do these, apart from the delta nets' own.
        norms = [name for name in weights if name.endswith("norm.weight")]
        weights |= {name: weights[name] - 1 for name in norms if "linear_attn" not in name}
    if recipe.config["model_type"] == "olmo2":  # Its norms would undo the projections' gain.
        weights |= {n: 1.3 * weights[n] for n in weights if ".q_norm" in n or ".k_norm" in n}
    if recipe.craft:
        recipe.craft(weights, recipe.config)
    weights = {name: weight.astype(recipe.stored) for name, weight in weights.items()}
    if recipe.poisoned:
        weights["model.embed_tokens.weight"][POISON] = np.nan
    if recipe.shards == 1:
        return save_file(weights, folder / "model.safetensors", {"format": "pt"})
    files = {
        name: f"model-{1 + number % recipe.shards:05}-of-{recipe.shards:05}.safetensors"
        for number, name in enumerate(weights)
    }
    for file in set(files.values()):
        save_file(
            {name: weights[name] for name in files if files[name] == file},
            folder / file,
            {"format": "pt"},
        )
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )
    return None


def _shapes(recipe: Recipe) -> dict[str, tuple[int, ...]]:
    import torch
    import transformers

    model_class = getattr(transformers, recipe.architecture)
    with torch.device("meta"):
        model = model_class(model_class.config_class.from_dict(copy.deepcopy(dict(recipe.config))))
    stored = _CORRECTION, "layer_scalar"
    buffers = [(name, one) for name, one in model.named_buffers() if name.endswith(stored)]
    shapes = {name: tuple(one.shape) for name, one in (*model.named_parameters(), *buffers)}
    return as_published(shapes, recipe.config["model_type"])


def seeded_weight(name: str, shape: tuple[int, ...]) -> Doubles:
    """Return the random values of the tensor with this name.

    At the usual 0.02, attention would be flat and a wrong position or mask would barely show.
    Here activations stay near 1, and attention scores and logits spread over a few nats.
    """
    kind: Any = np.float32 if math.prod(shape) > 1 << 17 else np.float64  # For speed and memory.
    noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, kind)
    if name.endswith(_CORRECTION):  # As large as the differences between experts' scores.
        return noise / (2 * shape[-1] if "moe_statics" in name else 10)
    if name.endswith("A_log"):  # Heads then remember from a few tokens to several hundred.
        return np.linspace(-6, -1, shape[0]) + 0.2 * noise
    if len(shape) == 1 or name.endswith("bias"):
        return 0.3 * noise if name.endswith("bias") else 1 + 0.2 * noise
    gain = 1.0
    if "embed" in name or "lm_head" in name:
        gain = 2.0
    elif "q_proj" in name or "k_proj" in name:
        gain = 1.3
    return np.asarray(noise * gain / math.sqrt(shape[-1]))
