"""16-bit backends that sum in their own type. Most of their errors are small, one by one."""

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np

from fd_backends.ops import NumpyOps
from tests.conformance.planted.registry import planted


class Correct16Bits(NumpyOps):
    """It sums in float32, and rounds each result."""

    dtype = "float16"

    def rounded(self, x):
        return x.astype(self.dtype).astype(np.float32)

    def load_weight(self, source):
        weight = super().load_weight(source)
        return weight._replace(values=self.rounded(weight.values))

    def cache_block_bytes(self, shape):
        return super().cache_block_bytes(shape) // 2

    def linear(self, x, weight):
        return self.rounded(super().linear(x, weight))

    def add_rms_norm(self, x, residual, weight, eps):
        return tuple(map(self.rounded, super().add_rms_norm(x, residual, weight, eps)))

    def gated_silu(self, gate_up):
        return self.rounded(super().gated_silu(gate_up))

    def rope(self, qkv, angles, options):
        return self.rounded(super().rope(qkv, angles, options))

    def attention(self, qkv, cache, plan, options):
        return self.rounded(super().attention(qkv, cache, plan, options))


@planted("ops.real_widths", whole_graph=["runner.long_sums"])
class TilesAreAddedInFloat16(Correct16Bits):
    def linear(self, x, weight):
        out = 0 if weight.bias is None else weight.bias
        for at in range(0, x.shape[1], 128):
            out = self.rounded(out + x[:, at : at + 128] @ weight.values[:, at : at + 128].T)
        return out


@planted("ops.real_widths", whole_graph=["runner.long_sums"])
class TilesAreAddedInBfloat16(TilesAreAddedInFloat16):
    dtype = "bfloat16"


@planted("ops.long_context", whole_graph=["runner.long_context"])
class DecodeAccumulatesInBfloat16(Correct16Bits):
    """Each block's share is summed in float32, and added to a running sum in bfloat16."""

    dtype = "bfloat16"

    def attention(self, qkv, cache, plan, options):
        out = super().attention(qkv, cache, plan, options)
        group, heads = options.num_heads // options.num_kv_heads, options.num_heads
        for row, table in enumerate(plan.block_tables if len(qkv) == len(plan.seq_lens) else ()):
            seen = np.concatenate(cache[table])[: plan.seq_lens[row]]
            keys, values = np.split(seen.repeat(group, axis=1), 2, axis=1)
            scores = (keys * qkv[row].reshape(-1, options.head_dim)[:heads]).sum(2) * options.scale
            weights = np.exp(scores - scores.max(0))[:, :, None]
            terms = np.concatenate([weights * values, weights], axis=2)
            total = 0
            for part in np.add.reduceat(terms, range(0, len(terms), 16)):
                total = self.rounded(total + part)
            out[row] = self.rounded(total[:, :-1] / total[:, -1:]).ravel()
        return out


@planted("ops.real_widths", whole_graph=["runner.real_widths"])
class NormSumsInBfloat16(Correct16Bits):
    dtype = "bfloat16"

    def add_rms_norm(self, x, residual, weight, eps):
        total, squares = x if residual is None else self.rounded(x + residual), 0
        for at in range(0, x.shape[1], 8):
            squares = self.rounded(squares + np.square(total[:, at : at + 8]).sum(1, keepdims=True))
        return self.rounded(total / np.sqrt(squares / x.shape[1] + eps) * weight.values), total


@planted("ops.outliers", whole_graph=["runner.outliers"])
class Bfloat16GoesThroughFloat16(Correct16Bits):
    dtype = "bfloat16"

    def linear(self, x, weight):
        return super().linear(x.clip(-65_504, 65_504), weight).clip(-65_504, 65_504)
