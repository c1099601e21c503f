"""`ModelFamily`: how the checkpoints of one architecture become layers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from fd_backends.models.layers.decoder import Decoder, DecoderLayer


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
    unused_options: tuple[str, ...] = ()
    """Such options that its published checkpoints have, and that its model does not read."""

    @abstractmethod
    def layer(self, config: Any, index: int) -> DecoderLayer:
        """Build one layer. Raise `ModelError` for an option that it would not honour."""

    def decoder(self, config: Any) -> Decoder:
        """Build the whole model. Override it if the embedding, last norm or head is not Llama's."""
        layers = (self.layer(config, index) for index in range(config.num_hidden_layers))
        return Decoder.from_config(config, layers)
