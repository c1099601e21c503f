// How a quantized weight lies in memory, and how it gets there and back.
//
// As in linear.h, a panel has two vectors' worth of outputs, each in a lane of its own. A lane's 32
// bits, a word, hold the codes of four or eight consecutive inputs. One step of a product takes
// one code from every lane for float activations, and four for rounded ones.
#pragma once

#include "linear.h"
#include "mxfp4.h"

namespace fd::FD_VARIANT {

constexpr uint32_t kEachByte = 0x01010101;

template <Format F>
struct CodeLayout {
  static constexpr Format kFormat = F;
  static constexpr int kBits = code_bits(F), kPerWord = 32 / kBits;
  static constexpr bool kMxfp4 = F == Format::kMxfp4;
  // The code of 0, unless the groups have zero points.
  static constexpr int kZero = kMxfp4 ? kMxfp4Zero : 1 << (kBits - 1);
  // Whether codes for rounded activations have their sign bit flipped, for Arm's signed product.
#if defined(__aarch64__) && defined(FD_DOT)
  static constexpr bool kSignedBytes = kBits == 8;
#else
  static constexpr bool kSignedBytes = false;
#endif

  // Where a word has the code of its input i. For rounded activations, a step takes one code from
  // each byte.
  static constexpr int shift(int i, bool rounds) {
    return rounds ? i % 4 * 8 + i / 4 * 4 : i * kBits;
  }
};

// Calls `body.template operator()<CodeLayout>()` with a weight's layout.
template <class Body>
FD_INLINE void with_layout(const Matrix& m, Body&& body) {
  if (m.format == Format::kFp8) return body.template operator()<CodeLayout<Format::kFp8>>();
  if (m.format == Format::kMxfp4) return body.template operator()<CodeLayout<Format::kMxfp4>>();
  if (m.format == Format::kInt4) return body.template operator()<CodeLayout<Format::kInt4>>();
  return body.template operator()<CodeLayout<Format::kInt8>>();
}

constexpr int kWordBytes = 4 * kPanel;  // One word of each of a panel's outputs.

// A float step converts its code where it lies in the word, which spares a shift. The code is then
// too large by this factor, by which its input is divided beforehand.
template <class P>
constexpr float excess_of_step(int step) {
  if (P::kFormat == Format::kFp8) return 0x1p-8f;  // float16's exponent bias is larger by 8.
  return P::kMxfp4 || step == P::kPerWord - 1 ? 1 : 1 << step * P::kBits;
}

// The codes of one float step, for one half of a panel. `mask` selects the step's code.
template <class P>
FD_INLINE Vec codes_of_step(const char* word, int half, int step, Bits mask) {
  if constexpr (P::kFormat == Format::kFp8) {  // These lie input by input, to widen as float16.
    typedef int16_t Halves __attribute__((vector_size(2 * kLanes)));
    const char* codes = word + step * kPanel + half * kLanes;
#if defined(FD_AVX512)
    const Halves wide = Halves(_mm256_cvtepi8_epi16(load<__m128i>(codes)));
#elif defined(FD_AVX2)
    const Halves wide = Halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(codes))));
#else
    typedef int8_t Bytes __attribute__((vector_size(kLanes)));
    const Halves wide = __builtin_convertvector(load<Bytes>(codes), Halves);
#endif
    const Halves halves = (wide << 7) & int16_t(~0x4000);  // The sign has been copied to that bit.
    return load_float16(reinterpret_cast<const char*>(&halves));
  } else {
    const Bits codes = load<Bits>(word + half * sizeof(Bits));
    if constexpr (P::kMxfp4) return mxfp4_floats(codes >> step * P::kBits);
    // The last step's code covers the sign bit, so it is shifted down and not masked.
    const bool is_last = step == P::kPerWord - 1;
    return __builtin_convertvector(Ints(is_last ? codes >> (32 - P::kBits) : codes & mask), Vec);
  }
}

// A short scale is a sign, three bits of exponent and four of mantissa. Its row gives the rest.
constexpr int kShortScaleShift = 19;
constexpr uint32_t kSignBit = 0x80000000, kExponentBits = 0x7f800000;

// Loads some vectors of scales. Vector v begins at the scale `at(v)`, and at the output
// `column(v)`.
template <class P, int Count, class At, class Column>
FD_INLINE void load_scales(const Groups& groups, Vec* scales, At at, Column column) {
  if constexpr (P::kMxfp4) {
    FD_UNROLL
    for (int v = 0; v < Count; ++v)
      scales[v] = Vec(Bits(load_widened<uint8_t>(groups.scales + at(v))) << 23);
    return;
  }
  if (groups.short_scales) {
    FD_UNROLL
    for (int v = 0; v < Count; ++v) {
      const Bits bits = Bits(load_widened<int8_t>(groups.scales + at(v))) << kShortScaleShift;
      const Bits own = bits & (kSignBit | 0x7f << kShortScaleShift);
      scales[v] = Vec(own + load<Bits>(groups.floors + column(v)));
    }
    return;
  }
  with_format(groups.scale_format, [&]<Format F>() __attribute__((always_inline)) {
    FD_UNROLL
    for (int v = 0; v < Count; ++v)
      scales[v] = load_floats(groups.scales + at(v) * format_bytes(F), F);
  });
}

// Where an output's scale and zero point stand for its first group. Each group is a panel further.
inline size_t first_scale(const Groups& groups, int output) {
  return size_t(output / kPanel) * groups.count * kPanel + output % kPanel;
}

inline void pack_short_scales(const Groups& groups, int output, const char* scales) {
  const auto bits = [&](int group) { return uint32_t(load<uint16_t>(scales + 2 * group)) << 16; };
  uint32_t top = 7 << 23;
  for (int g = 0; g < groups.count; ++g) top = std::max(top, bits(g) & kExponentBits);
  const uint32_t floor = groups.floors[output] = top - (7 << 23);
  for (int g = 0; g < groups.count; ++g)
    groups.scales[first_scale(groups, output) + g * kPanel] =
        (bits(g) & kSignBit) >> 24 | ((bits(g) & ~kSignBit) - floor) >> kShortScaleShift;
}

inline void pack_groups(const Groups& groups, int output, const char* scales,
                        const uint8_t* zeros) {
  const size_t first = first_scale(groups, output), bytes = format_bytes(groups.scale_format);
  if (groups.short_scales) pack_short_scales(groups, output, scales);
  for (size_t g = 0; g < size_t(groups.count); ++g) {
    if (!groups.short_scales)
      std::memcpy(groups.scales + (first + g * kPanel) * bytes, scales + g * bytes, bytes);
    if (zeros) groups.zeros[first + g * kPanel] = zeros[g];
  }
}

// Stores one output's codes, which come one to a byte, with its scales and any zero points.
inline void pack_codes(const Matrix& m, int output, const uint8_t* codes, const char* scales,
                       const uint8_t* zeros) {
  pack_groups(m.groups, output, scales, zeros);
  const auto pack = [&]<class P, bool Rounds>() {
    char* word = m.data + output / kPanel * m.panel_bytes;
    for (int k = 0, width = m.groups.width(); k < width; k += P::kPerWord, word += kWordBytes) {
      if constexpr (P::kFormat == Format::kFp8) {
        for (int i = 0; i < P::kPerWord; ++i) word[i * kPanel + output % kPanel] = codes[k + i];
      } else {
        uint32_t bits = 0;
        if constexpr (Rounds || P::kBits == 8) {  // Four codes move at once.
          for (int i = 0; i < P::kPerWord; i += 4)
            bits |= load<uint32_t>(codes + k + i) << P::shift(i, Rounds);
        } else {
          FD_UNROLL
          for (int i = 0; i < P::kPerWord; ++i)
            bits |= uint32_t(codes[k + i]) << P::shift(i, Rounds);
        }
        if constexpr (Rounds && P::kSignedBytes) bits ^= 128 * kEachByte;
        std::memcpy(word + output % kPanel * 4, &bits, 4);
      }
    }
  };
  with_layout(m, [&]<class P>() {
    if (m.groups.int8_activations) return pack.template operator()<P, true>();
    pack.template operator()<P, false>();
  });
}

// Dequantizes one output's weights.
inline void unpack_codes(const Matrix& m, int output, float* out) {
  const Groups& groups = m.groups;
  const int half = output % kPanel / kLanes, lane = output % kLanes;
  with_layout(m, [&]<class P>() {
    for (int input = 0; input < m.inputs; ++input) {
      const int k = groups.places ? groups.places[input] : input, i = k % P::kPerWord;
      const char* word = m.data + output / kPanel * m.panel_bytes + k / P::kPerWord * kWordBytes;
      const size_t at = first_scale(groups, output) + k / groups.size * kPanel;
      float value;
      if constexpr (P::kFormat == Format::kFp8) {
        value = codes_of_step<P>(word, half, i, Bits{})[lane] / excess_of_step<P>(i);
      } else {
        const uint32_t bits = load<Bits>(word + half * sizeof(Bits))[lane];
        const int code = bits >> P::shift(i, groups.int8_activations) & ((1 << P::kBits) - 1);
        const int flip = P::kSignedBytes && groups.int8_activations ? 128 : 0;
        const int whole = P::kMxfp4 ? kMxfp4Integers[code % 16] : code ^ flip;
        value = (whole - (groups.zeros ? groups.zeros[at] : P::kZero)) * (P::kMxfp4 ? .5f : 1);
      }
      Vec scales;
      load_scales<P, 1>(
          groups, &scales, [&](int) { return at - lane; }, [&](int) { return output - lane; });
      out[input] = value * scales[lane];
    }
  });
}

}  // namespace fd::FD_VARIANT
