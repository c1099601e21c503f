"""Writing keys and values in the cache's type, and reading them back.

`AttentionOptions.kv_cache_dtype` defines the rounding. A page is one head's part of a block. In
int8 it has the codes of all its tokens, and then their float32 scales: first those of the keys or
values, and in a latent cache then those of the latents.
"""

import triton
import triton.language as tl


@triton.jit
def scale_at(
    page: tl.tensor, index: tl.tensor, BLOCK_SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """The address of one of an int8 page's scales. `WIDTH` counts the codes of one token."""
    return (page + BLOCK_SIZE * WIDTH).to(tl.pointer_type(tl.float32), bitcast=True) + index


@triton.jit
def code_scale(magnitudes: tl.tensor) -> tl.tensor:
    """Return each row's scale, which is NaN unless all the row's magnitudes are finite."""
    # Compared as integers, NaN is the largest magnitude.
    peak = tl.max(magnitudes, 1)[:, None].to(tl.float32, bitcast=True)
    least = tl.where(peak < 1e-30, 1e-30, peak)
    return tl.div_rn(least, tl.full(peak.shape, 127, tl.float32)) + (peak - peak)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """The bits of a float32's magnitude, as `code_scale` takes them."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def store_codes(at: tl.tensor, x: tl.tensor, scale: tl.tensor, wanted: tl.tensor) -> None:
    """Store float32 numbers as the nearest multiples of their row's scale."""
    # Adding 1.5 * 2^23 leaves the nearest integer, ties to even, in the low bits.
    shifted = tl.div_rn(x, tl.broadcast_to(scale, x.shape)) + 12582912.0
    tl.store(at, shifted.to(tl.int32, bitcast=True).to(tl.int8), wanted)


@triton.jit
def store_floats(at: tl.tensor, x: tl.tensor, wanted: tl.tensor, NARROW: tl.constexpr) -> None:
    """Store float32 numbers in a cache of floats. In a narrow one, those out of range are NaN."""
    if not NARROW:
        tl.store(at, x, wanted)
    elif at.dtype.element_ty == tl.float16:
        tl.store(at, tl.where(tl.abs(x) < 65520.0, x, float("nan")), wanted)
    else:  # Rounded in integers, since Triton's interpreter would cut the last bits off.
        bits = x.to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        halves = tl.where(magnitude_bits(x) < 0x7F7F8000, rounded, 0x7FC0).to(tl.int16)
        tl.store(at, halves.to(tl.bfloat16, bitcast=True), wanted)
