"""Gemma's per-layer embeddings: a second input from each token, with a slice for every layer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fd_backends.contract import Activation, Tensor
from fd_backends.models.layers.base import Device, Layer, Step
from fd_backends.models.layers.embedding import Embedding
from fd_backends.models.layers.linear import Linear
from fd_backends.models.layers.norm import GroupedRMSNorm, RMSNorm
from fd_backends.models.weights import Section, TensorSpec, WeightSpec

_SLICES = "per-layer inputs"


def _whole_linear(name: str, module: str, outputs: int, inputs: int) -> Linear:
    """These products are too small to be worth sharing among the ranks."""
    tensor = TensorSpec(module, (outputs, inputs))
    return Linear(WeightSpec(name, "linear", (tensor,), quantizable=True))


@dataclass(frozen=True, slots=True)
class PerLayerEmbedding(Layer):
    """Makes every layer's slice, as `Decoder.layer_inputs`: a table's row plus a projection."""

    vocab_size: int
    hidden_size: int
    num_layers: int
    width: int
    """Of one layer's slice."""
    rms_norm_eps: float

    def sublayers(self) -> tuple[Linear, GroupedRMSNorm]:
        size, eps = self.num_layers * self.width, self.rms_norm_eps
        return (
            _whole_linear("slices", "model.per_layer_model_projection", size, self.hidden_size),
            GroupedRMSNorm("slice_norm", "model.per_layer_projection_norm", self.width, eps),
        )

    def weights(self) -> Iterable[WeightSpec]:
        columns = Section(self.num_layers * self.width, "hidden_size_per_layer_input x layers")
        shape = self.vocab_size, columns.size
        table = TensorSpec("model.embed_tokens_per_layer", shape, 1, (columns,))
        yield WeightSpec("slice_table", "embedding", (table,), quantizable=True)
        yield from Layer.weights(self)

    def needed_ops(self) -> Iterable[str]:
        return *Layer.needed_ops(self), "scale_activations", "add_weighted", "split_columns"

    def bind(self, device: Device) -> Callable[[Tensor, Tensor], dict[str, list[Tensor]]]:
        projection, norm = (layer.bind(device) for layer in self.sublayers())
        project = device.scaled(projection, self.hidden_size**-0.5)
        embed = Embedding.bind_table(device, "slice_table", self.width**0.5, rounded=True)
        ops, widths = device.ops, [self.width] * self.num_layers

        def forward(ids: Tensor, embedded: Tensor) -> dict[str, list[Tensor]]:
            both = device.add(norm(project(embedded)), embed(ids))
            return {_SLICES: ops.split_columns(ops.scale_activations(both, 0.5**0.5), widths)}

        return forward


@dataclass(frozen=True, slots=True)
class PerLayerInput(Layer):
    """A layer's slice, gated by the residual stream. Its forward pass takes that and the step."""

    index: int
    hidden_size: int
    width: int
    rms_norm_eps: float
    activation: Activation

    def sublayers(self) -> Iterable[Layer]:
        hidden = self.hidden_size
        return (
            _whole_linear("slice_gate", "per_layer_input_gate", self.width, hidden),
            _whole_linear("slice_output", "per_layer_projection", hidden, self.width),
            RMSNorm("slice_norm", "post_per_layer_input_norm", hidden, self.rms_norm_eps),
        )

    def needed_ops(self) -> Iterable[str]:
        return "activate", "multiply"

    def bind(self, device: Device) -> Callable[[Tensor, Step], Tensor]:
        ops, (gate, output, norm) = device.ops, (layer.bind(device) for layer in self.sublayers())

        def forward(x: Tensor, step: Step) -> Tensor:
            own = step.kept[_SLICES][self.index]
            return norm(output(ops.multiply(ops.activate(gate(x), self.activation), own)), None)[0]

        return forward
