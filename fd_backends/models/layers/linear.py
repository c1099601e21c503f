"""`Linear`: a matrix product, sharded over its outputs or over its inputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from fd_backends.contract import Tensor
from fd_backends.models.layers.base import Device, Layer
from fd_backends.models.weights import Section, TensorSpec, WeightSpec, piece_name


@dataclass(frozen=True, slots=True)
class Linear(Layer):
    """`x @ weight.T + bias`. Make one with `column_parallel` or `row_parallel`."""

    weight: WeightSpec

    @classmethod
    def column_parallel(
        cls,
        name: str,
        inputs: int,
        modules: Mapping[str, Sequence[Section]],
        *,
        bias: bool = False,
        interleaved: Collection[str] = (),
    ) -> Linear:
        """Several modules' outputs side by side, of which each rank computes its share.

        `interleaved` names the modules whose sections are: see `TensorSpec.interleaved`.
        """
        tensors = (
            TensorSpec(
                module,
                (sum(one.size for one in sections), inputs),
                0,
                tuple(sections),
                interleaved=module in interleaved,
            )
            for module, sections in modules.items()
        )
        return cls(WeightSpec(name, "linear", (*tensors,), bias, quantizable=True, divisible=True))

    @classmethod
    def row_parallel(
        cls, name: str, module: str, inputs: Section, outputs: int, *, bias: bool = False
    ) -> Linear:
        """A product whose inputs a column-parallel one has left shared out. The ranks sum it."""
        tensor = TensorSpec(module, (outputs, inputs.size), 1, (inputs,))
        return cls(WeightSpec(name, "linear", (tensor,), bias, quantizable=True))

    def weights(self) -> Iterable[WeightSpec]:
        return [self.weight]

    def bind_unsummed(self, device: Device) -> Callable[[Tensor], Tensor]:
        """Return this rank's part of the product, for a caller that sums over the ranks itself."""
        names = (piece_name(self.weight.name, n) for n in range(len(self.weight.tensors)))
        pieces = [
            _product(device, name) for name in names if device.prefix + name in device.weights
        ]
        if len(pieces) == 1:
            return pieces[0]
        ops = device.ops
        return lambda x: ops.concat_columns([piece(x) for piece in pieces])

    def bind(self, device: Device) -> Callable[[Tensor], Tensor]:
        own = self.bind_unsummed(device)
        return device.summed(own) if self.weight.is_summed else own


def _product(device: Device, name: str) -> Callable[[Tensor], Tensor]:
    ops, weight = device.ops, device.weight(name)
    if device.is_quantized(name):
        return lambda x: ops.quantized_linear(x, weight)
    return lambda x: ops.linear(x, weight)
