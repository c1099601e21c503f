"""Mistakes in the ops of recurrent layers."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from fd_backends.ops import NumpyOps
from tests.conformance.planted.registry import planted

BOTH = ("ops.causal_conv", "ops.gated_delta_rule")


@planted("ops.causal_conv")
class ConvolutionTapsReversed(NumpyOps):
    def causal_conv(self, x, weight, states, plan):
        taps = weight.values.reshape(-1, x.shape[1])[::-1]
        return super().causal_conv(x, weight._replace(values=taps.ravel()), states, plan)


@planted("ops.causal_conv")
class ShortChunkClearsTheOlderInputs(NumpyOps):
    def causal_conv(self, x, weight, states, plan):
        out = super().causal_conv(x, weight, states, plan)
        for length, end in zip(np.diff(plan.query_starts), plan.query_starts[1:], strict=True):
            if (slot := plan.slots.write[end - 1]) >= 0:
                states[slot, :-length] = 0
        return out


@planted(*BOTH)
class StatesAreWrittenFromTheLastRow(NumpyOps):
    """A state that is asked for in the middle of a chunk is that of the chunk's end."""

    def plan_states(self, query_starts, slots):
        self.copies, write = [], np.full_like(slots.write, -1)
        for start, end in pairwise(query_starts):
            if asked := [slot for slot in slots.write[start:end] if slot >= 0]:
                write[end - 1] = asked[-1]
                self.copies.append(asked)
        return super().plan_states(query_starts, replace(slots, write=write))

    def _copied(self, out, states):
        for asked in self.copies:
            states[asked] = states[asked[-1]]
        return out

    def causal_conv(self, x, weight, states, plan):
        return self._copied(super().causal_conv(x, weight, states, plan), states)

    def gated_delta_rule(self, qkv, gates, states, plan, options):
        return self._copied(super().gated_delta_rule(qkv, gates, states, plan, options), states)


@planted(*BOTH)
class SlotMinusOneIsTheLastSlot(NumpyOps):
    def allocate_states(self, shape, num_slots):
        self.last = num_slots - 1
        return super().allocate_states(shape, num_slots)

    def plan_states(self, query_starts, slots):
        write = np.where(slots.write < 0, self.last, slots.write)
        return super().plan_states(query_starts, replace(slots, write=write))


@planted("ops.gated_delta_rule")
class KeyHeadsAreTiledOverValueHeads(NumpyOps):
    def gated_delta_rule(self, qkv, gates, states, plan, options):
        width = options.num_key_heads * options.key_dim
        times = options.num_value_heads // options.num_key_heads
        queries, keys, values = np.split(qkv, [width, 2 * width], axis=1)
        tiled = np.hstack([np.tile(queries, times), np.tile(keys, times), values])
        options = replace(options, num_key_heads=options.num_value_heads)
        return super().gated_delta_rule(tiled, gates, states, plan, options)


@planted("ops.gated_delta_rule")
class StateIsKeptInBfloat16(NumpyOps):
    def gated_delta_rule(self, qkv, gates, states, plan, options):
        out = super().gated_delta_rule(qkv, gates, states, plan, options)
        with np.errstate(all="ignore"):
            states[:] = states.astype("bfloat16")
        return out


@planted("ops.gated_rms_norm")
class GateComesBeforeTheNorm(NumpyOps):
    """That is Mamba-2's order."""

    def gated_rms_norm(self, x, gate, weight, options):
        return self.grouped_rms_norm(self.gated_silu(np.hstack([gate, x])), weight, options)
