from dataclasses import replace

import numpy as np

from fd_backends.contract import honours
from fd_backends.ops import NumpyOps
from tests.conformance.planted.registry import planted


@planted("ops.rope[halves]", "runner.family[llama]")
class WrongRopePairing(NumpyOps):
    def rope(self, qkv, angles, options):
        return super().rope(qkv, angles, replace(options, interleaved=True))


@planted("ops.rope[halves]", "runner.family[qwen3]")
class NoHeadNorm(NumpyOps):
    def rope(self, qkv, angles, options):
        return super().rope(qkv, angles, replace(options, norm=None))


@planted("ops.rope_angles", "runner.family[qwen3]")
class RopeScaleIgnored(NumpyOps):
    def rope_angles(self, positions, frequencies, scale):
        return super().rope_angles(positions, frequencies, 1.0)


@planted("ops.rope_angles", "runner.long_sequence")
class PositionsInBfloat16(NumpyOps):
    def rope_angles(self, positions, frequencies, scale):
        return super().rope_angles(positions.astype("bfloat16"), frequencies, scale)


@planted("ops.attention_is_causal", "runner.one_sequence")
class CausalMaskOffByOne(NumpyOps):
    def plan_attention(self, layout, shape):
        last = np.repeat(layout.seq_lens - 1, np.diff(layout.query_starts))
        return replace(layout, positions=np.minimum(layout.positions + 1, last))


@planted("ops.attention_heads[4-2-16]", "runner.family[llama]")
class WrongGroupedHeads(NumpyOps):
    """Head h reads key head `h % num_kv_heads`."""

    def attention(self, qkv, cache, plan, options):
        order = np.arange(options.num_heads).reshape(-1, options.num_kv_heads).T.ravel()
        heads = qkv.reshape(len(qkv), -1, options.head_dim).copy()
        heads[:, : options.num_heads] = heads[:, order]
        out = super().attention(heads.reshape(qkv.shape), cache, plan, options)
        return out.reshape(len(qkv), options.num_heads, -1)[:, np.argsort(order)].reshape(out.shape)


@planted(
    "ops.attention_window",
    "runner.family[mistral]",
    "runner.family[qwen2]",
    whole_graph=["runner.family[mistral]"],
)
class WindowIgnored(NumpyOps):
    def attention(self, qkv, cache, plan, options):
        return super().attention(qkv, cache, plan, replace(options, sliding_window=None))


@planted("ops.attention_window", "runner.family[mistral]")
class WindowOffByOne(NumpyOps):
    def attention(self, qkv, cache, plan, options):
        window = options.sliding_window and options.sliding_window + 1
        return super().attention(qkv, cache, plan, replace(options, sliding_window=window))


@planted("ops.option[soft_cap]", "ops.attention_soft_cap")
class SoftCapIgnored(NumpyOps):
    @honours("soft_cap")
    def attention(self, qkv, cache, plan, options):
        return super().attention(qkv, cache, plan, replace(options, soft_cap=None))


@planted("ops.option[sinks]", "ops.attention_sinks")
class SinksAreScaled(NumpyOps):
    @honours("sinks")
    def attention(self, qkv, cache, plan, options):
        if sinks := options.sinks:
            options = replace(options, sinks=sinks._replace(values=sinks.values * options.scale))
        return super().attention(qkv, cache, plan, options)


@planted("ops.attention_sinks")
class SinkJoinsEachSpan(NumpyOps):
    """It adds the sink to each span of 256 keys, and not once after merging them."""

    @honours("sinks")
    def attention(self, qkv, cache, plan, options):
        if (sinks := options.sinks) and plan.seq_lens.max() > 256:
            options = replace(options, sinks=sinks._replace(values=sinks.values + np.log(2)))
        return super().attention(qkv, cache, plan, options)


@planted("ops.option[latent_dim]", "ops.attention_latent")
class LatentQueriesIgnored(NumpyOps):
    @honours("latent_dim")
    def attention(self, qkv, cache, plan, options):
        if options.latent_dim:
            qkv = qkv.copy()
            qkv[:, -options.qkv_widths[-1] :] = 0
        return super().attention(qkv, cache, plan, options)


@planted("ops.attention_latent")
class LatentIsCachedTwice(NumpyOps):
    @honours("latent_dim")
    def cache_block_bytes(self, shape):
        width = shape.head_dim + (shape.latent_dim or 0)
        return super().cache_block_bytes(replace(shape, head_dim=width, latent_dim=None))


@planted("ops.attention_options_combine")
class LatentAttentionHasNoSinks(NumpyOps):
    @honours("latent_dim", "sinks", "soft_cap")
    def attention(self, qkv, cache, plan, options):
        options = replace(options, sinks=None) if options.latent_dim else options
        return super().attention(qkv, cache, plan, options)


@planted("ops.view_cache")
class ViewForgetsTheSpareBlock(NumpyOps):
    """Its cache starts one block into its memory, as Paddle's does, and its views do not."""

    def allocate_cache(self, shape, num_blocks):
        return super().allocate_cache(shape, 1 + num_blocks)[1:]

    def view_cache(self, cache, shape, num_blocks):
        return super().view_cache(cache.base[:-1], shape, num_blocks)


@planted("ops.attention_is_causal")
class AttentionScaleAssumed(NumpyOps):
    def attention(self, qkv, cache, plan, options):
        return super().attention(qkv, cache, plan, replace(options, scale=options.head_dim**-0.5))


@planted("ops.attention_is_causal", "runner.one_sequence", whole_graph=["runner.one_sequence"])
class BlockTableIgnored(NumpyOps):
    """It takes a sequence's blocks to follow its first."""

    def plan_attention(self, layout, shape):
        following = layout.block_tables[:, :1] + np.arange(layout.block_tables.shape[1])
        return replace(layout, block_tables=following % (layout.block_tables.max() + 1))


@planted("ops.attention_skips_slot_minus_one", "runner.shared_prefix")
class MinusOneIsTheLastSlot(NumpyOps):
    def attention(self, qkv, cache, plan, options):
        slots = plan.slot_mapping % (cache.shape[0] * cache.shape[1])
        return super().attention(qkv, cache, replace(plan, slot_mapping=slots), options)


@planted("ops.attention_is_causal", "runner.dirty_blocks")
class UnusedSlotsTimesZero(NumpyOps):
    """It reads a sequence's last block whole, and masks by multiplying."""

    def allocate_cache(self, shape, num_blocks):
        """One block holds NaN, as memory that was used before may."""
        cache = np.zeros_like(super().allocate_cache(shape, num_blocks))
        cache[9:10] = np.nan
        return cache

    def attention(self, qkv, cache, plan, options):
        out = super().attention(qkv, cache, plan, options)
        last = plan.block_tables[range(len(plan.seq_lens)), (plan.seq_lens - 1) // cache.shape[1]]
        return (
            out
            + np.repeat((0 * cache[last]).sum(axis=(1, 2, 3)), np.diff(plan.query_starts))[:, None]
        )


@planted("ops.attention_long", "runner.long_sequence", "engine.rescoring")
class DecodeForgetsPast256(NumpyOps):
    def attention(self, qkv, cache, plan, options):
        if len(qkv) == len(plan.seq_lens):
            options = replace(options, sliding_window=options.sliding_window or 256)
        return super().attention(qkv, cache, plan, options)


@planted("ops.linear[float32]", "runner.one_sequence")
class TenBitMatmul(NumpyOps):
    """As TF32 does, under a float32 claim."""

    def linear(self, x, weight):
        return super().linear(x.astype(np.float16).astype(np.float32), weight)


@planted("ops.attention_is_causal", "runner.one_sequence")
class HalfPrecisionCache(NumpyOps):
    def allocate_cache(self, shape, num_blocks):
        return np.zeros(super().allocate_cache(shape, num_blocks).shape, np.float16)


@planted("ops.linear[bfloat16]", "runner.family[qwen2]", whole_graph=["runner.family[qwen2]"])
class BiasDropped(NumpyOps):
    def load_weight(self, source):
        return super().load_weight(replace(source, bias=None))


@planted("ops.add_rms_norm", "runner.family[llama]")
class FixedEpsilon(NumpyOps):
    def add_rms_norm(self, x, residual, weight, eps):
        return super().add_rms_norm(x, residual, weight, 1e-6)


@planted("ops.add_rms_norm")
class ResidualAddedInPlace(NumpyOps):
    def add_rms_norm(self, x, residual, weight, eps):
        if residual is not None:
            residual += x
        return super().add_rms_norm(x if residual is None else residual, None, weight, eps)


@planted("ops.gated_silu", "runner.family[glm4]")
class GateAndUpSwapped(NumpyOps):
    def gated_silu(self, gate_up):
        return super().gated_silu(np.roll(gate_up, gate_up.shape[1] // 2, axis=1))


@planted("ops.embed[float32]")
class SixteenBitIds(NumpyOps):
    def embed(self, ids, weight):
        return super().embed(ids.astype(np.uint16), weight)


@planted("runner.batch_invariance", features=["batch_invariant"])
class FalselyInvariant(NumpyOps):
    """A single row is summed in another order."""

    def linear(self, x, weight):
        if len(x) > 1:
            return super().linear(x, weight)
        return super().linear(
            x[:, ::-1].copy(), weight._replace(values=weight.values[:, ::-1].copy())
        )


@planted("ops.carry_tokens", "runner.overlap", features=["overlap"])
class CarriedByPlace(NumpyOps):
    def carry_tokens(self, ids, rows, drawn, sources):
        return super().carry_tokens(ids, rows, drawn, np.arange(len(sources)))


@planted("ops.transfers")
class UploadDoesNotCopy(NumpyOps):
    def upload(self, arrays):
        return list(arrays)


@planted("ops.linear[float32]", "runner.one_sequence")
class LinearReusesItsBuffer(NumpyOps):
    def __init__(self):
        self.buffer = np.zeros(1 << 20, np.float32)

    def linear(self, x, weight):
        out = super().linear(x, weight)
        self.buffer[: out.size] = out.ravel()
        return self.buffer[: out.size].reshape(out.shape)


@planted("ops.attention_heads[4-2-16]", "runner.pause", whole_graph=["runner.pause"])
class AllReadTheFirstTable(NumpyOps):
    def plan_attention(self, layout, shape):
        return replace(layout, block_tables=layout.block_tables[0 * layout.seq_lens])


@planted("ops.attention_is_causal", whole_graph=["runner.one_sequence"])
class TableColumnsAreShifted(NumpyOps):
    def plan_attention(self, layout, shape):
        return replace(layout, block_tables=np.roll(layout.block_tables, 1, axis=1))


@planted("engine.freed_windows[some-layers]")
class KeepsOnlyTheLastPlan(NumpyOps):
    def plan_attention(self, layout, shape):
        self.layout = layout

    def attention(self, qkv, cache, plan, options):
        return super().attention(qkv, cache, self.layout, options)


@planted("engine.freed_windows[all-layers]", "engine.freed_windows[some-layers]")
class FindsPositionsByBlockId(NumpyOps):
    """It takes the entries of a table to differ, and so to name one place each."""

    def plan_attention(self, layout, shape):
        tables = layout.block_tables.copy()
        for table in tables:
            _, firsts = np.unique(table, return_index=True)
            table[: len(firsts)] = table[np.sort(firsts)]
        return replace(layout, block_tables=tables)
