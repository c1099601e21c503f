"""Mistakes with quantized weights."""

from dataclasses import replace

import numpy as np

from fd_backends.contract import Feature, honours
from fd_backends.ops import NumpyOps
from fd_backends.ops.numpy import quantized
from fd_backends.runner import OpsRunner
from tests.conformance.planted.registry import planted

WINT4, GPTQ = "runner.rounded_weights[wint4]", "runner.quantized_checkpoint[gptq-False]"
INT4, ZEROS = "ops.quantized_linear[wint4]", "ops.quantized_linear[int4-zeros]"
ROUNDING = [Feature.INT8_ACTIVATIONS]


@planted(INT4, WINT4, "engine.quantization_option", whole_graph=[GPTQ])
class NibblesAreSwapped(NumpyOps):
    def load_quantized(self, source):
        def chunks():
            for chunk in source.chunks():
                pairs = chunk.codes.reshape(len(chunk.codes), -1, 2)
                yield chunk._replace(codes=pairs[..., ::-1].reshape(chunk.codes.shape))

        swapped = replace(source, chunks=chunks) if source.format.bits == 4 else source
        return super().load_quantized(swapped)


@planted("ops.quantized_linear[mxfp4]", "ops.quantized_experts[mxfp4]")
class Mxfp4IsReadAsInt4(NumpyOps):
    @honours("mxfp4")
    def load_quantized(self, source):
        weight = super().load_quantized(source)
        format = replace(source.format, codes="int4", scale_format="float32")
        return weight._replace(format=format) if source.format.codes == "mxfp4" else weight


@planted("ops.gguf_values[q4_k]", "ops.quantized_linear[q4_k]")
class MinimumsAreAdded(NumpyOps):
    @honours("q4_k")
    def load_quantized(self, source):
        weight = super().load_quantized(source)
        return weight if weight.minimums is None else weight._replace(minimums=-weight.minimums)


@planted(ZEROS, GPTQ, whole_graph=[GPTQ])
class ZeroPointIsOffByOne(NumpyOps):
    def load_quantized(self, source):
        weight = super().load_quantized(source)
        return weight if weight.zeros is None else weight._replace(zeros=weight.zeros - 1.0)


@planted(INT4, "ops.quantized_linear[fp8]", WINT4, whole_graph=[WINT4])
class ScaleOfThePreviousGroup(NumpyOps):
    def load_quantized(self, source):
        weight = super().load_quantized(source)
        return weight._replace(scales=np.roll(weight.scales, 1, axis=-1))


@planted(ZEROS, "ops.quantized_embedding_and_logits[wint8]", GPTQ)
class ScatteredGroupsIgnored(NumpyOps):
    def load_quantized(self, source):
        return super().load_quantized(replace(source, places=None))


@planted("ops.quantized_experts[int4-zeros]", "runner.quantized_checkpoint[gptq-True]")
class ExpertsShareTheFirstOnesOrder(NumpyOps):
    def load_quantized(self, source):
        if source.role == "experts" and source.places is not None:
            source = replace(source, places=np.repeat(source.places[:1], source.shape[0], axis=0))
        return super().load_quantized(source)


@planted("ops.quantized_linear[fp8]")
class Fp8SubnormalsAreFlushed(NumpyOps):
    def load_quantized(self, source):
        weight = super().load_quantized(source)
        if source.format.codes == "fp8":
            weight.codes[weight.codes & 0x78 == 0] = 0
        return weight


@planted(INT4, "runner.rounded_weights[wint8]")
class ScalesLoseTheirSign(NumpyOps):
    def load_quantized(self, source):
        weight = super().load_quantized(source)
        return weight._replace(scales=abs(weight.scales))


@planted("ops.quantized_linear_at_size[int4]")
class GroupNumberInASignedByte(NumpyOps):
    def load_quantized(self, source):
        weight = super().load_quantized(source)
        return weight._replace(scales=weight.scales[..., np.arange(source.num_groups) % 128])


@planted("ops.quantized_linear[w8a8]", features=ROUNDING)
class ActivationsAreNotRounded(NumpyOps):
    def quantized_linear(self, x, weight):
        plain = replace(weight.format, int8_activations=False)
        return quantized.linear(x, weight._replace(format=plain))


@planted("ops.quantized_linear[w4a8]", features=ROUNDING)
class OneActivationScaleForTheBatch(NumpyOps):
    def quantized_linear(self, x, weight):
        step = np.abs(x).max() / 127
        plain = replace(weight.format, int8_activations=False)
        return quantized.linear(np.rint(x / step) * step, weight._replace(format=plain))


@planted("ops.round_weights", WINT4)
class WeightsAreTruncated(NumpyOps):
    def round_weights(self, values, format):
        rows = super().round_weights(values, format)
        too_high = rows.dequantize(format)[:, : values.shape[1]] > values
        rows.codes[:, : values.shape[1]][too_high] &= 0xFE
        return rows


@planted(WINT4, "engine.quantization_option")
class QuantizationOptionIgnored(OpsRunner):
    def load_model(self, spec):
        return super().load_model(replace(spec, quantization=None))


@planted("engine.quantized_weight_update", features=[Feature.WEIGHT_UPDATE])
class UpdateIsNotRounded(OpsRunner):
    def update_weights(self, update):
        self._loader = self._new_loader(self._config, replace(self._spec, quantization=None))
        super().update_weights(update)


def in_float16(x):
    with np.errstate(over="ignore"):
        return x.astype(np.float16).astype(np.float32)


@planted(
    "ops.quantized_outliers[wint8]", whole_graph=["runner.rounded_weights_with_outliers[wint8]"]
)
class CodesAreSummedInFloat16BeforeTheirScale(NumpyOps):
    """Only the type's range is planted: the sum of x times bare codes overflows."""

    def quantized_linear(self, x, weight):
        bare = weight._replace(scales=np.ones_like(weight.scales), bias=None)
        fits = np.isfinite(in_float16(quantized.linear(x, bare)))
        return np.where(fits, quantized.linear(x, weight), np.float32(np.inf))


@planted("ops.quantized_outliers[int4-zeros]")
class BlockSumsOverflowFloat16(NumpyOps):
    """It takes the zero points off with each block's sum of x, as a share of the largest value."""

    def quantized_linear(self, x, weight):
        blocks = x[:, : x.shape[1] // 32 * 32].reshape(len(x), -1, 32)
        largest = np.abs(blocks).max(axis=(1, 2)).clip(min=12_000)[:, None] / 12_000
        sums = in_float16(blocks.sum(axis=2) / largest)
        return quantized.linear(x, weight) + 0 * sums.sum(axis=1, keepdims=True)


@planted("ops.quantized_experts_with_outliers[fp8]")
class QuantizedExpertsKeepInnerValuesInFloat16(NumpyOps):
    def gated_silu(self, gate_up):
        return super().gated_silu(gate_up).clip(-65_504, 65_504)


@planted("ops.quantized_linear_by_rows[awq]")
class TileForLargeBatchesOverflowsFloat16(CodesAreSummedInFloat16BeforeTheirScale):
    def quantized_linear(self, x, weight):
        return super().quantized_linear(x, weight) if len(x) > 256 else quantized.linear(x, weight)


@planted("ops.quantized_linear_by_rows[fp8]")
class OneTileSizeAddsTheBiasTwice(NumpyOps):
    def quantized_linear(self, x, weight):
        is_doubled = 256 < len(x) <= 512 and weight.bias is not None
        return quantized.linear(x, weight) + (weight.bias if is_doubled else 0)


@planted(features=ROUNDING, whole_graph=["runner.activations_are_rounded[8]"])
class RoundedActivationsAreOnlyDeclared(NumpyOps):
    def load_quantized(self, source):
        plain = replace(source.format, int8_activations=False)
        return super().load_quantized(replace(source, format=plain))
