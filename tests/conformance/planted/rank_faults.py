"""Collectives on the NumPy ops, through files, and the mistakes of real collective libraries."""

import itertools
import os
import time
from dataclasses import replace

import numpy as np

from fd_backends.contract import Feature
from fd_backends.ops import NumpyOps
from tests.conformance.planted.graph_faults import GraphOps
from tests.conformance.planted.registry import correct, planted

REDUCE, GATHER = "ranks.all_reduce", "ranks.all_gather"
FEATURES = [Feature.TENSOR_PARALLEL, Feature.WEIGHT_UPDATE]
MIB = 1 << 20
NUMBERS = itertools.count()


class RankOps(NumpyOps):
    """Correct collectives for two ranks."""

    def join_ranks(self, rank):
        self.rank = rank

    def exchange(self, x):
        number, own = next(NUMBERS), self.rank.index
        mine, theirs = (self.rank.folder / f"{number}-{index}.npy" for index in (own, 1 - own))
        np.save(unfinished := mine.with_suffix(".part.npy"), x)
        os.rename(unfinished, mine)
        while not theirs.exists():
            time.sleep(0.0002)
        other = np.load(theirs)
        theirs.unlink()
        return [other, x] if own else [x, other]

    def all_reduce(self, x):
        return np.add(*self.exchange(x))

    def all_gather(self, x):
        return np.hstack(self.exchange(x))

    def own_columns(self, x):
        return np.split(x, 2, axis=1)[self.rank.index].copy()


correct(
    RankOps,
    REDUCE,
    GATHER,
    "ranks.own_columns",
    "ranks.model[gptq]",
    "ranks.model[int8-cache]",
    features=FEATURES,
)


class GraphsOnRanks(GraphOps, RankOps):
    pass


correct(GraphsOnRanks, "ranks.graphs", "ranks.sampling", features=[*FEATURES, Feature.GRAPHS])


@planted("ranks.graphs", features=[*FEATURES, Feature.GRAPHS])
class AllReduceInALargeGraphIsSkipped(GraphsOnRanks):
    def all_reduce(self, x):
        return x if self.replaying and self.replaying[0] > 128 else super().all_reduce(x)


class OneDevice(RankOps):
    """It could be sharded, on a machine with more devices."""


correct(OneDevice, features=FEATURES).ranks_share_device = False


def on_ranks(*checks, **more):
    return planted(*checks, features=FEATURES, **more)


@on_ranks(REDUCE, whole_graph=["ranks.large_step"])
class AllReduceZeroesAllPast8Mib(RankOps):
    def all_reduce(self, x):
        total = super().all_reduce(x)
        total.reshape(-1)[8 * MIB // 4 :] = 0
        return total


@on_ranks(REDUCE)
class TwoShotAllReduceSkipsAnOddTail(RankOps):
    def all_reduce(self, x):
        total = super().all_reduce(x)
        if 512 << 10 < x.nbytes <= 2 * MIB and x.size % 2:
            total[-1, -1] = x[-1, -1]
        return total


@on_ranks(REDUCE)
class AllReduceFailsAtExactlyItsBuffer(RankOps):
    def all_reduce(self, x):
        total = super().all_reduce(x)
        return x if x.nbytes == 4 * MIB else total


@on_ranks(REDUCE)
class LargeAllReduceIsCompressed(RankOps):
    def all_reduce(self, x):
        return super().all_reduce(x.astype("bfloat16").astype(x.dtype) if x.nbytes > MIB else x)


@on_ranks(REDUCE)
class AllReduceReturnsItsWorkspace(RankOps):
    workspace = np.empty(1 << 16, np.float32)

    def all_reduce(self, x):
        if (total := super().all_reduce(x)).size > self.workspace.size:
            return total
        out = self.workspace[: x.size].reshape(x.shape)
        out[:] = total
        return out


@on_ranks(GATHER)
class AllGatherLosesItsTailPast63Mib(RankOps):
    def all_gather(self, x):
        joined = super().all_gather(x)
        joined[63 * MIB // x[0].nbytes :] = 0
        return joined


@on_ranks(GATHER)
class AllGatherReadsAViewAsContiguous(RankOps):
    def split_columns(self, x, widths):
        return np.split(x, np.cumsum(widths)[:-1], axis=1)

    def all_gather(self, x):
        packed = np.lib.stride_tricks.as_strided(x, strides=(x[0].nbytes, x.itemsize))
        return super().all_gather(packed)


@on_ranks("ranks.own_columns")
class OwnColumnsAreAlignedTo8(RankOps):
    def own_columns(self, x):
        width = x.shape[1] // 2
        return x[:, self.rank.index * (width - width % 8) :][:, :width].copy()


@on_ranks("ranks.model[gptq]", "ranks.model[gptq-experts]")
class ShardsIgnoreTheirPermutation(RankOps):
    def load_quantized(self, source):
        if source.shard[0] and source.places is not None:
            source = replace(source, places=np.sort(source.places))
        return super().load_quantized(source)


@on_ranks("ranks.model[wint4]")
class QuantizedBiasIsAddedOnlyByTheFirstRank(RankOps):
    """That is right where the ranks' results are summed, and wrong where they lie side by side."""

    def load_quantized(self, source):
        return super().load_quantized(replace(source, bias=None) if source.shard[0] else source)


@on_ranks("ranks.model[glm4.5]")
class SecondRankKeepsItsOldRouter(RankOps):
    def load_router(self, source):
        router = super().load_router(source)
        return vars(self).setdefault(source.name, router) if self.rank.index else router


@on_ranks(REDUCE)
class AllReduceForOneHiddenSizeSkipsItsLastRow(RankOps):
    def all_reduce(self, x):
        own, total = x[-1].copy(), super().all_reduce(x)
        if x.shape[1] == 4096 and len(x) > 1:
            total[-1] = own
        return total


@on_ranks("ranks.model[aligned-gptq]")
class SecondRanksKernelLacksItsZeroPoints(RankOps):
    def load_quantized(self, source):
        weight, rank = super().load_quantized(source), getattr(self, "rank", None)
        if rank and rank.index and source.format.group_size == 128 and weight.zeros is not None:
            return weight._replace(zeros=np.full_like(weight.zeros, source.format.zero))
        return weight
