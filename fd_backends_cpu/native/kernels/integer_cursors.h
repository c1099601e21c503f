// Walking through a panel of quantized weights block by block, for a product of integers.
//
// A cursor gives the current block's codes, as bytes, and its numbers: see `Numbers`. `v` chooses
// one of the panel's two vectors.
#pragma once

#include "gguf_layout.h"
#include "integer_products.h"

namespace fd::FD_VARIANT {

// For the layout of codes.h. A group's own zero point becomes an offset from the usual one.
template <Format F, bool HasZeros = false>
struct PlainCursor {
  using Layout = CodeLayout<F>;
  using A = Arithmetic<fastest_products(Layout::kBits),
                       HasZeros ? Numbers::kScaleAndOffset : Numbers::kScale>;
  static constexpr int kZero = Layout::kSignedBytes ? 0 : Layout::kZero;
  static constexpr int kBlockBytes = Layout::kBits * kWordBytes;
  static constexpr float kUnit = Layout::kMxfp4 ? .5f : 1;

  const char* own;
  const Groups* groups;
  size_t scale;
  int column, inputs_of_group = 0;

  FD_INLINE PlainCursor(const Matrix& m, int panel)
      : own(m.data + panel * m.panel_bytes),
        groups(&m.groups),
        scale(first_scale(m.groups, panel * kPanel)),
        column(panel * kPanel) {}

  FD_INLINE Ints codes(int step, int v) const {
    const Bits word = load<Bits>(own + step * Layout::kBits / 8 * kWordBytes + v * sizeof(Bits));
    if constexpr (Layout::kBits == 8) return Ints(word);
    const Ints nibbles = Ints(word >> step % 2 * 4 & 15 * kEachByte);
    return Layout::kMxfp4 ? mxfp4_integers(nibbles) : nibbles;
  }

  FD_INLINE void load_numbers(Vec (&numbers)[A::kNumbers][2]) const {
    __builtin_prefetch(groups->scales + scale * groups->scale_bytes() + 8 * kCacheLine);
    load_scales<Layout, 2>(
        *groups, numbers[0], [&](int v) { return scale + v * kLanes; },
        [&](int v) { return column + v * kLanes; });
    if constexpr (HasZeros)
      for (int v : {0, 1}) {
        const Ints missing = kZero - load_widened<uint8_t>(groups->zeros + scale + v * kLanes);
        numbers[1][v] = __builtin_convertvector(missing, Vec) * numbers[0][v];
      }
  }

  FD_INLINE void advance() {
    own += kBlockBytes;
    if ((inputs_of_group += kBlock) == groups->size) inputs_of_group = 0, scale += kPanel;
  }
};

// For the layout of gguf_layout.h.
template <Format F>
struct GgufCursor : PackedBlock<F> {
  using Layout = GgufLayout<F>;
  using A = Arithmetic<fastest_products(Layout::kType.bits),
                       Layout::kHasHalves ? Numbers::kTwoScales : Numbers::kScaleAndOffset>;
  static constexpr int kZero = Layout::kHasHalves ? kQ6Zero : 0;
  static constexpr int kBlockBytes = Layout::kGroupBytes / Layout::kBlocks;
  static constexpr float kUnit = 1;

  FD_INLINE GgufCursor(const Matrix& m, int panel) : PackedBlock<F>(m, panel, 0) {}

  FD_INLINE void load_numbers(Vec (&numbers)[2][2]) const {
    FD_UNROLL
    for (int i = 0; i < 4; ++i) numbers[i / 2][i % 2] = this->number(i / 2, i % 2);
  }

  FD_INLINE void advance() {
    if ((this->own += Layout::kBlockBytes) == this->group + Layout::kGroupBytes)
      this->group = this->own, this->own += Layout::kHeadBytes;
  }
};

// Calls `body.template operator()<Cursor>()` with the cursor for a weight.
template <class Body>
FD_INLINE void with_cursor(const Matrix& m, Body&& body) {
  if (is_gguf(m.format))
    return with_gguf_layout(m.format,
                            [&]<Format F>() { body.template operator()<GgufCursor<F>>(); });
  if (m.format == Format::kInt8) return body.template operator()<PlainCursor<Format::kInt8>>();
  if (m.format == Format::kMxfp4) return body.template operator()<PlainCursor<Format::kMxfp4>>();
  if (m.groups.zeros) return body.template operator()<PlainCursor<Format::kInt4, true>>();
  return body.template operator()<PlainCursor<Format::kInt4>>();
}

}  // namespace fd::FD_VARIANT
