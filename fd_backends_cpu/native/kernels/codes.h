// How a quantized weight lies in memory, and the ways in which its codes meet a row's inputs.
//
// As in linear.h, a panel has two vectors' worth of outputs, each in a lane of its own. A lane's 32
// bits, a word, hold the codes of four or eight consecutive inputs. One step of a product takes
// one, two or four of them from every lane, and multiplies them by 32 bits' worth of inputs.
#pragma once

#include "linear.h"
#include "mxfp4.h"

namespace fd::FD_VARIANT {

typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t ShortBits __attribute__((vector_size(4 * kLanes)));

// One kind of code in one arithmetic. A step takes AtOnce inputs: a float, two 16-bit integers or
// four 8-bit ones. Those integers are the rounded activations.
template <Format F, int AtOnce>
struct Path {
  static constexpr Format kFormat = F;
  static constexpr int kAtOnce = AtOnce, kBits = code_bits(F);
  static constexpr int kPerWord = 32 / kBits, kSteps = kPerWord / AtOnce;
  static constexpr bool kRounds = AtOnce > 1, kMxfp4 = F == Format::kMxfp4;
  // The code of 0, where groups have no own.
  static constexpr int kZero = kMxfp4 ? kMxfp4Zero : 1 << (kBits - 1);
#if defined(FD_DOT)
  static constexpr bool kShortSums = false;
#else
  // Without a dot product, x86 sums products of bytes in 16 bits. A block's 4-bit codes fit them.
  static constexpr bool kShortSums = AtOnce == 4;
#endif
#if defined(__aarch64__)
  static constexpr bool kSigned = AtOnce == 4 && kBits == 8;  // Arm's takes only signed bytes.
#else
  static constexpr bool kSigned = false;
#endif

  using Input =
      std::conditional_t<kRounds, std::conditional_t<AtOnce == 2, int16_t, int8_t>, float>;
  using Sum = std::conditional_t<kRounds, Ints, Vec>;

  // Which of a word's codes belongs to its input i. Those of one step are evenly spaced.
  static constexpr int slot(int i) { return i / AtOnce + i % AtOnce * kSteps; }
};

// Calls `body.template operator()<Path>()` with the fastest path for a weight.
template <class Body>
FD_INLINE void with_path(const Matrix& m, Body&& body) {
#if defined(FD_DOT)
  constexpr int kNibbles = 4, kBytes = 4;
#elif defined(FD_AVX2) || defined(FD_AVX512)
  constexpr int kNibbles = 4, kBytes = 2;  // Two products of 8-bit codes would overflow 16 bits.
#else
  constexpr int kNibbles = 2, kBytes = 2;
#endif
  const bool rounds = m.groups.int8_activations;
  if (m.format == Format::kFp8) return body.template operator()<Path<Format::kFp8, 1>>();
  if (m.format == Format::kMxfp4)
    return rounds ? body.template operator()<Path<Format::kMxfp4, kNibbles>>()
                  : body.template operator()<Path<Format::kMxfp4, 1>>();
  if (m.format == Format::kInt4)
    return rounds ? body.template operator()<Path<Format::kInt4, kNibbles>>()
                  : body.template operator()<Path<Format::kInt4, 1>>();
  return rounds ? body.template operator()<Path<Format::kInt8, kBytes>>()
                : body.template operator()<Path<Format::kInt8, 1>>();
}

constexpr int kWordBytes = 4 * kPanel;  // One word of each of a panel's outputs.

// A float step converts its code where it lies in the word, which spares a shift. The code is then
// too large by this factor, by which its input is divided beforehand.
template <class P>
constexpr float excess_of_step(int step) {
  if (P::kFormat == Format::kFp8) return 0x1p-8f;  // float16's exponent bias is larger by 8.
  return P::kMxfp4 || step == P::kSteps - 1 ? 1 : 1 << step * P::kBits;
}

// The codes of one step, for one half of a panel. `mask` selects a float step's code.
template <class P>
FD_INLINE typename P::Sum codes_of_step(const char* word, int half, int step, Bits mask) {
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
    constexpr uint32_t kEach = ((1 << P::kBits) - 1) * (P::kAtOnce == 2 ? 0x10001u : 0x1010101u);
    if constexpr (P::kMxfp4 && P::kRounds)
      return mxfp4_integers<P::kAtOnce>(Ints(codes >> step * P::kBits & kEach));
    else if constexpr (P::kMxfp4)
      return mxfp4_floats(codes >> step * P::kBits);
    else if constexpr (!P::kRounds)  // The last code holds the sign bit, so it must be shifted.
      return __builtin_convertvector(
          Ints(step == P::kSteps - 1 ? codes >> (32 - P::kBits) : codes & mask), Vec);
    else if (P::kAtOnce == 2 && step == P::kSteps - 1)
      return Ints(ShortBits(codes) >> (16 - P::kBits));
    else
      return Ints(codes >> step * P::kBits & kEach);
  }
}

// Each lane's two products of 16-bit integers, added up.
FD_INLINE Ints dot_shorts(Ints a, Ints b) {
#if defined(FD_AVX512)
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(FD_AVX2)
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__x86_64__) && FD_LANES == 4
  return Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  return (a >> 16) * (b >> 16) + (a << 16 >> 16) * (b << 16 >> 16);
#endif
}

// Adds each lane's four products of a code and a signed byte, as `Path::kShortSums` says.
FD_INLINE Ints add_byte_products(Ints sum, Ints codes, Ints inputs) {
#if defined(FD_DOT) && defined(FD_AVX512)
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(inputs)));
#elif defined(FD_DOT)
  return vdotq_s32(sum, int8x16_t(codes), int8x16_t(inputs));
#elif defined(FD_AVX512)
  return Ints(Shorts(sum) + Shorts(_mm512_maddubs_epi16(__m512i(codes), __m512i(inputs))));
#elif defined(FD_AVX2)
  return Ints(Shorts(sum) + Shorts(_mm256_maddubs_epi16(__m256i(codes), __m256i(inputs))));
#else
  return sum + codes + inputs;  // No path of this instruction set takes bytes.
#endif
}

// Adds the products of one step. Left to itself, GCC reorders a tile's steps and moves its sums
// between registers, until it runs out of them. So on x86 it gets the instructions.
template <class P>
FD_INLINE void add_step(typename P::Sum& sum, typename P::Sum codes, typename P::Sum inputs) {
#if defined(FD_TARGET) && defined(__x86_64__) && !defined(__clang__)
  [[maybe_unused]] Ints product;
  if constexpr (!P::kRounds)
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(inputs));
  else if constexpr (P::kAtOnce == 2)
    asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
                 : "+v"(sum), "=&v"(product)
                 : "v"(codes), "v"(inputs));
  else if constexpr (P::kShortSums)
    asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
                 : "+v"(sum), "=&v"(product)
                 : "v"(codes), "v"(inputs));
  else
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(inputs));
#else
  if constexpr (!P::kRounds)
    sum = mul_add(codes, inputs, sum);
  else
    sum = P::kAtOnce == 2 ? sum + dot_shorts(codes, inputs) : add_byte_products(sum, codes, inputs);
#endif
}

// sum = sum * factor + term, in the sum's own register.
FD_INLINE void scale_and_add(Vec& sum, Vec factor, Vec term) {
#if defined(FD_TARGET) && defined(__x86_64__) && !defined(__clang__)
  asm volatile("vfmadd213ps %2, %1, %0" : "+v"(sum) : "v"(factor), "v"(term));
#else
  sum = mul_add(sum, factor, term);
#endif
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
  with_path(m, [&]<class P>() {
    char* word = m.data + output / kPanel * m.panel_bytes;
    for (int k = 0, width = m.groups.width(); k < width; k += P::kPerWord, word += kWordBytes) {
      if constexpr (P::kFormat == Format::kFp8) {
        for (int i = 0; i < P::kPerWord; ++i) word[i * kPanel + output % kPanel] = codes[k + i];
      } else {
        uint32_t bits = P::kSigned ? 0x80808080 : 0;
        FD_UNROLL
        for (int i = 0; i < P::kPerWord; ++i)
          bits ^= uint32_t(codes[k + i]) << P::slot(i) * P::kBits;
        std::memcpy(word + output % kPanel * 4, &bits, 4);
      }
    }
  });
}

// Dequantizes one output's weights.
inline void unpack_codes(const Matrix& m, int output, float* out) {
  const Groups& groups = m.groups;
  const int half = output % kPanel / kLanes, lane = output % kLanes;
  with_path(m, [&]<class P>() {
    for (int input = 0; input < m.inputs; ++input) {
      const int k = groups.places ? groups.places[input] : input, i = k % P::kPerWord;
      const char* word = m.data + output / kPanel * m.panel_bytes + k / P::kPerWord * kWordBytes;
      const size_t at = first_scale(groups, output) + k / groups.size * kPanel;
      float value;
      if constexpr (P::kFormat == Format::kFp8) {
        value = codes_of_step<P>(word, half, i, Bits{})[lane] / excess_of_step<P>(i);
      } else {
        const uint32_t bits = load<Bits>(word + half * sizeof(Bits))[lane];
        const int code = bits >> P::slot(i) * P::kBits & ((1 << P::kBits) - 1);
        const int whole = P::kMxfp4 ? kMxfp4Integers[code % 16] : P::kSigned ? code ^ 0x80 : code;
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
