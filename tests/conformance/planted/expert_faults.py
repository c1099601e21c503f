"""Mistakes in routing, and in running experts."""

from dataclasses import replace

import numpy as np

from fd_backends.contract import PLAIN_EXPERTS, honours
from fd_backends.ops import NumpyOps
from fd_backends.ops.numpy import experts
from tests.conformance.planted.registry import planted

ERNIE, GLM = "runner.moe_family[ernie4.5-moe]", "runner.moe_family[glm4.5]"
GPT_OSS = "runner.moe_family[gpt-oss]"
QWEN2, QWEN3 = "runner.moe_family[qwen2-moe]", "runner.moe_family[qwen3-moe]"


@planted("ops.select_experts[ERNIE]", "ops.select_experts[GLM]", ERNIE, whole_graph=[GLM])
class CorrectionBiasLeaksIntoTheWeights(NumpyOps):
    def select_experts(self, x, router, options):
        ids, _ = super().select_experts(x, router, options)
        scores = experts.scores_of(x @ router.values.T, options)
        return ids, experts.weights_of(
            scores + (0 if router.bias is None else router.bias), ids, options
        )


@planted("ops.select_experts[Mixtral]", QWEN3, whole_graph=["runner.moe_family[mixtral]"])
class WeightsAreNotRenormalised(NumpyOps):
    def select_experts(self, x, router, options):
        return super().select_experts(x, router, replace(options, renormalize=False))


@planted("ops.select_experts[Qwen2]", QWEN2)
class WeightsAreAlwaysRenormalised(NumpyOps):
    def select_experts(self, x, router, options):
        return super().select_experts(x, router, replace(options, renormalize=True))


@planted("ops.select_experts[DeepSeek]", GLM)
class ExpertGroupsIgnored(NumpyOps):
    def select_experts(self, x, router, options):
        return super().select_experts(x, router, replace(options, num_groups=1, top_groups=1))


@planted("ops.select_experts[Mixtral]")
class RouterLogitsInBfloat16(NumpyOps):
    def select_experts(self, x, router, options):
        logits = (x @ router.values.T).astype("bfloat16").astype(np.float32)
        return experts.select(logits, router.bias, options)


@planted("ops.select_experts_at_extremes")
class RouterTiesGoToTheHighestId(NumpyOps):
    def select_experts(self, x, router, options):
        ids, weights = experts.select((x @ router.values.T)[:, ::-1], None, options)
        return len(router.values) - 1 - ids, weights


@planted("ops.option[bias_on_logits]")
class RouterBiasTakenForACorrectionBias(NumpyOps):
    @honours("bias_on_logits")
    def select_experts(self, x, router, options):
        return super().select_experts(x, router, replace(options, bias_on_logits=False))


@planted("ops.option[groups_by_best]")
class GroupsAlwaysRankedByTwoExperts(NumpyOps):
    @honours("groups_by_best")
    def select_experts(self, x, router, options):
        return super().select_experts(x, router, replace(options, groups_by_best=False))


@planted("ops.option[expert_scales]")
class ExpertScalesTakenByPlaceAndNotById(NumpyOps):
    @honours("expert_scales")
    def select_experts(self, x, router, options):
        ids, weights = super().select_experts(x, router, replace(options, expert_scales=None))
        scales = options.expert_scales
        return ids, weights * scales.values[: options.top_k] if scales else weights


@planted("ops.option[gate_activation]")
class GeluExpertsUseSilu(NumpyOps):
    @honours("gate_activation")
    def apply_experts(self, x, ids, weights, gate_up, down, options=PLAIN_EXPERTS):
        return super().apply_experts(x, ids, weights, gate_up, down)


@planted("ops.option[clamped_swiglu]", "ops.experts_with_biases_and_a_clamp", GPT_OSS)
class GateClampedFromBelowToo(NumpyOps):
    def _gated(self, gate_up, options):
        if clamp := options.clamped_swiglu:
            gate_up = gate_up.clip(-clamp.limit)
        return super()._gated(gate_up, options)


@planted("ops.option[expert_bias]")
class DownBiasAddedAfterTheRoutersWeight(NumpyOps):
    @honours("expert_bias")
    def apply_experts(self, x, ids, weights, gate_up, down, options=PLAIN_EXPERTS):
        out = super().apply_experts(x, ids, weights, gate_up, down._replace(bias=None), options)
        return out if down.bias is None else out + down.bias[ids].sum(axis=1)


@planted("ops.uneven_experts")
class ExpertIdsInOneByte(NumpyOps):
    def apply_experts(self, x, ids, weights, gate_up, down):
        return super().apply_experts(x, ids.astype(np.uint8), weights, gate_up, down)


@planted("ops.add_weighted", ERNIE, whole_graph=[QWEN2])
class SharedExpertDropped(NumpyOps):
    def add_weighted(self, x, y, weights):
        return x.copy()


@planted("ops.add_weighted", QWEN2)
class SharedExpertsGateIgnored(NumpyOps):
    def add_weighted(self, x, y, weights):
        return x + y


@planted("ops.uneven_experts", "runner.many_experts", whole_graph=["runner.many_experts"])
class TokensAreDroppedPastACapacity(NumpyOps):
    """An expert takes at most eight times its even share of the rows, as in some training."""

    def apply_experts(self, x, ids, weights, gate_up, down):
        is_own = ids.reshape(-1, 1) == np.arange(len(down.values))
        place = (is_own.cumsum(0) * is_own).max(1).reshape(ids.shape)
        kept = place <= max(16, 8 * ids.size // len(down.values))
        return super().apply_experts(x, ids, weights * kept, gate_up, down)


@planted("ops.uneven_experts")
class EveryExpertIsComputed(NumpyOps):
    def apply_experts(self, x, ids, weights, gate_up, down):
        dense = np.zeros((len(x), len(down.values)), np.float32)
        np.put_along_axis(dense, ids, weights, 1)
        return super().apply_experts(x, np.indices(dense.shape)[1], dense, gate_up, down)


@planted("ops.join_columns", QWEN3, "engine.routed_experts")
class RoutedLayersAreReversed(NumpyOps):
    def join_columns(self, parts):
        return super().join_columns(parts[::-1])


@planted("ops.scale_activations", "runner.family[granite]", "runner.moe_family[granite-moe]")
class MultipliersIgnored(NumpyOps):
    def scale_activations(self, x, factor):
        return x.copy()
