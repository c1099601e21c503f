"""The kernels of recurrent layers.

A program walks the rows of one sequence in order. It does the same for a row whether the state
before it comes from a slot or from the row above, so neither chunks nor the batch change a bit.
"""

import triton
import triton.language as tl


@triton.jit
def causal_conv(
    x: tl.tensor,
    weight: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    read: tl.tensor,
    write: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Convolve and apply SiLU, in tiles [rows, taps, columns]. The grid is (sequences, columns).

    `ROWS` is at least `TAPS`, so that only the first tile reads the state.
    """
    sequence = tl.program_id(0)
    first, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    source = tl.full([1, 1, 1], tl.load(read + sequence), tl.int64)
    tap = tl.arange(0, PADDED_TAPS)[None, :, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, None, :]
    inside = (tap < TAPS) & (column < WIDTH)
    taps = tl.load(weight + tap * WIDTH + column, inside, 0.0)
    for start in range(first, end, ROWS):
        row = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None, None]
        seen, wanted = row - (TAPS - 1) + tap, inside & (row < end)
        new = tl.load(x + seen * WIDTH + column, wanted & (seen >= first), 0.0).to(tl.float32)
        kept = states + (source * (TAPS - 1) + row - first + tap) * WIDTH + column
        old = tl.load(kept, wanted & (seen < first) & (source >= 0), 0.0)
        window = tl.where(seen >= first, new, old)
        total = tl.sum(window * taps, 1, keep_dims=True)
        result = total / (1 + tl.exp(-total))
        tl.store(out + row * WIDTH + column, result, (row < end) & (column < WIDTH))
        tl.debug_barrier()  # A row may write the slot that other threads have just read.
        target = tl.load(write + row, row < end, -1).to(tl.int64)
        kept = states + (target * (TAPS - 1) + tap - 1) * WIDTH + column
        tl.store(kept, window, inside & (tap > 0) & (target >= 0))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small  # The last term restores what this has rounded away.
    return tl.maximum(x, 0.0) + (tl.log(rounded) + (small - (rounded - 1)) / rounded)


@triton.jit
def _unit_head(head: tl.tensor, inside: tl.tensor, eps: tl.tensor) -> tl.tensor:
    values = tl.load(head, inside, 0.0).to(tl.float32)
    return (values * tl.rsqrt(tl.sum(values * values) + eps))[None, :]


@triton.jit
def gated_delta_rule(
    qkv: tl.tensor,
    gates: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    read: tl.tensor,
    write: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Advance some columns of one head's state, which stay in registers from row to row.

    The grid is (sequences, value heads, columns). A head's state lies as [VALUE_DIM, KEY_DIM].
    """
    sequence, head = tl.program_id(0), tl.program_id(1)
    key, column = tl.arange(0, KEYS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_key, is_column = key < KEY_DIM, column < VALUE_DIM
    inside = is_column[:, None] & is_key[None, :]
    own = states + (head * VALUE_DIM + column[:, None]) * KEY_DIM + key[None, :]
    source = tl.full([1, 1], tl.load(read + sequence), tl.int64)
    state = tl.load(own + source * (HEADS * VALUE_DIM * KEY_DIM), inside & (source >= 0), 0.0)
    rate, bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    query_at = head // (HEADS // KEY_HEADS) * KEY_DIM + key
    value_at = 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + column
    first, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    for number in range(first, end):
        row = tl.cast(number, tl.int64)
        inputs = qkv + row * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
        q = _unit_head(inputs + query_at, is_key, eps)
        k = _unit_head(inputs + KEY_HEADS * KEY_DIM + query_at, is_key, eps)
        v = tl.load(inputs + value_at, is_column, 0.0).to(tl.float32)
        b = tl.load(gates + 2 * row * HEADS + head).to(tl.float32)
        a = tl.load(gates + (2 * row + 1) * HEADS + head).to(tl.float32)
        state *= tl.exp(-rate * _softplus(a + bias))
        state += ((v - tl.sum(state * k, 1)) / (1 + tl.exp(-b)))[:, None] * k
        result = tl.sum(state * q, 1) * scale
        tl.store(out + (row * HEADS + head) * VALUE_DIM + column, result, is_column)
        target = tl.load(write + row).to(tl.int64)
        if target >= 0:
            tl.store(own + target * (HEADS * VALUE_DIM * KEY_DIM), state, inside)


@triton.jit
def gated_rms_norm(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    PERIOD: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Apply an RMS norm to each `SIZE` values, and multiply by the gate's SiLU.

    The grid is (rows, `GROUPS` groups). The weight starts again after `PERIOD` values.
    """
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
    within = tl.arange(0, BLOCK)[None, :]
    inside = (group < WIDTH // SIZE) & (within < SIZE)
    at = tl.program_id(0).to(tl.int64) * WIDTH + group * SIZE + within
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    z = tl.load(gate + at, inside, 0.0).to(tl.float32)
    gain = offset + tl.load(weight + group * SIZE % PERIOD + within, inside, 0.0)
    normed = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + eps)
    tl.store(out + at, normed * gain * (z / (1 + tl.exp(-z))), inside)
