"""`Metadata`: the keys of a GGUF file's architecture, and the options that all models share."""

from __future__ import annotations

import math
from typing import Any, Final

from fd_backends.errors import ModelError
from fd_backends.support.gguf.file import FLOAT_TYPES, GgufFile

_REQUIRED: Final = object()
_YARN_KEYS: Final = {
    "beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "truncate": "yarn_truncate",
    "attention_factor": "yarn_attn_factor",
}  # fmt: skip


class Metadata:
    """Reads keys without the architecture's prefix, and remembers which were never asked for."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self._file, self._prefix = file, f"{architecture}."
        self._asked: set[str] = set()
        count = self.take("block_count")
        if not 0 < count <= len(file.tensors):
            raise ModelError(
                f"{file.name} has {len(file.tensors)} tensors, too few for block_count={count}"
            )
        self.layers = range(count - self.take("nextn_predict_layers", 0))
        """Without those for multi-token prediction, which come last."""

    def take(self, key: str, default: Any = _REQUIRED) -> Any:
        """Return a key's value. Without a default, the file must have it."""
        self._asked.add(self._prefix + key)
        if (value := self._file.metadata.get(self._prefix + key, default)) is _REQUIRED:
            raise ModelError(f"{self._file.name} lacks the key {self._prefix}{key}")
        return value

    def per_layer(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        """Return a key that may have one value, or one for each layer, as the latter."""
        value = self.take(key, default)
        return value[: len(self.layers)] if isinstance(value, list) else [value] * len(self.layers)

    def same(self, key: str, layers: list[int] | None = None, default: Any = _REQUIRED) -> Any:
        """Return the value that these layers, or all, must share."""
        values = self.per_layer(key, default)
        first, *others = (values[index] for index in layers or self.layers)
        if any(other != first for other in others):
            raise ModelError(
                f"{self._file.name} varies {self._prefix}{key} by layer, which is not supported"
            )
        return first

    def unread(self) -> dict[str, Any]:
        """Return the architecture's keys that nothing has taken."""
        own = (key for key in self._file.metadata if key.startswith(self._prefix))
        return {key: self._file.metadata[key] for key in own if key not in self._asked}

    def layers_with(self, tensor: str) -> list[int]:
        """Return the layers that have a tensor, such as "attn_q.bias"."""
        return [index for index in self.layers if f"blk.{index}.{tensor}" in self._file.tensors]

    def has(self, *tensors: str) -> bool:
        """Tell whether some layer has one of these tensors."""
        return any(map(self.layers_with, tensors))

    def outputs(self, tensor: str) -> int:
        """Return the rows of a matrix of the model, or of the first layer that has it, or 0."""
        names = tensor, *(f"blk.{index}.{tensor}" for index in self.layers_with(tensor))
        return next((one.shape[-2] for one in map(self._file.tensors.get, names) if one), 0)

    @property
    def head_dim(self) -> int:
        """The size of an attention head."""
        usual = self.take("embedding_length") // self.same("attention.head_count")
        size: int = self.take("attention.key_length", usual)
        return size

    def sizes(self) -> dict[str, Any]:
        """Return the options that every architecture has, under the same keys."""
        tensors = self._file.tensors
        if not (rows := self.outputs("token_embd.weight")):
            raise ModelError(f"{self._file.name} lacks the tensor token_embd.weight")
        if self.take("attention.causal", True) is False:
            raise ModelError(f"{self._file.name} has attention that is not causal")
        config = {
            "vocab_size": rows,
            "hidden_size": self.take("embedding_length"),
            "num_hidden_layers": len(self.layers),
            "num_attention_heads": self.same("attention.head_count"),
            "max_position_embeddings": self.take("context_length"),
            "rms_norm_eps": self.take("attention.layer_norm_rms_epsilon"),
            "tie_word_embeddings": "output.weight" not in tensors,
            "dtype": "float16" if tensors["token_embd.weight"].type == "F16" else "bfloat16",
            "pad_token_id": None,
        }
        if any(tensor.type not in FLOAT_TYPES for tensor in tensors.values()):
            config["quantization_config"] = {"quant_method": "gguf"}
        return config

    def layer_types(self, period: int) -> list[str]:
        """Return which layers have a window. By default, all but the last of each `period` do."""
        pattern = self.take("attention.sliding_window_pattern", period)
        slides = pattern if isinstance(pattern, list) else [(n + 1) % pattern for n in self.layers]
        has_window = self.take("attention.sliding_window", 0)
        return ["sliding_attention" if has_window and one else "full_attention" for one in slides]

    def factors(self, tensor: str) -> list[float] | None:
        """Return a vector that divides RoPE's frequencies, if the file has it."""
        if (name := f"{tensor}.weight") not in self._file.tensors:
            return None
        return [*map(float, self._file.read(name).ravel())]

    def plain_rope(self, key: str = "rope.freq_base", default: float = 1e4) -> dict[str, Any]:
        """Return `rope_parameters` without any scaling."""
        return {"rope_type": "default", "rope_theta": self.take(key, default)}

    def rope(self, head_dim: int | None = None) -> dict[str, Any]:
        """Return `rope_parameters`."""
        rope, head_dim = self.plain_rope(), head_dim or self.head_dim
        if (turned := self.take("rope.dimension_count", head_dim)) != head_dim:
            share = turned / head_dim  # transformers rounds its product down.
            is_short = int(share * head_dim) < turned
            rope["partial_rotary_factor"] = math.nextafter(share, 1) if is_short else share
        return rope | self._rope_scaling()

    def _rope_scaling(self) -> dict[str, Any]:
        def scaling(key: str, default: Any) -> Any:
            return self.take(f"rope.scaling.{key}", default)

        context = self.take("context_length")
        original = {"original_max_position_embeddings": scaling("original_context_length", context)}
        kind, factor = scaling("type", "linear"), scaling("factor", 0)
        short = self.factors("rope_factors_short") or self.factors("rope_freqs")
        if short and (kind == "longrope" or factor in (0, 1)):
            # Of Llama 3's scaling, only each frequency's factor is stored. longrope takes those.
            return original | {
                "rope_type": "longrope",
                "short_factor": short,
                "long_factor": self.factors("rope_factors_long") or short,
                "factor": context / original["original_max_position_embeddings"],
                "attention_factor": scaling("attn_factor", 1.0),
            }
        if short or kind not in ("none", "linear", "yarn"):
            raise ModelError(f"{self._file.name} has a RoPE scaling {kind!r} that is not supported")
        if kind == "none" or not factor:
            return {}
        if kind == "linear":
            return {"rope_type": kind, "factor": factor}
        given = {option: scaling(key, None) for option, key in _YARN_KEYS.items()}
        stated = {option: value for option, value in given.items() if value is not None}
        return {"rope_type": kind, "factor": factor} | original | stated
