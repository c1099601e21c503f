"""`Embedding`: the two ends of a model, from token ids in to logits out."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fd_backends.contract import Tensor
from fd_backends.models.layers.base import Device, Layer
from fd_backends.models.weights import Section, TensorSpec, WeightSpec


@dataclass(frozen=True, kw_only=True, slots=True)
class Embedding(Layer):
    """The token embedding and the output head. Each rank holds its share of their columns."""

    vocab_size: int
    hidden_size: int
    tied_head: bool
    """Whether the head is the embedding itself."""
    module: str = "model.embed_tokens"
    head_module: str = "lm_head"

    def _table(self, module: str) -> tuple[TensorSpec]:
        columns = Section(self.hidden_size, "hidden_size")
        return (TensorSpec(module, (self.vocab_size, self.hidden_size), 1, (columns,)),)

    def weights(self) -> Iterable[WeightSpec]:
        if self.tied_head:
            return [WeightSpec("embedding", "tied_embedding", self._table(self.module))]
        return [
            WeightSpec("embedding", "embedding", self._table(self.module)),
            WeightSpec("head", "linear", self._table(self.head_module)),
        ]

    def bind(self, device: Device) -> Callable[[Tensor], Tensor]:
        ops, table = device.ops, device.weight("embedding")
        if device.rank.size > 1:
            return lambda ids: ops.all_gather(ops.embed(ids, table))
        return lambda ids: ops.embed(ids, table)

    def bind_head(self, device: Device) -> Callable[[Tensor], Tensor]:
        """Return the function from hidden states to float32 logits."""
        ops, head = device.ops, device.weight("embedding" if self.tied_head else "head")
        if device.rank.size > 1:
            return lambda x: ops.all_reduce(ops.logits(ops.own_columns(x), head))
        return lambda x: ops.logits(x, head)
