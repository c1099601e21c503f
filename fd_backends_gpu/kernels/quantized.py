"""Products with packed weights, which are dequantized in registers.

The weight is the left operand, which a matrix instruction reads from registers, so each tile is
computed as its own transpose. `fd_backends.ops.packed_weights` describes the layout.
"""

import triton
import triton.language as tl

from fd_backends_gpu.kernels.experts import _gated, _pairs_of_tile

_BLOCK = tl.constexpr(32)
# An integer in the low bits of this float is worth 2^23 more. That beats a conversion instruction.
_BITS_OF_2_TO_23 = tl.constexpr(0x4B000000)


@triton.jit
def _weights(
    codes: tl.tensor, zeros: tl.tensor, scales: tl.tensor, CODES: tl.constexpr
) -> tl.tensor:
    """Dequantize int32 codes [outputs, blocks, n], with each block's zero point and scale."""
    if CODES == "fp8":  # The same exponent and mantissa in a float16, whose bias is larger by 8.
        bits = ((codes & 0x7F) << 7 | (codes & 0x80) << 8).to(tl.uint16)
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * (scales * 256)[:, :, None]
    elif CODES == "mxfp4":  # Likewise, with a bias that is larger by 14.
        bits = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16)
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * (scales * 16384)[:, :, None]
    else:
        shifted = (codes | _BITS_OF_2_TO_23).to(tl.float32, bitcast=True)
        values = (shifted - (zeros + 8388608.0)[:, :, None]) * scales[:, :, None]
    return values


@triton.jit
def _high_bits(
    high_bits: tl.tensor, first: tl.tensor, is_group: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """Load the high bits of the 16 codes from each of `first` on, as [outputs, blocks, 16]."""
    bit = tl.arange(0, _BLOCK // 2)[None, None, :] * COUNT
    own = high_bits + (first // 8 * COUNT)[:, :, None] + bit // 8
    return tl.load(own, is_group[:, :, None], 0).to(tl.int32) >> bit % 8 & ((1 << COUNT) - 1)


@triton.jit
def _inputs(
    rows: tl.tensor, is_row: tl.tensor, columns: tl.tensor, at: tl.tensor, inputs: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Load what some rows have for the weight's columns `at`, as [columns, rows]."""
    if columns is not None:
        at = tl.load(columns + at, at < width, inputs)
    return tl.load(rows[None, :] + at[:, None], is_row[None, :] & (at < inputs)[:, None], 0.0)


@triton.jit
def _product(
    rows: tl.tensor,
    is_row: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    high_bits: tl.tensor,
    sub_scales: tl.tensor,
    minimums: tl.tensor,
    sub_minimums: tl.tensor,
    columns: tl.tensor,
    output: tl.tensor,
    is_output: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    group_size: tl.tensor,
    BITS: tl.constexpr,
    CODES: tl.constexpr,
    ZERO: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Multiply the weight's rows `output` by the rows of x that `rows` points to.

    Each round takes DEPTH bytes of codes from each of the weight's rows.
    """
    LOW: tl.constexpr = 8 if BITS == 8 else 4  # The bits of a code that are in `codes`.
    BYTES: tl.constexpr = _BLOCK * LOW // 8  # Those of one block.
    row_bytes = width // _BLOCK * BYTES  # Written so, Triton sees that rows are aligned.
    byte, block = tl.arange(0, DEPTH), tl.arange(0, DEPTH // BYTES)
    own_codes = codes + output[:, None] * row_bytes + byte[None, :]
    first_group = output[:, None] * (width // group_size)
    total = tl.zeros([output.shape[0], rows.shape[0]], tl.float32)
    for done in range(0, row_bytes, DEPTH):
        packed = tl.load(
            own_codes + done, is_output[:, None] & (byte < row_bytes - done)[None, :], 0
        )
        packed = tl.reshape(packed, [output.shape[0], DEPTH // BYTES, BYTES]).to(tl.int32)
        first = done * (8 // LOW) + block * _BLOCK
        group = first_group + (first // group_size)[None, :]
        is_group = is_output[:, None] & (first < width)[None, :]
        if CODES == "mxfp4":  # Its scales are a float's exponent alone.
            exponent = tl.load(scales + group, is_group, 0).to(tl.int32)
            scale = (exponent << 23).to(tl.float32, bitcast=True)
        else:
            scale = tl.load(scales + group, is_group, 0.0).to(tl.float32)
        if zeros is None:
            zero = tl.full(scale.shape, ZERO, tl.float32)
        else:
            zero = tl.load(zeros + group, is_group, 0).to(tl.float32)
        column = output[:, None] * width + first[None, :]  # Of each block, in the whole weight.
        if minimums is not None:
            minimum = tl.load(minimums + group, is_group, 0.0).to(tl.float32)
            if sub_minimums is not None:
                minimum *= tl.load(sub_minimums + column // _BLOCK, is_group, 0).to(tl.float32)
        at = done * (8 // LOW) + byte // BYTES * _BLOCK + byte % BYTES
        for half in tl.static_range(8 // LOW):
            x = _inputs(rows, is_row, columns, at + half * BYTES, inputs, width)
            own = packed >> (half * LOW) & ((1 << LOW) - 1)
            own_scale = scale
            if high_bits is not None:
                own |= _high_bits(high_bits, column + half * BYTES, is_group, BITS - LOW) << LOW
            if sub_scales is not None:  # Q6_K has one for each half.
                which = column // BYTES + half if BITS == 6 else column // _BLOCK
                own_scale *= tl.load(sub_scales + which, is_group, 0).to(tl.float32)
            weights = _weights(own, zero, own_scale, CODES)
            if minimums is not None:
                weights -= minimum[:, :, None]
            weights = tl.reshape(weights, [output.shape[0], DEPTH])
            total = tl.dot(weights.to(x.dtype), x, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["rows"])
def quantized_matmul(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    high_bits: tl.tensor,
    sub_scales: tl.tensor,
    minimums: tl.tensor,
    sub_minimums: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    group_size: tl.tensor,
    BITS: tl.constexpr,
    CODES: tl.constexpr,
    ZERO: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute `x @ weight.T + bias`. Neighbouring programs share their part of the weight."""
    tiles = tl.cdiv(rows, ROWS)
    row = (tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    output = (tl.program_id(0) // tiles * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    is_row, is_output = row < rows, output < outputs
    total = _product(
        x + row * inputs, is_row, codes, scales, zeros, high_bits, sub_scales, minimums,
        sub_minimums, None, output, is_output, inputs, width, group_size, BITS, CODES, ZERO, DEPTH,
    )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + output, is_output, 0.0)[:, None]
    at = row[None, :] * outputs + output[:, None]
    tl.store(out + at, total, is_row[None, :] & is_output[:, None])


@triton.jit(do_not_specialize=["rows"])
def grouped_quantized_matmul(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    high_bits: tl.tensor,
    sub_scales: tl.tensor,
    minimums: tl.tensor,
    sub_minimums: tl.tensor,
    columns: tl.tensor,
    bias: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    width: tl.tensor,
    group_size: tl.tensor,
    BITS: tl.constexpr,
    CODES: tl.constexpr,
    ZERO: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Do what `experts.grouped_matmul` does. Each expert may order its inputs in its own way."""
    tile = tl.program_id(0) // tl.cdiv(outputs, COLUMNS)
    expert, pair, is_pair = _pairs_of_tile(members, counts, rows, tile, EXPERTS, EXPERT_BLOCK, ROWS)
    if expert >= EXPERTS:
        return
    column = tl.program_id(0) % tl.cdiv(outputs, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    output = expert.to(tl.int64) * (2 * outputs if GATED else outputs) + column
    own_rows, is_output = x + (pair // TOP_K if GATED else pair) * inputs, column < outputs
    if columns is not None:
        columns += expert * width
    total = _product(
        own_rows, is_pair, codes, scales, zeros, high_bits, sub_scales, minimums, sub_minimums,
        columns, output, is_output, inputs, width, group_size, BITS, CODES, ZERO, DEPTH,
    )  # fmt: skip
    if bias is not None:
        total += tl.load(bias + output, is_output, 0.0)[:, None]
    if GATED:
        up = _product(
            own_rows, is_pair, codes, scales, zeros, high_bits, sub_scales, minimums, sub_minimums,
            columns, output + outputs, is_output, inputs,
            width, group_size, BITS, CODES, ZERO, DEPTH,
        )  # fmt: skip
        if bias is not None:
            up += tl.load(bias + output + outputs, is_output, 0.0)[:, None]
        total = _gated(total, up, ACTIVATION, LIMIT, ALPHA)
    at = pair[None, :] * outputs + column[:, None]
    tl.store(out + at, total, is_pair[None, :] & is_output[:, None])
