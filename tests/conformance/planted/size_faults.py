"""Faults that only size or time brings out. Each is planted in `Ops`, and behind a plain runner."""

import ctypes
from dataclasses import replace

import numpy as np

from fd_backends.contract import SparseRows
from fd_backends.ops import NumpyOps
from tests.conformance.planted.registry import PLANTED, Planted, planted


def at_size(in_ops, in_runner):
    return planted(in_ops, whole_graph=[in_runner])


def is_decode(plan):
    return len(plan.positions) == len(plan.seq_lens)


# Long contexts


@at_size("ops.long_context", "runner.long_context")
class KeysPast4096AreDropped(NumpyOps):
    def plan_attention(self, layout, shape):
        return replace(layout, positions=np.minimum(layout.positions, 4095))


@at_size("ops.long_context", "runner.long_context")
class DecodeLosesOneKeyAtASplit(NumpyOps):
    """The value at position 8,191 falls between two splits."""

    def attention(self, qkv, cache, plan, options):
        if not is_decode(plan) or plan.seq_lens.max() <= 8192:
            return super().attention(qkv, cache, plan, options)
        place = plan.block_tables[plan.seq_lens.argmax(), 8191 // 16], 15, slice(-1, None)
        kept, cache[place] = cache[place].copy(), 0
        out = super().attention(qkv, cache, plan, options)
        cache[place] = kept
        return out


@at_size("ops.long_context", "runner.long_context")
class TableHolds1024Blocks(NumpyOps):
    def plan_attention(self, layout, shape):
        columns = np.arange(layout.block_tables.shape[1]) % 1024
        return replace(layout, block_tables=layout.block_tables[:, columns])


@at_size("ops.very_long_context", "runner.very_long_context")
class LengthsIn16Bits(NumpyOps):
    def plan_attention(self, layout, shape):
        return replace(layout, positions=np.minimum(layout.positions, 65_535))


@at_size("ops.long_context_in_a_window", "runner.long_context_in_a_window")
class LargeWindowIsRoundedToABlock(NumpyOps):
    def attention(self, qkv, cache, plan, options):
        if (options.sliding_window or 0) > 1024:
            options = replace(options, sliding_window=options.sliding_window + 1)
        return super().attention(qkv, cache, plan, options)


@at_size("ops.rope_angles", "runner.long_context")
class PositionsInFloat16(NumpyOps):
    def rope_angles(self, positions, frequencies, scale):
        rounded = np.minimum(positions, 65_504).astype(np.float16)
        return super().rope_angles(rounded, frequencies, scale)


@at_size("ops.rope_angles", "runner.very_long_context")
class RopeTableEndsAt32768(NumpyOps):
    def rope_angles(self, positions, frequencies, scale):
        return super().rope_angles(positions % 32_768, frequencies, scale)


@at_size(
    "ops.long_context_with_other_heads[4-2-256]", "runner.long_context_with_other_heads[2-1-256]"
)
class LargeHeadsSeeOnly2048Keys(NumpyOps):
    def attention(self, qkv, cache, plan, options):
        window = 2048 if options.head_dim > 128 else options.sliding_window
        return super().attention(qkv, cache, plan, replace(options, sliding_window=window))


@at_size("ops.long_contexts_in_a_large_batch", "runner.long_context_with_other_heads[4-2-64]")
class LargeBatchesGetOneSplit(NumpyOps):
    def plan_attention(self, layout, shape):
        if len(layout.seq_lens) <= 64 or not is_decode(layout):
            return layout
        return replace(layout, positions=np.minimum(layout.positions, 1023))


@at_size("ops.large_matrix", "runner.large_matrix")
class PrefillProductStopsAt2048Inputs(NumpyOps):
    def linear(self, x, weight):
        if len(x) <= 64:
            return super().linear(x, weight)
        return super().linear(x[:, :2048], weight._replace(values=weight.values[:, :2048]))


# Large steps and caches


@at_size("ops.large_step", "runner.large_step")
class LinearIsWrongPastRow2048(NumpyOps):
    def linear(self, x, weight):
        return super().linear(x[np.arange(len(x)) % 2048], weight)


@at_size("ops.large_step", "runner.large_step")
class NormSkipsRowsPast8192(NumpyOps):
    def add_rms_norm(self, x, residual, weight, eps):
        normed, total = super().add_rms_norm(x, residual, weight, eps)
        normed[8192:] = total[8192:]
        return normed, total


@at_size("ops.large_step_in_attention", "runner.large_step")
class RowsPast4096WriteNoKey(NumpyOps):
    def attention(self, qkv, cache, plan, options):
        out = super().attention(qkv, cache, plan, options)
        cache.reshape(-1, *cache.shape[2:])[plan.slot_mapping[4096:]] = 0
        return out


@at_size("ops.large_step_in_attention", "runner.many_sequences")
class SequencesPast1024ShareATable(NumpyOps):
    def plan_attention(self, layout, shape):
        rows = np.minimum(np.arange(len(layout.seq_lens)), 1023)
        return replace(layout, block_tables=layout.block_tables[rows])


@at_size("ops.many_sampled_rows", "runner.many_sequences")
class SettingsRestartAfter512Rows(NumpyOps):
    def draw(self, logits, settings, keep_processed):
        temperatures = settings.temperatures[np.arange(len(logits)) % 512]
        return super().draw(logits, replace(settings, temperatures=temperatures), keep_processed)


@at_size("ops.large_cache", "runner.large_cache")
class SlotsIn17Bits(NumpyOps):
    """Writes and reads agree, so only two sequences that land on one slot show it."""

    def plan_attention(self, layout, shape):
        slots = np.where(layout.slot_mapping < 0, -1, layout.slot_mapping % 2**17)
        return replace(layout, slot_mapping=slots, block_tables=layout.block_tables % 2**13)


@at_size("runner.many_layers", "runner.many_layers")
class LayersPast64ShareACache(NumpyOps):
    made = ()

    def allocate_cache(self, shape, num_blocks):
        fresh = super().allocate_cache(shape, num_blocks)
        self.made += (fresh if len(self.made) < 64 else self.made[63],)
        return self.made[-1]


# Large vocabularies


@at_size("ops.largest_vocabulary", "runner.largest_vocabulary")
class DrawStopsAt200000(NumpyOps):
    def draw(self, logits, settings, keep_processed):
        limit = min(settings.vocab_limit, 200_000)
        return super().draw(logits, replace(settings, vocab_limit=limit), keep_processed)


@at_size("ops.largest_vocabulary", "runner.largest_vocabulary")
class EmbeddingIdsIn17Bits(NumpyOps):
    def embed(self, ids, weight):
        return super().embed(ids % 2**17, weight)


@at_size("ops.largest_vocabulary", "runner.largest_vocabulary")
class HistoryHolds32768Tokens(NumpyOps):
    def edit_logits(self, logits, edits):
        if penalties := edits.penalties:
            old = penalties.history
            rows = [slice(a, b) for a, b in zip(old.offsets, old.offsets[1:], strict=False)]
            history = SparseRows.from_rows(
                [(old.ids[row][:32_768], old.values[row][:32_768]) for row in rows]
            )
            edits = replace(edits, penalties=replace(penalties, history=history))
        return super().edit_logits(logits, edits)


@at_size("ops.largest_vocabulary", "runner.largest_vocabulary")
class WorkspaceHoldsEightMillionLogits(NumpyOps):
    def draw(self, logits, settings, keep_processed):
        rows = np.arange(len(logits)) % max(1, 2**23 // logits.shape[1])
        return super().draw(logits[rows], settings, keep_processed)


@planted("engine.many_requests", features=["overlap"])
class CarriesOnly256Tokens(NumpyOps):
    def carry_tokens(self, ids, rows, drawn, sources):
        return super().carry_tokens(ids, rows[:256], drawn, sources[:256])


# Real shapes


@at_size("ops.attention_heads[2-2-80]", "runner.head_size[80]")
class HeadOf80IsScaledAsOneOf128(NumpyOps):
    def attention(self, qkv, cache, plan, options):
        if options.head_dim == 80:
            options = replace(options, scale=options.scale * (80 / 128) ** 0.5)
        return super().attention(qkv, cache, plan, options)


@at_size("ops.real_heads[Qwen2.5-7B]", "runner.real_heads[Qwen2.5-7B]")
class GroupIsRoundedToAPowerOfTwo(NumpyOps):
    """With groups of seven, head 7 reads key head 0. One key head would hide that."""

    def attention(self, qkv, cache, plan, options):
        out = super().attention(qkv, cache, plan, options).reshape(len(qkv), options.num_heads, -1)
        if options.num_heads == 7 * options.num_kv_heads > 7:
            moved = qkv.reshape(len(qkv), -1, options.head_dim).copy()
            moved[:, 0] = moved[:, 7]
            again = super().attention(moved.reshape(qkv.shape), cache, plan, options)
            out[:, 7] = again[:, : options.head_dim]
        return out.reshape(len(qkv), -1)


@at_size("ops.real_heads[GLM-4.5-Air]", "runner.real_heads[GLM-4.5-Air]")
class RopeTurnsOnly96Heads(NumpyOps):
    def rope(self, qkv, angles, options):
        out, end = super().rope(qkv, angles, options), 96 * options.head_dim
        out[:, end:] = qkv[:, end:]
        return out


@at_size("ops.real_widths", "runner.real_heads[Qwen3-32B]")
class ProductStopsAt16384Inputs(NumpyOps):
    def linear(self, x, weight):
        return super().linear(x[:, :16_384], weight._replace(values=weight.values[:, :16_384]))


@at_size("ops.real_widths", "runner.real_widths")
class WideNormDropsItsLastTile(NumpyOps):
    """Rows of 2,880 end in a part of a tile of 128."""

    def add_rms_norm(self, x, residual, weight, eps):
        normed, total = super().add_rms_norm(x, residual, weight, eps)
        if 2048 < (width := x.shape[1]) < 4096:
            normed[:, width // 128 * 128 :] = 0
        return normed, total


# Large values


@at_size("ops.attention_large_scores", "runner.large_scores")
class SoftmaxKeepsItsMaximum(NumpyOps):
    def attention(self, qkv, cache, plan, options):
        out = super().attention(qkv, cache, plan, options)
        group, rows = options.num_heads // options.num_kv_heads, iter(range(len(qkv)))
        for table, count in zip(plan.block_tables, np.diff(plan.query_starts), strict=True):
            for row in [next(rows) for _ in range(count)]:
                seen = np.concatenate(cache[table])[: plan.positions[row] + 1]
                keys, values = np.split(seen.repeat(group, axis=1), 2, axis=1)
                queries = qkv[row].reshape(-1, options.head_dim)[: options.num_heads]
                with np.errstate(all="ignore"):
                    weights = np.exp((keys * queries).sum(2, keepdims=True) * options.scale)
                    out[row] = ((weights * values).sum(0) / weights.sum(0)).ravel()
        return out


@at_size("ops.outliers", "runner.outliers")
class ResidualIsClipped(NumpyOps):
    def add_rms_norm(self, x, residual, weight, eps):
        return super().add_rms_norm(x.clip(-8192, 8192), residual, weight, eps)


@at_size("ops.outliers", "runner.outliers")
class CacheSaturates(NumpyOps):
    def attention(self, qkv, cache, plan, options):
        return super().attention(qkv.clip(-448, 448), cache, plan, options)


# Time


@at_size("runner.soak", "runner.soak")
class KeepsEveryPlan(NumpyOps):
    def __init__(self):
        self.kept = {}

    def plan_attention(self, layout, shape):
        self.kept[tuple(layout.seq_lens.tolist())] = layout.query_starts
        return layout


@planted("runner.soak")
class LeaksNativeMemory(NumpyOps):
    def edit_logits(self, logits, edits):
        ctypes.CDLL(None).malloc(4096)
        return super().edit_logits(logits, edits)


@planted("runner.soak")
class LeaksDeviceMemory(NumpyOps):
    used = 0

    def free_memory(self):
        taken = self.used >> 21 << 21  # The driver sees only whole segments of 2 MiB.
        return replace(super().free_memory(), num_bytes=2**33 - taken, shared_with_host=False)

    def embed(self, ids, weight):
        self.used += 4096
        return super().embed(ids, weight)


@at_size("runner.soak", "runner.soak")
class RingOfPlansWraps(NumpyOps):
    """Step 2,048, and no other, gets the positions that step 0 left."""

    steps = 0

    def rope_angles(self, positions, frequencies, scale):
        self.steps += 1
        return super().rope_angles(positions * (self.steps != 2048), frequencies, scale)


@planted(
    "runner.closing_frees_memory",
    "runner.updates_free_memory",
    features=["weight_update"],
    whole_graph=["runner.closing_frees_memory"],
)
class WeightsOutliveTheirRunner(NumpyOps):
    registered = []  # noqa: RUF012

    def load_weight(self, source):
        self.registered.append(super().load_weight(source))
        return self.registered[-1]


# A backend of one family, whose heads are normalised and which has no Mistral.
for kind, check in (
    (SoftmaxKeepsItsMaximum, "runner.large_scores"),
    (RopeTableEndsAt32768, "runner.very_long_context"),
    (LargeWindowIsRoundedToABlock, "runner.long_context_in_a_window"),
):
    backend = Planted(kind, [check], whole_graph=True, family="Qwen3")
    PLANTED[backend.name] = backend
