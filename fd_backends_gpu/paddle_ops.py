"""What is particular to NVIDIA on Paddle."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import paddle

from fd_backends.contract import (
    PLAIN_EXPERTS,
    AttentionOptions,
    ExpertOptions,
    Ints,
    RunnerOptions,
    Tensor,
    Weight,
    honours,
)
from fd_backends.kernels import Limits, LowerPrecision, kernel, kernels_of
from fd_backends.ops import (
    FlashPaddleOps,
    Heads,
    SplitCache,
    StepPart,
    WeightOnlyKernel,
    paddle_host_tensor,
)

# A row's scores lie in shared memory, 4 bytes a position, and some cards have only 99 KiB of it.
_PAGED_LIMITS = Limits(
    dtypes=("bfloat16", "float16"),
    block_sizes=(64, 32, 128),
    head_dims=(128, 64, 32),
    max_context=16_384,
    sliding_window=False,
)
# With the rounding of its source, long contexts reach twice the usual limit.
_PAGED_PRECISION = LowerPrecision("it multiplies and sums queries and keys in 16 bits", factor=3)
_WORKSPACE_BYTES = 100 << 20  # Each call of `weight_only_linear` allocates that for CUTLASS.


def _paged_arrays(part: StepPart) -> list[Ints]:
    """The kernel's arguments from `seq_lens_encoder` to `block_tables`, for decoding only."""
    positions, rows = part.layout.positions[:, None], len(part.layout.positions)
    starts = np.arange(rows + 1, dtype=np.int32)
    padding = starts[:-1] * (part.facts.longest - 1)  # What padding each row to that length adds.
    lengths = np.zeros_like(positions), positions, np.ones_like(positions)
    return [*lengths, padding, padding, starts, starts, part.block_tables()]


def _longest_on_host(part: StepPart) -> list[Tensor]:
    """The longest prefill and decode. Without them the kernel would wait for the device."""
    # The kernel sizes its shared memory by the second, and fails just below 48 KiB, where it
    # forgets its static arrays. No power of two comes near that.
    lengths = np.array([[0], [1 << (part.facts.longest - 1).bit_length()]], np.int32)
    return [paddle_host_tensor(length) for length in lengths]


class CudaPaddleOps(FlashPaddleOps):
    """The ops of the `gpu-paddle` backend, which decode with Paddle's paged CUDA kernel."""

    heads_first = True
    prefers_gather = True
    # The kernel reads `arch` only to choose its path. With 70 it always runs CUTLASS for the real
    # card, and never its path for up to three rows, which sums in 16 bits. On a card for which the
    # build lacks that product, it raises in each mode's trial, and the weights stay packed.
    weight_only = WeightOnlyKernel(group_sizes=(0, 128, 64), layout="cutlass", archs=(70, None))

    def __init__(self, device: str, options: RunnerOptions, *, emulated: bool = False) -> None:
        if options.dtype == "float32":  # Products would otherwise round to TF32.
            paddle.base.core.set_cublas_switch(False)
        super().__init__(device, options.dtype, graphs=not options.enforce_eager, emulated=emulated)

    @kernel("block_multihead_attention", _PAGED_LIMITS, op="attention", precision=_PAGED_PRECISION)
    def attend_decode(
        self, heads: Heads, cache: SplitCache, part: StepPart, options: AttentionOptions
    ) -> Tensor:
        """Attend to the decoding rows with Paddle's paged kernel.

        The kernel's own prefill ignores a cached prefix, so it is never used.
        """
        if cache.keys.size >= 2**31:  # The kernel computes its offsets in int32.
            return NotImplemented
        queries = self.with_scale(heads.queries, options)
        prefill, decode = part.kept(_longest_on_host, lambda: _longest_on_host(part))
        return self.calls.block_multihead_attention(
            paddle.concat([queries, heads.keys, heads.values], axis=1).flatten(1),
            *cache.paged(),
            *part.uploaded(_paged_arrays),
            max_enc_len_this_time=prefill,
            max_dec_len_this_time=decode,
            max_seq_len=part.facts.longest,
            block_size=part.facts.shape.block_size,
        )[0]

    @kernel("batched_gemm", Limits(dtypes=("bfloat16",)), optional=True)
    @honours("gate_activation", "clamped_swiglu", "expert_bias")
    def apply_experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Weight,
        down: Weight,
        options: ExpertOptions = PLAIN_EXPERTS,
    ) -> Tensor:
        return self.apply_grouped_experts(x, ids, weights, gate_up, down, options)

    def peak_memory(self, run: Callable[[], object]) -> int | None:
        """The step shows one workspace of the quantized kernel. The graphs' pool holds another."""
        table = kernels_of(self)

        def products() -> int:
            return sum(one.calls for one in table.usage_so_far() if one.op == "quantized_linear")

        before, peak = products(), super().peak_memory(run)
        if peak is not None and products() > before and table.may_use("CUDAGraph"):
            return peak + _WORKSPACE_BYTES
        return peak

    def device_memory(self) -> tuple[int, int]:
        free, total = paddle.cuda.mem_get_info(self.place.get_device_id())
        return free, total
