"""A matrix product whose every output is summed in one order, whatever the number of rows."""

import triton
import triton.language as tl

_BAND = tl.constexpr(8)  # Tiles of rows that go through the weight together, and share it in L2.


@triton.jit(do_not_specialize=["rows"])
def matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Compute `x @ weight.T + bias`. The weight's type may be wider than that of x.

    One program makes one tile, and walks the whole sum in order. The grid's second axis counts
    heads, each with its own columns of x and of the result, and its own matrix.
    """
    per_band = _BAND * tl.cdiv(outputs, COLUMNS)
    first_tile = tl.program_id(0) // per_band * _BAND
    height = tl.minimum(tl.cdiv(rows, ROWS) - first_tile, _BAND)
    place = tl.program_id(0) % per_band
    row = (first_tile + place % height) * ROWS + tl.arange(0, ROWS)
    column = place // height * COLUMNS + tl.arange(0, COLUMNS)
    depth = tl.arange(0, DEPTH)
    head_row = row[:, None].to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    left = x + head_row * inputs + depth[None, :]
    right = weight + (tl.program_id(1) * outputs + column[None, :]).to(tl.int64) * inputs
    right += depth[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for done in range(0, inputs, DEPTH):
        inside = depth < inputs - done
        a = tl.load(left + done, (row[:, None] < rows) & inside[None, :], 0.0)
        b = tl.load(right + done, (column[None, :] < outputs) & inside[:, None], 0.0)
        total = tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + column, column < outputs, 0.0).to(tl.float32)[None, :]
    at = head_row * outputs + column[None, :]
    tl.store(out + at, total, (row[:, None] < rows) & (column[None, :] < outputs))
