// The arithmetic of rounded activations: rounding a block of inputs, and its products with codes.
//
// Codes come four to a lane, one in each byte. Instruction sets differ in how they multiply those.
#pragma once

#include "blocks.h"

namespace fd::FD_VARIANT {

typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t ShortBits __attribute__((vector_size(4 * kLanes)));

enum class Products {
  kDot,        // One instruction adds four products of bytes to a lane.
  kShortSums,  // Pairs of products are summed in 16 bits, which hold a whole block's 4-bit codes.
  kPairs,      // Each such pair is widened at once. Two products of 8-bit codes would overflow it.
  kShorts,     // Codes and inputs are widened first, so that a step takes only two of them.
};

constexpr Products fastest_products([[maybe_unused]] int bits) {
#if defined(FD_DOT)
  return Products::kDot;
#elif defined(FD_AVX2) || defined(FD_AVX512)
  return bits == 4 ? Products::kShortSums : bits < 8 ? Products::kPairs : Products::kShorts;
#else
  return Products::kShorts;
#endif
}

// What a block's codes come with: a scale, a scale and an offset, or a scale for each half.
enum class Numbers { kScale, kScaleAndOffset, kTwoScales };

template <Products P, Numbers N>
struct Arithmetic {
  static constexpr Products kProducts = P;
  static constexpr bool kWidens = P == Products::kShorts;
  static constexpr bool kHasOffsets = N == Numbers::kScaleAndOffset;
  static constexpr int kSteps = kBlock / (kWidens ? 2 : 4);
  static constexpr int kParts = N == Numbers::kTwoScales ? 2 : 1;  // Each has an integer sum.
  static constexpr int kNumbers = N == Numbers::kScale ? 1 : 2;
  using Input = std::conditional_t<kWidens, int16_t, int8_t>;
};

// One row's rounded inputs for one block.
template <class A>
struct RoundedBlock {
  typename A::Input inputs[kBlock];
  float scale;
  // Codes are unsigned. To make up for that, a part's sum starts at minus its inputs' sum times the
  // code of 0.
  int32_t start;
  union {
    int32_t second_start;
    float sum;  // Of the values that the inputs stand for, which an offset multiplies.
  };
};

// Rounds a block as `fd_backends.contract.QuantizedFormat.int8_activations` says. The weights that
// it will meet are (code - zero) * unit * scale.
template <class A>
FD_INLINE void round_block(const float* x, int zero, float unit, RoundedBlock<A>& block) {
  Ints peaks = Ints(splat(1e-30f));  // Compared as integers, NaN is the largest magnitude.
  const auto maximum = [](Ints a, Ints b) { return a > b ? a : b; };
  const auto total = [](Ints v) { return fold_lanes(v, [](Ints a, Ints b) { return a + b; }); };
  FD_UNROLL
  for (int i = 0; i < kBlock; i += kLanes) peaks = maximum(peaks, load<Ints>(x + i) & 0x7fffffff);
  const float peak = std::bit_cast<float>(fold_lanes(peaks, maximum)), inverse = 127 / peak;
  int32_t whole[kBlock];
  Ints sums[A::kParts] = {};
  FD_UNROLL
  for (int i = 0; i < kBlock; i += kLanes) {
    const Ints rounded = Ints(Bits(load(x + i) * inverse + kRounder) - Bits(splat(kRounder)));
    std::memcpy(whole + i, &rounded, sizeof rounded);
    sums[i * A::kParts / kBlock] += Ints(Bits(rounded) << 24) >> 24;
  }
  // Widened, a lane's even bytes make one step, and its odd ones the next.
  for (int i = 0; i < kBlock; ++i)
    block.inputs[i] = int8_t(whole[A::kWidens ? i / 4 * 4 + i % 2 * 2 + i % 4 / 2 : i]);
  block.scale = (peak / 127 + (peak - peak)) * unit;  // An infinite input must give NaN too.
  const int sum = total(sums[0]);
  block.start = -zero * sum;
  if constexpr (A::kProducts == Products::kShortSums) {  // Each half sums two of four inputs.
    const int first = total(sums[0] & (lane_numbers() % 4 < 2));
    block.start = uint16_t(-zero * first) | uint32_t(-zero * (sum - first)) << 16;
  }
  if constexpr (A::kParts == 2) block.second_start = -zero * total(sums[1]);
  if constexpr (A::kHasOffsets) block.sum = block.scale * sum;
}

// Each lane's two products of 16-bit integers, added up.
FD_INLINE Ints dot_shorts(Ints a, Ints b) {
#if defined(FD_AVX512)
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(FD_AVX2)
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__x86_64__)
  return Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  return (a >> 16) * (b >> 16) + (a << 16 >> 16) * (b << 16 >> 16);
#endif
}

// The sum of each lane's two 16-bit halves.
FD_INLINE Ints add_halves(Ints shorts) { return dot_shorts(shorts, 0x10001 - Ints{}); }

// Adds the products of one step to each lane's sum. Left to itself, GCC reorders a tile's steps and
// moves the sums between registers, until it runs out of them. So on x86 it gets the instructions.
template <Products P>
FD_INLINE void add_products(Ints& sum, Ints codes, Ints inputs) {
#if defined(FD_X86_ASM)
  [[maybe_unused]] Ints product;
  if constexpr (P == Products::kDot)
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(inputs));
  else if constexpr (P == Products::kShortSums)
    asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
                 : "+v"(sum), "=&v"(product)
                 : "v"(codes), "v"(inputs));
  else if constexpr (P == Products::kShorts)
    asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
                 : "+v"(sum), "=&v"(product)
                 : "v"(codes), "v"(inputs));
  else
    asm volatile("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
                 : "+v"(sum), "=&v"(product)
                 : "v"(codes), "v"(inputs), "v"(0x10001 - Ints{}));
#elif defined(FD_DOT) && defined(FD_AVX512)
  sum = Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(codes), __m512i(inputs)));
#elif defined(FD_DOT)
  sum = vdotq_s32(sum, int8x16_t(codes), int8x16_t(inputs));
#elif defined(FD_AVX2) || defined(FD_AVX512)
#if defined(FD_AVX512)
  const Ints pairs = Ints(_mm512_maddubs_epi16(__m512i(codes), __m512i(inputs)));
#else
  const Ints pairs = Ints(_mm256_maddubs_epi16(__m256i(codes), __m256i(inputs)));
#endif
  if constexpr (P == Products::kShortSums)
    sum = Ints(ShortBits(sum) + ShortBits(pairs));
  else
    sum += P == Products::kPairs ? add_halves(pairs) : dot_shorts(codes, inputs);
#else
  sum += dot_shorts(codes, inputs);
#endif
}

}  // namespace fd::FD_VARIANT
