"""A NumPy backend that behaves as a chip with static shapes does, and is as unforgiving."""

import dataclasses

import numpy as np

from fd_backends.contract import (
    Backend,
    Buckets,
    Capabilities,
    Feature,
    LogprobQuery,
    Probe,
    honours,
)
from fd_backends.ops import NumpyOps
from fd_backends.runner import StaticRunner

BUCKETS = Buckets(
    tokens=(4, 16, 48), logits=(2, 8), context=(24, 96), top_logprobs=(2, 5), edits=16
)
ONLY_COMPILED = ("embed", "linear", "logits", "take_rows", "carry_tokens", "join_columns")
ON_THE_HOST = ("upload_step", "plan_states", "edit_logits", "draw", "logprobs", "download")


def shapes(value):
    """What a compiler tells calls apart by."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.name
    if dataclasses.is_dataclass(value):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return shapes(fields), value.width if isinstance(value, LogprobQuery) else None
    if isinstance(value, dict):
        return shapes([*value.values()])
    if isinstance(value, list | tuple):
        return tuple(map(shapes, value))
    return value if isinstance(value, bool) else type(value)


class StrictOps(NumpyOps):
    """Each cache is a list of one array. A compiled call donates it, and returns a new list."""

    def __init__(self):
        self.programs, self.is_warm, self.is_tracing = set(), False, False
        self.num_compiled = 0
        for name in (*ONLY_COMPILED, *ON_THE_HOST):
            setattr(self, name, self._watched(name, getattr(self, name)))

    def _watched(self, name, op):
        @honours("soft_cap", "sinks", "latent_dim")
        def call(*args):
            assert self.is_tracing == (name in ONLY_COMPILED), f"{name} runs in the wrong place"
            if not self.is_tracing:
                self.meet(name, args)
            return op(*args)

        return call

    def meet(self, name, args):
        program = name, shapes(args)
        assert not self.is_warm or program in self.programs, f"warm-up did not see {program}"
        self.programs.add(program)

    def compile(self, function):
        self.num_compiled += 1
        name = f"{function.__name__} {self.num_compiled}"

        def compiled(weights, caches, inputs):
            self.meet(name, (weights, caches, inputs))
            donated, self.is_tracing = [[cell.pop()] for cell in caches], True
            try:
                with np.errstate(all="ignore"):  # Padding rows read slots that hold anything.
                    return function(weights, donated, inputs)
            finally:
                self.is_tracing = False

        return compiled

    @honours("latent_dim")
    def allocate_cache(self, shape, num_blocks):
        return [np.full_like(super().allocate_cache(shape, num_blocks), np.nan)]

    def allocate_states(self, shape, num_slots):
        return [np.full((num_slots, *shape), np.nan, np.float32)]

    @honours("soft_cap", "sinks", "latent_dim")
    def attention(self, qkv, cache, plan, options):
        return super().attention(qkv, cache[0], plan, options)

    def causal_conv(self, x, weight, states, plan):
        return super().causal_conv(x, weight, states[0], plan)

    def gated_delta_rule(self, qkv, gates, states, plan, options):
        return super().gated_delta_rule(qkv, gates, states[0], plan, options)

    def edit_logits(self, logits, edits):
        for sparse in filter(None, (edits.bias, edits.penalties and edits.penalties.history)):
            entries = {*zip(sparse.row_indices(), sparse.ids, strict=True)}
            assert len(entries) == len(sparse.ids) and len(sparse.offsets) == len(logits) + 1
        return super().edit_logits(logits, edits)


class StrictRunner(StaticRunner):
    def warm_up(self):
        super().warm_up()
        self.ops.is_warm = True


def static_plugins(plugins, buckets=BUCKETS, make_ops=StrictOps):
    """The installed plugins' hooks and families, with one backend, "static"."""

    class StaticBackend(Backend):
        name = "static"
        capabilities = Capabilities(
            interface_version=1,
            dtypes=("float32",),
            features=frozenset({Feature.OVERLAP, Feature.WEIGHT_UPDATE}),
            buckets=buckets,
        )

        def probe(self):
            return Probe(devices=("an emulated chip",))

        def create_runner(self, options):
            return StrictRunner(make_ops(), options, buckets)

    return dataclasses.replace(plugins, backends={"static": StaticBackend()})
