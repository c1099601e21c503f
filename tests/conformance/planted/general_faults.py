"""Mistakes in the general ops."""

from dataclasses import replace

import numpy as np

from fd_backends.ops import NumpyOps
from tests.conformance.planted.registry import planted

GEMMA, OLMO = "runner.family[gemma3]", "runner.family[olmo3]"


@planted("ops.split_columns", OLMO)
class SplitRestartsAtTheFirstColumn(NumpyOps):
    def split_columns(self, x, widths):
        return [x[:, :width].copy() for width in widths]


@planted("ops.concat_columns", OLMO)
class ConcatJoinsWholeBuffers(NumpyOps):
    def concat_columns(self, parts):
        return np.concatenate([part.ravel() for part in parts]).reshape(len(parts[0]), -1)


@planted("ops.activate", GEMMA)
class GeluIsTheSigmoidApproximation(NumpyOps):
    def activate(self, x, activation):
        if activation.function == "gelu_tanh":
            inner, outer = activation.input_scale * 1.702, activation.output_scale / 1.702
            activation = replace(activation, function="silu", input_scale=inner, output_scale=outer)
        return super().activate(x, activation)


@planted("ops.activate", "ops.capped_logits", whole_graph=[GEMMA])
class ActivationsScalesIgnored(NumpyOps):
    def activate(self, x, activation):
        return super().activate(x, replace(activation, input_scale=1.0, output_scale=1.0))


@planted("ops.multiply")
class ProductOverwritesItsInput(NumpyOps):
    def multiply(self, x, y):
        x *= y
        return x


@planted("ops.grouped_rms_norm", whole_graph=[GEMMA])
class NormOffsetIgnored(NumpyOps):
    def grouped_rms_norm(self, x, weight, options):
        return super().grouped_rms_norm(x, weight, replace(options, offset=0.0))


@planted("ops.grouped_rms_norm", GEMMA)
class NormSpansAllGroups(NumpyOps):
    def grouped_rms_norm(self, x, weight, options):
        if weight is not None:
            weight = weight._replace(values=np.resize(weight.values, x.shape[1]))
        return super().grouped_rms_norm(x, weight, replace(options, group_size=x.shape[1]))


@planted("ops.linear_per_head")
class HeadsShareTheFirstMatrix(NumpyOps):
    def linear_per_head(self, x, weight):
        first = np.broadcast_to(weight.values[0], weight.values.shape)
        return super().linear_per_head(x, weight._replace(values=first))
