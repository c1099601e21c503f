"""Mistakes that show only in a published model's configuration, or with trained values."""

from dataclasses import replace

import numpy as np

from fd_backends.contract import PLAIN_EXPERTS, honours
from fd_backends.ops import NumpyOps
from fd_backends.ops.numpy import experts
from tests.conformance.planted.registry import planted


def at_extremes(model, **more):
    return planted(f"ops.published_router_at_extremes[{model}]", **more)


class RouterInParts(NumpyOps):
    """A correct router, of which each fault replaces one part."""

    def scores(self, logits, options):
        return experts.scores_of(logits, options)

    def ranked(self, scores, bias, options):
        return experts.within_best_groups(scores + bias, options)

    def choose(self, ranked, top_k):
        return np.argsort(-ranked, axis=1, kind="stable")[:, :top_k].astype(np.int32)

    def weigh(self, scores, bias, ids, options):
        return experts.weights_of(scores, ids, options)

    def select_experts(self, x, router, options):
        bias = np.float32(0) if router.bias is None else router.bias
        with np.errstate(all="ignore"):
            scores = self.scores(x @ router.values.T, options)
            ids = self.choose(self.ranked(scores, bias, options), options.top_k)
            return ids, self.weigh(scores, bias, ids, options)


@planted("ops.published_router[Kimi-K2.5]", whole_graph=["runner.published_router[Kimi-K2.5]"])
class RouterOf384SeesOnly256(RouterInParts):
    def choose(self, ranked, top_k):
        return super().choose(ranked[:, :256] if ranked.shape[1] == 384 else ranked, top_k)


@planted("ops.published_router[GLM-4.5-Air]")
class ManyRowsInOneGroupLoseTheirBias(RouterInParts):
    def ranked(self, scores, bias, options):
        is_lost = len(scores) > 1024 and options.num_groups == 1
        return scores if is_lost else super().ranked(scores, bias, options)


@at_extremes("GLM-4.5-Air", whole_graph=["runner.published_router[GLM-4.5-Air]"])
class LargeCorrectionBiasInFloat16(RouterInParts):
    def ranked(self, scores, bias, options):
        return super().ranked(scores, bias.astype(np.float16).astype(np.float32), options)


@at_extremes("Kimi-K2.5", whole_graph=["runner.published_router[Kimi-K2.5]"])
class SigmoidComesFromTanh(RouterInParts):
    def scores(self, logits, options):
        is_sigmoid = options.scoring == "sigmoid"
        return np.tanh(logits / 2) / 2 + 0.5 if is_sigmoid else super().scores(logits, options)


@at_extremes("DeepSeek-V3", whole_graph=["runner.published_router[DeepSeek-V3]"])
class WeightsAreBiasedScoresLessTheBias(RouterInParts):
    def weigh(self, scores, bias, ids, options):
        return super().weigh(scores + bias - bias, bias, ids, options)


@at_extremes("DeepSeek-V3")
class OtherGroupsAreMaskedWithZero(RouterInParts):
    def ranked(self, scores, bias, options):
        return np.nan_to_num(super().ranked(scores, bias, options), neginf=0)


@at_extremes("Kimi-K2.5")
class SumOfUnderflowedScoresIsNotClamped(RouterInParts):
    def weigh(self, scores, bias, ids, options):
        return super().weigh(scores, bias, ids, replace(options, least_sum=0))


@at_extremes("Qwen3-Coder-Next")
class ChosenExpertsAreZeroedAndChosenAgain(RouterInParts):
    def choose(self, ranked, top_k):
        ids = super().choose(ranked, top_k)
        return np.where(np.take_along_axis(ranked, ids, axis=1) == 0, 0, ids).astype(np.int32)


@at_extremes("Qwen3-Coder-Next")
class TiesAmong512GoByLane(RouterInParts):
    def choose(self, ranked, top_k):
        if ranked.shape[1] <= 256:
            return super().choose(ranked, top_k)
        order = np.arange(ranked.shape[1], dtype=np.int32).reshape(-1, 32).T.ravel()
        return order[super().choose(ranked[:, order], top_k)]


@planted(
    "ops.published_experts[Qwen3-Coder-Next]",
    whole_graph=["runner.published_router[Qwen3-Coder-Next]"],
)
class OnlyEightExpertsAreSummed(NumpyOps):
    def apply_experts(self, x, ids, weights, gate_up, down):
        return super().apply_experts(x, ids[:, :8], weights[:, :8], gate_up, down)


@planted("ops.published_quantized_experts[gemma-4-26B]")
class LastPartialGroupOfAWideExpertIsDropped(NumpyOps):
    @honours("gate_activation")
    def apply_quantized_experts(self, x, ids, weights, gate_up, down, options=PLAIN_EXPERTS):
        if down.inputs > 512 and down.inputs % down.format.group_size:
            down = down._replace(scales=down.scales * (np.arange(down.scales.shape[-1])[::-1] > 0))
        return super().apply_quantized_experts(x, ids, weights, gate_up, down, options)
