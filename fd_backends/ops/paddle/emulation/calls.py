"""Stand-ins for the chips' attention kernels and special products, which Paddle's CPU lacks.

Each refuses what its kernel's source requires or silently assumes, and computes the result in
NumPy. Unlike the kernels they also take float32, the one type that an emulation computes in.
"""

from __future__ import annotations

import itertools
from typing import Any, Final

import numpy as np
import paddle
from numpy.typing import NDArray

from fd_backends.contract import Tensor
from fd_backends.ops.paddle.emulation import attention, weight_only
from fd_backends.ops.paddle.emulation.tensors import like, require, to_host
from fd_backends.ops.paddle.fused.calls import ChipCalls
from fd_backends.ops.paddle.fused.weight_only.kernel import WeightOnlyKernel

_SHARED_MEMORY: Final = 99 << 10  # The least that a supported NVIDIA card gives one thread block.
_WITHOUT_ASKING: Final = 48 << 10  # The shared memory that a launch gets unless it asks for more.


def _integers(tensor: Tensor, name: str) -> NDArray[Any]:
    require(tensor.dtype == paddle.int32, f"{name} is int32")
    return to_host(tensor)


def _require_flash_heads(heads: int, kv_heads: int, dim: int) -> None:
    """Check FlashAttention 2's limits on heads. No wrapper in Paddle pads a head for it."""
    require(dim % 8 == 0 and dim <= 256, "a head is a multiple of 8, up to 256")
    require(heads % kv_heads == 0, "heads are grouped evenly")


def _blocks(cache: NDArray[Any], table: NDArray[Any], length: int, block_size: int) -> NDArray[Any]:
    """The blocks that hold a sequence."""
    used = table[: -(-length // block_size)]
    require(len(used) * block_size >= length, "a block table covers its sequence")
    require(used.min() >= 0 and used.max() < cache.shape[0], "a table names blocks of the cache")
    return np.take(cache, used, axis=0)


class EmulatedCalls(ChipCalls):
    """Computes the attention kernels' results in NumPy, and checks their arguments.

    `ignores_scale` and `aligns_at_end` are the ways in which flash attention's builds differ.
    """

    def __init__(
        self,
        *,
        ignores_scale: bool = False,
        aligns_at_end: bool = True,
        weight_only: WeightOnlyKernel | None = None,
    ) -> None:
        self.weight_only = weight_only
        self.ignores_scale = ignores_scale
        self.aligns_at_end = aligns_at_end

    def flash_attn_unpadded(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        scale: float,
        *,
        causal: bool,
        training: bool,
    ) -> Any:
        """Follow Paddle's `flash_attn_kernel.cu` in `phi/kernels/gpu`, and its `.cc` in `xpu`.

        MetaX's is `flash_attn_kernel.cu` in PaddleCustomDevice. Its library and XPU's are closed,
        and are taken to round as FlashAttention 2 does.
        """
        (_, heads, dim), (_, kv_heads, _) = query.shape, key.shape
        starts, key_starts = (
            _integers(cu_seqlens_q, "a length"),
            _integers(cu_seqlens_k, "a length"),
        )
        require(query.dtype == key.dtype == value.dtype, "q, k and v have one type")
        require(key.shape == value.shape and key.shape[2] == dim, "k and v have q's head size")
        _require_flash_heads(heads, kv_heads, dim)
        require(not training, "only inference is emulated")
        require(starts[0] == key_starts[0] == 0, "the cumulative lengths start at 0")
        require(starts[-1] == query.shape[0] and key_starts[-1] <= key.shape[0], "rows exist")
        require(type(max_seqlen_q) is type(max_seqlen_k) is int, "the maximum lengths are ints")
        require(0 < np.diff(starts).min() <= np.diff(starts).max() <= max_seqlen_q, "max_seqlen_q")
        require(
            0 < np.diff(key_starts).min() <= np.diff(key_starts).max() <= max_seqlen_k,
            "max_seqlen_k",
        )
        queries, keys, values, out = to_host(query), to_host(key), to_host(value), []
        scale = dim**-0.5 if self.ignores_scale else scale
        for (first, end), (start, stop) in zip(
            itertools.pairwise(starts), itertools.pairwise(key_starts), strict=True
        ):
            before = (stop - start - (end - first)) * self.aligns_at_end if causal else stop
            out.append(
                attention.as_flash(
                    queries[first:end], keys[start:stop], values[start:stop], scale, before
                )
            )
        return like(query, np.concatenate(out)), None

    def flash_attn_kvcache(self, *args: Any) -> Any:
        """Follow the custom op in `flash_attn_kernel.cu` of PaddleCustomDevice's `metax_gpu`.

        It hands each tensor's address to a closed library, and `flash_attn_utils.h` fixes the
        scale. That library is taken to have FlashAttention 2's limits, with blocks of 64.
        """
        query, key_cache, value_cache, key, value, lengths, cos, sin, batch, tables = args[:10]
        _causal, _interleaved, splits, dropout, return_softmax = args[10:]
        (rows, count, heads, dim), (_, block_size, kv_heads, _) = query.shape, key_cache.shape
        require(all(x is None for x in (key, value, cos, sin, batch)), "only reading is emulated")
        require(count == 1, "q is [B, 1, heads, dim]")
        _require_flash_heads(heads, kv_heads, dim)
        require(
            all(x.place._equals(query.place) for x in (key_cache, value_cache, lengths, tables)),
            "all are on q's device",
        )
        require(
            [type(x) for x in args[10:]] == [bool, bool, int, float, bool],
            "the attributes have their declared types",
        )
        require(key_cache.shape == value_cache.shape, "the two caches have one shape")
        require(
            (block_size, key_cache.shape[3]) == (64, dim), "a cache is [blocks, 64, heads, dim]"
        )
        require(query.dtype == key_cache.dtype == value_cache.dtype, "all have one type")
        require(lengths.shape == [rows] and tables.shape[0] == rows, "one length and table a row")
        require((splits, dropout, return_softmax) == (1, 0.0, False), "plain inference")
        out, caches = [], (to_host(key_cache), to_host(value_cache))
        for one, length, table in zip(
            to_host(query),
            _integers(lengths, "seqlens_k"),
            _integers(tables, "a table"),
            strict=True,
        ):
            keys, values = (
                _blocks(cache, table, length, block_size).reshape(-1, kv_heads, dim)[:length]
                for cache in caches
            )
            out.append(attention.as_flash(one, keys, values, dim**-0.5, length))
        return like(query, np.stack(out)), None

    def block_multihead_attention(
        self,
        qkv: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        seq_lens_encoder: Tensor,
        seq_lens_decoder: Tensor,
        seq_lens_this_time: Tensor,
        padding_offsets: Tensor,
        cum_offsets: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        block_tables: Tensor,
        *,
        max_enc_len_this_time: Tensor,
        max_dec_len_this_time: Tensor,
        max_seq_len: int,
        block_size: int,
    ) -> Any:
        """Follow Paddle's `phi/kernels/fusion/gpu/block_attn.h`, NVIDIA's paged attention.

        It writes each row's key and value itself, and skips a row that has no earlier key.
        """
        (rows, width), (_, kv_heads, size, dim) = qkv.shape, key_cache.shape
        positions, tables = (
            _integers(seq_lens_decoder, "a length"),
            _integers(block_tables, "a table"),
        )
        maxima = max_enc_len_this_time, max_dec_len_this_time
        require(all(x.place.is_cpu_place() for x in maxima), "the maximum lengths are on the host")
        max_prefilled, longest = (_integers(x, "a maximum length").item() for x in maxima)
        require(not max_prefilled and not seq_lens_encoder.numpy().any(), "its prefill is not used")
        require(longest > 0 and longest >= positions.max(), "max_dec_len_this_time is a bound")
        dynamic = 16 * (-(-(longest + 1) // 4) + -(-tables.shape[1] // 4))
        room = _SHARED_MEMORY if dynamic > _WITHOUT_ASKING else _WITHOUT_ASKING
        require(
            dynamic + 64 + 2 * dim <= room, "the scores and the static arrays fit shared memory"
        )
        require(
            dim in (32, 64, 128) and size == block_size in (32, 64, 128), "head and block sizes"
        )
        require(key_cache.shape == value_cache.shape and key_cache.size < 2**31, "int32 offsets")
        require(qkv.dtype == key_cache.dtype == value_cache.dtype, "all have one type")
        require((width // dim) % kv_heads == 0, "heads are grouped evenly")
        require(len(positions) == len(tables) == rows, "one length and table a row")
        require((_integers(seq_lens_this_time, "a length") == 1).all(), "one row a sequence")
        for offsets in (padding_offsets, cum_offsets):
            places = np.arange(rows) * max_seq_len - _integers(offsets, "an offset")
            require((places == np.arange(rows)).all(), "the offsets lead to each sequence's row")
        require(cu_seqlens_q.shape == cu_seqlens_k.shape == [rows + 1], "cumulative lengths")
        heads, caches = (
            to_host(qkv).reshape(rows, -1, dim),
            (to_host(key_cache), to_host(value_cache)),
        )
        out = np.full((rows, heads.shape[1] - 2 * kv_heads, dim), np.nan)
        for row in np.flatnonzero(positions):
            query, *fresh = np.split(heads[row], [-2 * kv_heads, -kv_heads])
            length, cached = positions[row].item() + 1, []
            block, offset = int(tables[row, (length - 1) // size]), (length - 1) % size
            for cache, new in zip(caches, fresh, strict=True):
                cache[block, :, offset] = new
                blocks = _blocks(cache, tables[row], length, size).swapaxes(1, 2)
                cached.append(blocks.reshape(-1, kv_heads, dim)[:length])
            out[row] = attention.as_block_attention(query, cached[0], cached[1])
        return like(qkv, out.reshape(rows, -1)), qkv, key_cache, value_cache

    def batched_gemm(self, lhs: Tensor, rhs: Tensor, batch_sizes: Any, trans_rhs: bool) -> Tensor:
        """Follow `batched_gemm_xpu_utils.h` in Paddle's `phi/kernels/legacy/xpu`, and its GPU twin.

        Both call a library's product for each group, which sums in float32.
        """
        require(lhs.dtype == rhs.dtype != paddle.float16, "both are bfloat16, or both float32")
        rows, matrices = to_host(lhs).astype(np.float32), to_host(rhs)
        require(isinstance(batch_sizes, list), "the groups' sizes are a list on the host")
        require(len(batch_sizes) == len(matrices), "each matrix has a group")
        require(min(batch_sizes) >= 0 and sum(batch_sizes) == len(rows), "groups hold all rows")
        groups = np.split(rows, np.cumsum(batch_sizes[:-1], dtype=int))
        pairs = zip(groups, matrices.swapaxes(1, 2) if trans_rhs else matrices, strict=True)
        return like(lhs, np.concatenate([own @ matrix.astype(np.float32) for own, matrix in pairs]))

    def weight_only_linear(
        self,
        x: Tensor,
        weight: Tensor,
        *,
        weight_scale: Tensor,
        weight_dtype: str,
        arch: int | None,
        group_size: int,
    ) -> Tensor:
        """Emulate the chip that the description resembles: NVIDIA, XPU or else MetaX."""
        assert self.weight_only is not None
        call = weight_only.Call(x, weight, weight_scale, weight_dtype, arch, group_size)
        if self.weight_only.layout == "cutlass":
            return weight_only.on_nvidia(call)
        return (weight_only.on_xpu if self.weight_only.float32_scales else weight_only.on_metax)(
            call
        )
