"""`DecoderLayer` and `Decoder`: attention and an MLP on a residual stream, and a stack of those."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fd_backends.contract import ExpertLayers, LayerCache, ModelError, Tensor
from fd_backends.models.layers.base import (
    CacheSpec,
    Device,
    Layer,
    RoutesTokens,
    StateSpec,
    Step,
    weights_of,
)
from fd_backends.models.layers.embedding import Embedding
from fd_backends.models.layers.norm import RMSNorm
from fd_backends.models.layers.rotary import Rotary
from fd_backends.models.weights import WeightSpec

DecoderForward = Callable[[Tensor, Tensor, Sequence[LayerCache], Sequence[Any]], Tensor]
"""Takes ids, positions, and for each layer its cache and its attention plan."""


@dataclass(frozen=True, kw_only=True, slots=True)
class DecoderLayer(Layer):
    """Attention and then an MLP, each behind a norm and added to the residual stream."""

    attention_norm: RMSNorm
    attention: Layer
    """An `Attention`, or any layer that is called in the same way, as `GatedDeltaNet` is."""
    mlp_norm: RMSNorm
    mlp: Layer
    """Any layer whose forward pass takes and returns hidden states."""
    mlp_reads_residual: bool = False
    """Whether `mlp` also takes the residual stream, from before `mlp_norm`."""
    attention_output_norm: RMSNorm | None = None
    mlp_output_norm: RMSNorm | None = None
    residual_multiplier: float = 1.0
    """What the outputs of attention and of the MLP are multiplied by, before any output norm."""

    @classmethod
    def from_config(
        cls,
        config: Any,
        attention: Layer,
        mlp: Layer,
        *,
        output_norms: tuple[str, str] | None = None,
        residual_multiplier: float = 1.0,
    ) -> DecoderLayer:
        """A layer with Llama's norms. `output_norms` names the modules of two more."""

        def norm(name: str, module: str) -> RMSNorm:
            return RMSNorm(name, module, config.hidden_size, config.rms_norm_eps)

        return cls(
            attention_norm=norm("attention_norm", "input_layernorm"),
            attention=attention,
            mlp_norm=norm("mlp_norm", "post_attention_layernorm"),
            mlp=mlp,
            attention_output_norm=output_norms and norm("attention_output_norm", output_norms[0]),
            mlp_output_norm=output_norms and norm("mlp_output_norm", output_norms[1]),
            residual_multiplier=residual_multiplier,
        )

    def weights(self) -> Iterable[WeightSpec]:
        yield from weights_of(self.attention_norm, self.attention, self.mlp_norm, self.mlp)
        yield from weights_of(self.attention_output_norm, self.mlp_output_norm)

    def needed_ops(self) -> Iterable[str]:
        yield from Layer.needed_ops(self)
        if self.residual_multiplier != 1:
            yield "scale_activations"

    def bind(self, device: Device) -> Callable[..., tuple[Tensor, Tensor]]:
        attention_norm, mlp_norm = self.attention_norm.bind(device), self.mlp_norm.bind(device)
        attention = device.scaled(self.attention.bind(device), self.residual_multiplier)
        mlp = device.scaled(self.mlp.bind(device), self.residual_multiplier)
        after_attention = self.attention_output_norm and self.attention_output_norm.bind(device)
        after_mlp = self.mlp_output_norm and self.mlp_output_norm.bind(device)

        def forward(
            x: Tensor, residual: Tensor | None, cache: LayerCache, step: Step
        ) -> tuple[Tensor, Tensor]:
            """The input is `x + residual`, and the output is the sum of the two results."""
            x, residual = attention_norm(x, residual)
            x = attention(x, cache, step)
            if after_attention:
                x, _ = after_attention(x, None)
            x, residual = mlp_norm(x, residual)
            x = mlp(x, residual) if self.mlp_reads_residual else mlp(x)
            if after_mlp:
                x, _ = after_mlp(x, None)
            return x, residual

        return forward


@dataclass(frozen=True, kw_only=True)
class Decoder(Layer):
    """A whole model: the embedding, a stack of layers, a last norm, and the head."""

    embedding: Embedding
    layers: tuple[Layer, ...]
    """Each is a `DecoderLayer`, or any layer whose forward pass is called in the same way."""
    final_norm: RMSNorm
    layers_module: str = "model.layers"
    layer_inputs: Layer | None = None
    """A layer from the token ids and their embeddings to a dict, with which `Step.kept` starts."""

    def __post_init__(self) -> None:
        for index, layer in enumerate(self.layers):
            if (count := len([*layer.routers()])) > 1:
                raise ModelError(f"layer {index} has {count} routers; a layer may have one")
        if not any(self.cache_specs(1)) or not [*self.rotations()]:
            raise ModelError("at least one layer must declare a cache, and one a Rotary")
        sizes = {(one.options.top_k, one.num_experts) for one in self._routers if one}
        if len(sizes) > 1:
            found = " and ".join(f"{top_k} of {count}" for top_k, count in sorted(sizes))
            raise ModelError(f"all routers must have the same sizes, but they choose {found}")

    @classmethod
    def from_config(
        cls, config: Any, layers: Iterable[Layer], *, norm_offset: float = 0.0, **embedding: Any
    ) -> Decoder:
        """These layers between Llama's embedding, last norm and head.

        `norm_offset` is the last norm's `offset`, and `embedding` holds any further fields of the
        `Embedding`.
        """
        hidden, eps = config.hidden_size, config.rms_norm_eps
        return cls(
            embedding=Embedding(
                vocab_size=config.vocab_size,
                hidden_size=hidden,
                tied_head=config.tie_word_embeddings,
                **embedding,
            ),
            layers=tuple(layers),
            final_norm=RMSNorm("final_norm", "model.norm", hidden, eps, norm_offset),
        )

    @property
    def shortest_rotary(self) -> Rotary:
        """The layers' rotation that reaches the fewest positions, and so limits the context."""
        return min(self.rotations(), key=lambda rotary: rotary.max_positions)

    @property
    def _routers(self) -> list[RoutesTokens | None]:
        return [next(iter(layer.routers()), None) for layer in self.layers]

    @property
    def expert_layers(self) -> ExpertLayers | None:
        """Which layers have experts, and how many. None for a dense model."""
        if (router := next(filter(None, self._routers), None)) is None:
            return None
        return ExpertLayers(
            is_sparse=tuple(one is not None for one in self._routers),
            num_experts=router.num_experts,
            top_k=router.options.top_k,
        )

    def cache_specs(self, ranks: int) -> list[CacheSpec | None]:
        """What each layer keeps of earlier tokens."""
        return [layer.cache_spec(ranks) for layer in self.layers]

    def state_specs(self, ranks: int) -> list[StateSpec | None]:
        """The recurrent states of each layer."""
        return [layer.state_spec(ranks) for layer in self.layers]

    def sublayers(self) -> Iterable[Layer]:
        return [*filter(None, (self.embedding, self.layer_inputs, *self.layers, self.final_norm))]

    def needed_ops(self) -> Iterable[str]:
        return dict.fromkeys(super().needed_ops())

    def weights(self) -> Iterable[WeightSpec]:
        return self._weights

    @cached_property
    def _weights(self) -> tuple[WeightSpec, ...]:
        """They are kept, because a model with experts declares tens of thousands of tensors."""
        return tuple(self._declare_weights())

    def _declare_weights(self) -> Iterable[WeightSpec]:
        embedding, *head = self.embedding.weights()
        yield embedding
        yield from weights_of(self.layer_inputs)
        for index, layer in enumerate(self.layers):
            for weight in layer.weights():
                yield weight.within(f"layers.{index}", f"{self.layers_module}.{index}")
        yield from self.final_norm.weights()
        yield from head

    def bind(self, device: Device) -> DecoderForward:
        ops, embed, final_norm = (
            device.ops,
            self.embedding.bind(device),
            self.final_norm.bind(device),
        )
        layers = [layer.bind(device.within(f"layers.{n}")) for n, layer in enumerate(self.layers)]
        layer_inputs = self.layer_inputs and self.layer_inputs.bind(device)
        tables = ops.upload([np.array(one.frequencies, np.float32) for one in device.rotations])
        rotations = [
            (table, one.scale) for table, one in zip(tables, device.rotations, strict=True)
        ]

        def forward(
            ids: Tensor, positions: Tensor, caches: Sequence[LayerCache], plans: Sequence[Any]
        ) -> Tensor:
            """From int32 ids and positions [T] to the final hidden states [T, hidden]."""
            angles = [ops.rope_angles(positions, *rotation) for rotation in rotations]
            x, residual = embed(ids), None
            step = Step(angles, plans[0], layer_inputs(ids, x) if layer_inputs else {})
            for layer, cache, plan in zip(layers, caches, plans, strict=True):
                if plan is not step.plan:
                    step = Step(angles, plan, step.kept)
                x, residual = layer(x, residual, cache, step)
            return final_norm(x, residual)[0]

        return forward
