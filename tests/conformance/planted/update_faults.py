"""Mistakes that show only where a kind of weight meets an update or a sleep."""

import weakref
from dataclasses import replace

import numpy as np

from fd_backends.contract import Feature
from fd_backends.ops import NumpyOps
from tests.conformance.planted.registry import planted

UPDATES = [Feature.WEIGHT_UPDATE]


def in_kind(*kinds, also=()):
    return planted(
        *(f"engine.updates_and_sleep[{kind}]" for kind in kinds), *also, features=UPDATES
    )


@in_kind("llama3", "qwen2")
class BiasStaysOnTheHost(NumpyOps):
    def move_weight(self, weight, *, to_host):
        return weight._replace(bias=None) if hasattr(weight, "values") else weight

    def move_expert_weight(self, weight, *, to_host):
        return weight


@in_kind("glm4.5", "ernie4.5-moe")
class CorrectionBiasIsLostInSleep(NumpyOps):
    def move_expert_weight(self, weight, *, to_host):
        return weight._replace(bias=None)


@in_kind("mixtral")
class ExpertsAreRepackedAgainOnWaking(NumpyOps):
    def move_expert_weight(self, weight, *, to_host):
        if to_host or weight.values.ndim < 3:
            return weight
        return weight._replace(values=weight.values.mT.reshape(weight.values.shape))


@in_kind("gptq", "gptq-experts", also=["ops.quantized_weights_move[int4-zeros]"])
class PermutationIsLostInSleep(NumpyOps):
    def move_quantized_weight(self, weight, *, to_host):
        if weight.places is None:
            return weight
        return weight._replace(places=np.sort(weight.places))


@in_kind("wint4", "fp8", also=["ops.quantized_weights_move[wint8]"])
class QuantizedBiasIsLostInSleep(NumpyOps):
    def move_quantized_weight(self, weight, *, to_host):
        return weight._replace(bias=None)


@in_kind("fp8-experts", also=["ops.quantized_weights_move[fp8]"])
class ScalesComeBackInBfloat16(NumpyOps):
    def move_quantized_weight(self, weight, *, to_host):
        return weight._replace(scales=weight.scales.astype("bfloat16").astype(weight.scales.dtype))


@in_kind("gemma3")
class ParameterGetsItsOffsetAgainOnWaking(NumpyOps):
    def move_parameter(self, weight, *, to_host):
        return weight if to_host else weight._replace(values=weight.values + 1)


class KeptByName(NumpyOps):
    def __init__(self):
        super().__init__()
        self.kept = {}


@in_kind("gptq", "gptq-experts")
class PermutationOutlivesAnUpdate(KeptByName):
    def load_quantized(self, source):
        places = self.kept.setdefault(source.name, source.places)
        return super().load_quantized(replace(source, places=places))


@in_kind("gptq")
class ZeroPointsOutliveAnUpdate(KeptByName):
    def load_quantized(self, source):
        weight = super().load_quantized(source)
        return weight._replace(zeros=self.kept.setdefault(source.name, weight.zeros))


@in_kind("glm4.5", "wint4-experts")
class CorrectionBiasOutlivesAnUpdate(KeptByName):
    def load_router(self, source):
        bias = self.kept.setdefault(source.name, source.bias)
        return super().load_router(replace(source, bias=bias))


@in_kind("qwen2")
class CopyOfATiedHeadOutlivesAnUpdate(KeptByName):
    def load_weight(self, source):
        weight = super().load_weight(source)
        if source.role == "tied_embedding":
            self.kept.setdefault("head", weight)
        return weight

    def logits(self, x, weight):
        return super().logits(x, self.kept.get("head", weight))


@in_kind("qwen3")
class RopeTableIsDiscardedWithTheWeights(NumpyOps):
    """Frequencies that were uploaded before the weights were dropped are gone, and stay in use."""

    loaded, is_lost = None, False

    def load_weight(self, source):
        weight = super().load_weight(source)
        self.loaded = weakref.ref(weight.values)
        return weight

    def release_memory(self):
        self.is_lost |= bool(self.loaded) and self.loaded() is None

    def rope_angles(self, positions, frequencies, scale):
        return super().rope_angles(positions, frequencies * (not self.is_lost), scale)


@planted("engine.updates_and_sleep_at_size", features=UPDATES)
class OnlyTheFirst16MibOfAWeightComeBack(NumpyOps):
    def move_weight(self, weight, *, to_host):
        values = weight.values.copy()
        values.reshape(-1)[(16 << 20) // values.itemsize :] = 0
        return weight._replace(values=values)


def suits_a_kernel(source):
    sides_fit = not any(side % 128 for side in source.shape[-2:])
    return sides_fit and source.places is None and source.format.group_size == 128


@in_kind("aligned-gptq", "aligned-gptq-experts")
class KernelsZeroPointsOutliveAnUpdate(KeptByName):
    def load_quantized(self, source):
        weight = super().load_quantized(source)
        if not (source.name and suits_a_kernel(source)):
            return weight
        return weight._replace(zeros=self.kept.setdefault(source.name, weight.zeros))


@in_kind("aligned-fp8", "aligned-fp8-experts")
class KernelsBlockScalesOutliveAnUpdate(KeptByName):
    def load_quantized(self, source):
        weight = super().load_quantized(source)
        if not (source.name and suits_a_kernel(source) and source.format.codes == "fp8"):
            return weight
        return weight._replace(scales=self.kept.setdefault(source.name, weight.scales))


@in_kind("llama3")
class SecondSleepTrustsAFreedCopy(NumpyOps):
    """Waking frees a weight's copy on the host, and leaves it marked as having one."""

    class Woken(np.ndarray):
        pass

    def move_weight(self, weight, *, to_host):
        if not to_host:
            return weight._replace(values=weight.values.view(self.Woken))
        is_marked = isinstance(weight.values, self.Woken)
        return weight._replace(values=np.asarray(weight.values) * (not is_marked))


@planted("engine.updates_and_sleep_in_a_long_context", features=UPDATES)
class GrownRopeTableIsRebuiltAtItsFirstSize(RopeTableIsDiscardedWithTheWeights):
    def rope_angles(self, positions, frequencies, scale):
        positions = positions % 512 if self.is_lost else positions
        return NumpyOps.rope_angles(self, positions, frequencies, scale)
