"""An entry module: a vendor whose decode kernel takes only blocks of 64, and careless twins."""

import numpy as np

from fd_backends.contract import Backend, Capabilities, Probe, hookimpl
from fd_backends.kernels import Limits, LowerPrecision, kernel
from fd_backends.ops import NumpyOps

SIZES = {"block_sizes": (64,), "head_dims": (64, 128), "decode_only": True}


def decode(qkv, cache, plan, options):
    """It has no window, and a plan of its own."""
    slots, tables, lengths = plan
    assert cache.shape[1] == 64 and options.head_dim in (64, 128) and len(qkv) == len(lengths)
    queries, fresh = np.split(qkv.reshape(len(qkv), -1, options.head_dim), [options.num_heads], 1)
    cache.reshape(-1, *cache.shape[2:])[slots[slots >= 0]] = fresh[slots >= 0]
    out = []
    for query, table, length in zip(queries, tables, lengths, strict=True):
        context = np.concatenate(cache[table[: -(-length // 64)]])[:length]
        keys, values = np.split(context.transpose(1, 0, 2), 2)
        scores = (
            query.reshape(len(keys), -1, options.head_dim) @ keys.swapaxes(1, 2) * options.scale
        )
        weights = np.exp(scores - scores.max(2, keepdims=True))
        out.append((weights @ values / weights.sum(2, keepdims=True)).ravel())
    return np.stack(out)


class Paged(NumpyOps):
    def plan_attention(self, layout, shape):
        return layout.slot_mapping, layout.block_tables, layout.seq_lens

    @kernel("paged_decode", Limits(**SIZES, sliding_window=False))
    def attention(self, qkv, cache, plan, options):
        return decode(qkv, cache, plan, options)


class IgnoresWindows(NumpyOps):
    def plan_attention(self, layout, shape):
        return layout.slot_mapping, layout.block_tables, layout.seq_lens

    @kernel("careless", Limits(**SIZES))
    def attention(self, qkv, cache, plan, options):
        return decode(qkv, cache, plan, options)


class Halves(NumpyOps):
    """Its product rounds to float16, and says so. Its optional activation is wrong."""

    @kernel("half_gemm", precision=LowerPrecision("it stores float16", like="float16"))
    def linear(self, x, weight):
        return super().linear(x, weight).astype(np.float16).astype(np.float32)

    @kernel("swapped", optional=True)
    def gated_silu(self, gate_up):
        return super().gated_silu(np.roll(gate_up, gate_up.shape[1] // 2, axis=1))


class Vendor(Backend):
    def __init__(self, name, ops, block_sizes=(64,), features=()):
        self.name, self.block_sizes, self._ops = name, block_sizes, ops
        self.capabilities = Capabilities(
            interface_version=1, dtypes=("float32",), features=frozenset(features)
        )

    def probe(self):
        return Probe(devices=("CPU",))

    def create_runner(self, options):
        from fd_backends.runner import OpsRunner

        return OpsRunner(self._ops(), options)


@hookimpl
def fd_backends_get_backends():
    return [
        Vendor("paged", Paged),
        Vendor("ignores-windows", IgnoresWindows),
        Vendor("forgot-block-sizes", Paged, block_sizes=()),
        Vendor("no-graphs", NumpyOps, features=["graphs"]),
        Vendor("halves", Halves, block_sizes=()),
    ]
