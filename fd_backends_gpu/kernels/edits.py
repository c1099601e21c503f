"""The edits of logits."""

import triton
import triton.language as tl


@triton.jit
def edit_sparse(
    logits: tl.tensor,
    offsets: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    penalties: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Apply a bias or penalties to some tokens' logits, in place, with one program per row.

    With `penalties` [R, 3], the values are counts. Without, they are the bias.
    """
    row = tl.program_id(0)
    end = tl.load(offsets + row + 1)
    for start in range(tl.load(offsets + row), end, BLOCK):
        entry = start + tl.arange(0, BLOCK)
        at = logits + row.to(tl.int64) * size + tl.load(ids + entry, entry < end, 0)
        x, value = tl.load(at, entry < end, 0.0), tl.load(values + entry, entry < end, 0.0)
        if penalties is None:
            x += value
        else:
            repetition = tl.load(penalties + 3 * row)
            cost = tl.load(penalties + 3 * row + 2) * value + tl.load(penalties + 3 * row + 1)
            x = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
            x = tl.where(value > 0, x - cost, x)
        tl.store(at, x, entry < end)


@triton.jit
def apply_masks(
    logits: tl.tensor,
    places: tl.tensor,
    words: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Set the logits of the tokens that a mask forbids to -inf.

    The grid is (rows, blocks). `places` gives each row's row of `words`, or -1.
    """
    place = tl.full([1], tl.load(places + tl.program_id(0)), tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * size + ids
    word = tl.load(words + place * tl.cdiv(size, 32) + ids // 32, (ids < size) & (place >= 0), -1)
    x = tl.load(logits + at, ids < size, 0.0)
    tl.store(out + at, tl.where((word >> ids % 32) & 1 == 1, x, float("-inf")), ids < size)
