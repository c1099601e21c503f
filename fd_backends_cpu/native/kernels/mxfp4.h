// Looking up the values of MXFP4's 4-bit codes, exactly.
//
// Codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and codes 8 to 15 for their negatives.
#pragma once

#include "vec.h"

namespace fd::FD_VARIANT {

// Doubled, the values are integers from -12 to 12. This makes them unsigned, as other codes are.
constexpr int kMxfp4Zero = 12;
inline constexpr uint8_t kMxfp4Integers[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                               12, 11, 10, 9,  8,  6,  4,  0};

// The value of the code in each lane's lowest four bits. The other bits may hold anything.
FD_INLINE Vec mxfp4_floats(Bits codes) {
#if defined(FD_AVX512)
  const Vec values = {0, .5f, 1, 1.5f, 2, 3, 4, 6, 0, -.5f, -1, -1.5f, -2, -3, -4, -6};
  return _mm512_permutexvar_ps(__m512i(codes), values);
#elif defined(FD_AVX2)
  // Eight entries give the magnitude. Moving the sign into place brings the three bits of the index
  // along, which each entry has ready to cancel.
  const Bits indices = {0, 1, 2, 3, 4, 5, 6, 7};
  const Bits entries = Bits(Vec{0, .5f, 1, 1.5f, 2, 3, 4, 6}) ^ indices << 28;
  return Vec(Bits(_mm256_permutevar8x32_ps(Vec(entries), __m256i(codes))) ^ codes << 28);
#else
  // As an exponent and a mantissa, codes 0 and 1 would be 0.5 and 0.75. The others are right.
  const Vec normal = Vec(((codes & 7) << 22) + (126 << 23)), subnormal = normal + normal - 1;
  return Vec(Bits(subnormal < normal ? subnormal : normal) | (codes & 8) << 28);
#endif
}

// The entry of `kMxfp4Integers` for the code in each byte.
FD_INLINE Ints mxfp4_integers(Ints codes) {
#if defined(FD_AVX512)
  const __m512i table = _mm512_broadcast_i32x4(load<__m128i>(kMxfp4Integers));
  return Ints(_mm512_shuffle_epi8(table, __m512i(codes)));
#elif defined(FD_AVX2)
  const __m256i table = _mm256_broadcastsi128_si256(load<__m128i>(kMxfp4Integers));
  return Ints(_mm256_shuffle_epi8(table, __m256i(codes)));
#elif defined(FD_DOT)
  return Ints(vqtbl1q_u8(vld1q_u8(kMxfp4Integers), uint8x16_t(codes)));
#else
  typedef int8_t Bytes __attribute__((vector_size(4 * kLanes)));
  const Bytes code = Bytes(codes), index = code & 7;
  const Bytes size = index + ((index > 4) & (index - 4)) + ((index == 7) & 2);
  return Ints((code > 7 ? -size : size) + int8_t(kMxfp4Zero));
#endif
}

}  // namespace fd::FD_VARIANT
