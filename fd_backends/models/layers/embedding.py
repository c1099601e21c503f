"""`Embedding`: the two ends of a model, from token ids in to logits out."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from fd_backends.contract import Activation, ModelError, Tensor
from fd_backends.models.layers.base import Device, Layer
from fd_backends.models.weights import Section, TensorSpec, WeightSpec


@dataclass(frozen=True, kw_only=True, slots=True)
class Embedding(Layer):
    """The token embedding and the output head. Each rank holds its share of their columns."""

    vocab_size: int
    hidden_size: int
    tied_head: bool = dataclasses.field(compare=False)
    """Whether the head is the embedding itself. A weight update may change that."""
    module: str = "model.embed_tokens"
    head_module: str = "lm_head"
    head_bias: bool = False
    embedding_multiplier: float = 1.0
    rounds_multiplier: bool = False
    """Whether `embedding_multiplier` is first rounded to the type of the activations."""
    logits_scaling: float = 1.0
    """The logits are divided by it."""
    final_logit_softcapping: float | None = None
    """If it is c, each logit x then becomes `c * tanh(x / c)`."""

    def __post_init__(self) -> None:
        if not self.logits_scaling:
            raise ModelError("config.json sets logits_scaling=0, by which nothing can be divided")
        if (cap := self.final_logit_softcapping) is not None and not 0 < cap < np.inf:
            raise ModelError(
                f"config.json sets final_logit_softcapping={cap}, which must be positive or null"
            )

    def _table(self, module: str) -> TensorSpec:
        columns = Section(self.hidden_size, "hidden_size")
        return TensorSpec(module, (self.vocab_size, self.hidden_size), 1, (columns,))

    def weights(self) -> Iterable[WeightSpec]:
        table, head = self._table(self.module), self._table(self.head_module)
        if self._is_one_weight:
            return [
                WeightSpec("embedding", "tied_embedding", (table,), quantizable=True, is_head=True)
            ]
        if self.tied_head:
            head = dataclasses.replace(head, stored_at=table.locations + head.locations)
        return [
            WeightSpec("embedding", "embedding", (table,), quantizable=True),
            WeightSpec("head", "linear", (head,), self.head_bias, quantizable=True, is_head=True),
        ]

    @property
    def _is_one_weight(self) -> bool:
        """Only a linear weight can have a bias, so a tied head with one is loaded a second time."""
        return self.tied_head and not self.head_bias

    def needed_ops(self) -> Iterable[str]:
        if not self.embedding_multiplier == self.logits_scaling == 1:
            yield "scale_activations"
        if self.final_logit_softcapping:
            yield "activate"

    def bind(self, device: Device) -> Callable[[Tensor], Tensor]:
        factor = self.embedding_multiplier
        return self.bind_table(device, "embedding", factor, rounded=self.rounds_multiplier)

    @staticmethod
    def bind_table(
        device: Device, name: str, factor: float, *, rounded: bool
    ) -> Callable[[Tensor], Tensor]:
        """Return the function from ids to the scaled rows of a table whose columns ranks share."""
        ops, table = device.ops, device.weight(name)
        lookup = ops.quantized_embed if device.is_quantized(name) else ops.embed
        if rounded:
            factor = float(np.float32(factor).astype(device.dtype))
        embed = device.scaled(lambda ids: lookup(ids, table), factor)
        return embed if device.rank.size == 1 else lambda ids: ops.all_gather(embed(ids))

    def bind_head(self, device: Device) -> Callable[[Tensor], Tensor]:
        """Return the function from hidden states to float32 logits."""
        name = "head" if f"{device.prefix}head" in device.weights else "embedding"
        ops, head = device.ops, device.weight(name)
        product = ops.quantized_logits if device.is_quantized(name) else ops.logits
        # The hidden states are scaled, since they are far narrower than the logits.
        own = device.scaled(
            lambda x: x if device.rank.size == 1 else ops.own_columns(x), 1 / self.logits_scaling
        )
        logits = device.summed(lambda x: product(own(x), head))
        if (cap := self.final_logit_softcapping) is None:
            return logits
        soft_cap = Activation(function="tanh", input_scale=1 / cap, output_scale=cap)
        return lambda x: ops.activate(logits(x), soft_cap)
