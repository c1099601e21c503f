"""An entry module: whole-graph backends that state limits, and break beyond them."""

import dataclasses

import numpy as np

from fd_backends.contract import Backend, Capabilities, Probe, RunnerLimits, hookimpl

LIMITS = RunnerLimits(
    max_model_len=1536,
    max_num_batched_tokens=192,
    max_num_seqs=8,
    max_cache_slots=6144,
    max_vocab_size=160_000,
    head_dims=(64, 80),
)


def make_runner(options, longest):
    from fd_backends.ops import NumpyOps
    from fd_backends.runner import OpsRunner
    from tests.conformance.planted.registry import WholeGraph

    class Compiled(WholeGraph):
        def load_model(self, spec):
            config, self.block_size = spec.config, spec.block_size
            dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
            assert dim in LIMITS.head_dims and config["vocab_size"] <= LIMITS.max_vocab_size
            assert (spec.max_model_len or config["max_position_embeddings"]) <= LIMITS.max_model_len
            assert spec.max_num_seqs <= LIMITS.max_num_seqs
            assert spec.max_num_batched_tokens <= LIMITS.max_num_batched_tokens
            return super().load_model(spec)

        def allocate_cache(self, num_blocks):
            assert num_blocks * self.block_size <= LIMITS.max_cache_slots
            super().allocate_cache(num_blocks)

        def forward(self, batch):
            layout = batch.layout
            assert len(layout.positions) <= LIMITS.max_num_batched_tokens
            assert len(layout.seq_lens) <= LIMITS.max_num_seqs
            assert layout.seq_lens.max() <= LIMITS.max_model_len
            layout = dataclasses.replace(
                layout, positions=np.minimum(layout.positions, longest - 1)
            )
            return super().forward(dataclasses.replace(batch, layout=layout))

    return Compiled(OpsRunner(NumpyOps(), options))


class Limited(Backend):
    capabilities = Capabilities(interface_version=1, dtypes=("float32",), limits=LIMITS)

    def __init__(self, name, longest):
        self.name, self._longest = name, longest

    def probe(self):
        return Probe(devices=("CPU",))

    def create_runner(self, options):
        return make_runner(options, self._longest)


@hookimpl
def fd_backends_get_backends():
    return [Limited("limited", 1536), Limited("overstated", 1535)]
