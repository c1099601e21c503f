"""`ModelFamily`: how the checkpoints of one architecture become layers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from types import MappingProxyType
from typing import Any

from fd_backends.models.layers.base import Layer
from fd_backends.models.layers.decoder import Decoder
from fd_backends.models.weights import WeightSpec


class ModelFamily(ABC):
    """Builds the layers of one architecture from a checkpoint's config.

    A plugin offers instances through the hook `fd_backends_get_models`. They must pickle, so that
    the ranks of a sharded model get them too.
    """

    config_class: str | type
    """The transformers class that reads its `config.json`, or the name of such a class.

    That class fills in defaults. An option that it does not know, and that could change the
    model's arithmetic, is refused.
    """
    other_model_types: tuple[str, ...] = ()
    """Values of `model_type` that mean the same as that of `config_class`."""
    towers: tuple[str, ...] = ()
    """The modules of its multimodal checkpoints that are not the text model, such as "visual".

    With these, such a checkpoint loads as its text model: the config is its `text_config`, the
    layers declare the names that they have in a text-only checkpoint, and the towers are skipped.
    """
    unused_options: tuple[str, ...] = ()
    """Options of its published checkpoints that `config_class` does not know, and that would
    otherwise be refused. The model ignores them, or the family reads them itself."""
    option_defaults: Mapping[str, Any] = MappingProxyType({})
    """What its checkpoints mean by leaving an option out, where transformers assumes otherwise."""
    overflows_float16: bool = False
    """Whether its activations pass float16's range, so that this dtype is refused."""

    @abstractmethod
    def layer(self, config: Any, index: int) -> Layer:
        """Build one layer. Raise `ModelError` for an option that it would not honour.

        It is a `DecoderLayer`, or a layer of the family's own that is called in the same way.
        """

    def decoder(self, config: Any) -> Decoder:
        """Build the whole model. Override it if the embedding, last norm or head is not Llama's."""
        layers = (self.layer(config, index) for index in range(config.num_hidden_layers))
        return Decoder.from_config(config, layers)

    def skipped_prefixes(self, config: Any) -> tuple[str, ...]:
        """Return the name prefixes of weights to skip, such as those for multi-token prediction."""
        return ()

    def relocate(
        self, weights: Iterable[WeightSpec], names: Collection[str]
    ) -> Iterable[WeightSpec]:
        """Say where a checkpoint with these tensor names keeps the declared weights.

        Override it for a family whose checkpoints come in a second format.
        """
        return weights
