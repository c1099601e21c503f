"""`CompiledModel`: a model as pure functions, which have passed through `Ops.compile`."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fd_backends.contract import LayerCache, Ops, PureFunction, States, Tensor, Weight
from fd_backends.models import Decoder, Device
from fd_backends.runner.cache_groups import CacheGrouping, by_layer

_Result = tuple[list[Any], tuple[Tensor, ...]]


def compile_op(ops: Ops, op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compile an op that takes and returns only tensors."""
    compiled = ops.compile(lambda weights, caches, inputs: (caches, (op(*inputs),)))
    return lambda *inputs: compiled({}, [], inputs)[1][0]


class CompiledModel:
    """The forward pass and the head, with weights and caches as their arguments.

    The layers are bound anew in each call, so a compiler that traces one sees its own stand-ins
    for the weights. Only weights of the role "constant" become a part of the program.
    """

    def __init__(self, decoder: Decoder, device: Device, grouping: CacheGrouping) -> None:
        self._decoder, self._grouping = decoder, grouping
        names = [weight.name for weight in decoder.weights() if weight.role == "constant"]
        self._device = dataclasses.replace(device, weights={n: device.weights[n] for n in names})
        self._cache_of_layer = [view and view.cache for view in grouping.view_of_layer]
        places = itertools.count(len(grouping.caches))
        self._states_of_layer = {
            layer: [next(places) for _ in spec.shapes]
            for layer, spec in enumerate(decoder.state_specs(device.rank.size))
            if spec
        }
        self._forward: PureFunction = device.ops.compile(self._pure_forward)
        self._head: PureFunction = device.ops.compile(self._pure_head)
        self._weights: dict[str, Weight] = {}
        self._head_weights: dict[str, Weight] = {}

    def suits(self, device: Device) -> bool:
        """Whether its programs are right for these weights too."""
        return device.quantized == self._device.quantized and all(
            np.array_equal(values, device.weights[name])
            for name, values in self._device.weights.items()
        )

    def use(self, weights: Mapping[str, Weight]) -> None:
        """Pass these weights to later calls."""
        self._weights = {n: one for n, one in weights.items() if n not in self._device.weights}
        self._head_weights = {
            name: one for name, one in self._weights.items() if not name.startswith("layers.")
        }

    def forward(
        self, caches: list[LayerCache], states: dict[int, tuple[States, ...]], *inputs: Any
    ) -> tuple[Tensor, ...]:
        """Run the layers, and replace the entries of `caches` and `states` by those that come back.

        The inputs are ids, positions, the rows of the result, attention plans and the states' plan.
        It returns the hidden states and, for a model with experts, their ids.
        """
        distinct = dict(zip(self._cache_of_layer, caches, strict=True))
        given = [distinct[number] for number in range(len(self._grouping.caches))]
        given += [one for layer in self._states_of_layer for one in states[layer]]
        returned, outputs = self._forward(self._weights, given, inputs)
        caches[:], by_number = self._by_layer(returned)
        states.update(by_number)
        return outputs

    def head(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """Return the logits of some rows."""
        return self._head(self._head_weights, [], (hidden, rows))[1][0]

    def _by_layer(self, given: Sequence[Any]) -> tuple[list[Any], dict[int, tuple[States, ...]]]:
        places = self._states_of_layer.items()
        states = {layer: tuple(given[place] for place in own) for layer, own in places}
        return by_layer(given, self._cache_of_layer), states

    def _with(self, weights: Mapping[str, Weight]) -> Device:
        every = {**weights, **self._device.weights}
        return dataclasses.replace(self._device, weights=every, rotations=[], routed=[])

    def _pure_forward(
        self, weights: Mapping[str, Weight], given: list[Any], inputs: tuple[Any, ...]
    ) -> _Result:
        ids, positions, rows, plans, state_plan = inputs
        device, (caches, states) = self._with(weights), self._by_layer(given)
        plans = by_layer(plans, self._grouping.plan_of_layer)
        for layer, own in states.items():
            caches[layer], plans[layer] = own, state_plan
        hidden = self._decoder.bind(device)(ids, positions, caches, plans)
        routed = [device.ops.join_columns(device.routed)] if device.routed else []
        return given, (device.ops.take_rows(hidden, rows), *routed)

    def _pure_head(
        self, weights: Mapping[str, Weight], caches: list[Any], inputs: tuple[Any, ...]
    ) -> _Result:
        device = self._with(weights)
        return caches, (self._decoder.embedding.bind_head(device)(device.ops.take_rows(*inputs)),)
