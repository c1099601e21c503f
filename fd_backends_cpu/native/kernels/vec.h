// The vector type, and the few operations on it that differ between instruction sets.
#pragma once

// With a sanitizer's checks in every inlined and unrolled copy, a variant takes minutes to compile.
#if defined(FD_SANITIZED)
#define FD_INLINE inline
#define FD_UNROLL
#else
#define FD_INLINE inline __attribute__((always_inline))
#define FD_UNROLL _Pragma("GCC unroll 32")
#endif

// GCC allocates a tile's registers badly, so on x86 the innermost steps are inline assembly.
#if (defined(FD_AVX512) || defined(FD_AVX2)) && !defined(__clang__)
#define FD_X86_ASM
#endif

namespace fd::FD_VARIANT {

#if defined(FD_AVX512)
constexpr int kLanes = 16;
#elif defined(FD_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

// A tile keeps two sums per row in registers, beside two weights, an input and a constant.
#if defined(FD_AVX512) || defined(__aarch64__)
constexpr int kTileRows = 12;  // 32 registers.
#elif defined(FD_AVX2)
constexpr int kTileRows = 6;  // 16 registers.
#else
constexpr int kTileRows = 4;  // 16 registers, and a multiply needs one of its own.
#endif

constexpr int kCacheLine = 64;
constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));  // Comparisons give -1 or 0.
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));

template <class V = Vec>
FD_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

FD_INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

FD_INLINE Vec splat(float x) { return x - Vec{}; }

// Loads at most `count` floats, and puts `fill` in the other lanes.
FD_INLINE Vec load_up_to(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : fill;
  return load(lanes);
}

FD_INLINE void store_up_to(float* to, Vec v, int count) {
  if (count >= kLanes) return store(to, v);
  float lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

// The cache that a prefetch fills, numbered as `__builtin_prefetch` numbers it.
enum CacheLevel { kL2 = 2, kL1 = 3 };

// Asks for `count` items ahead of their use.
template <CacheLevel Level, class T, class Count>
FD_INLINE void prefetch(const T* from, Count count) {
  constexpr Count kPerLine = kCacheLine / sizeof(T);
  for (Count i = 0; i < count; i += kPerLine) __builtin_prefetch(from + i, 0, Level);
}

FD_INLINE Ints lane_numbers() {
  Ints numbers{};
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// a * b + c. The build turns contraction off, so the compiler fuses nothing by itself.
FD_INLINE Vec mul_add(Vec a, Vec b, Vec c) {
#if defined(FD_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(FD_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

constexpr bool kInOrder = true;

// sum += a * b, with the bits of `mul_add`. Left to itself, GCC moves a tile's sums between
// registers, and spills one of them in the innermost loop. With kInOrder it may not reorder the
// steps either, which would leave a quantized tile without registers.
template <bool InOrder = false>
FD_INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(FD_X86_ASM)
  if constexpr (InOrder)
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  else
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = mul_add(a, b, sum);
#endif
}

FD_INLINE Vec load_float16(const char* from) {
#if defined(FD_AVX512)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(FD_AVX2)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
  const Bits bits = __builtin_convertvector(load<Halves>(from), Bits);
  const Bits magnitude = (bits & 0x7fff) << 13;
  // The exponent biases differ by 112. Multiplying mends that, for subnormals too.
  const Bits finite = Bits(Vec(magnitude) * 0x1p112f);
  const Bits value = (bits & 0x7c00) == 0x7c00 ? magnitude | 0x7f800000 : finite;
  return Vec(value | (bits & 0x8000) << 16);
#endif
}

// Loads one narrow integer for each lane. GCC 12 would widen a generic vector in several pieces.
template <class T>
FD_INLINE Ints load_widened(const void* from) {
#if defined(FD_AVX512)
  if constexpr (sizeof(T) == 2) return Ints(_mm512_cvtepu16_epi32(load<__m256i>(from)));
  const __m128i bytes = load<__m128i>(from);
  return Ints(std::is_signed_v<T> ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
#elif defined(FD_AVX2)
  if constexpr (sizeof(T) == 2) return Ints(_mm256_cvtepu16_epi32(load<__m128i>(from)));
  const __m128i bytes = _mm_cvtsi64_si128(load<int64_t>(from));
  return Ints(std::is_signed_v<T> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  Ints wide{};
  for (int i = 0; i < kLanes; ++i) wide[i] = load<T>(static_cast<const T*>(from) + i);
  return wide;
#endif
}

FD_INLINE Vec load_floats(const char* from, Format format) {
  if (format == Format::kBfloat16) return Vec(Bits(load_widened<uint16_t>(from)) << 16);
  return format == Format::kFloat16 ? load_float16(from) : load(from);
}

FD_INLINE bool any(Ints mask) {
#if defined(FD_AVX512)
  return _mm512_movepi32_mask(__m512i(mask));
#elif defined(FD_AVX2)
  return _mm256_movemask_ps(__m256(mask));
#else
  int found = 0;
  for (int i = 0; i < kLanes; ++i) found |= mask[i];
  return found;
#endif
}

FD_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// Adds the lanes from first to last. `fold_lanes` would round differently.
template <class V>
FD_INLINE auto sum_lanes(V v) {
  auto sum = v[0];
  for (int i = 1; i < kLanes; ++i) sum += v[i];
  return sum;
}

FD_INLINE float max_lane(Vec v) {
  float best = v[0];
  for (int i = 1; i < kLanes; ++i) best = v[i] > best ? v[i] : best;
  return best;
}

// Combines the lanes with `op`, half with half, which takes fewer steps than one by one.
template <int Half = kLanes / 2, class V, class Op>
FD_INLINE auto fold_lanes(V v, Op op) {
  V swapped{};
  FD_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) swapped[lane] = v[lane ^ Half];
  if constexpr (Half > 1)
    return fold_lanes<Half / 2>(op(v, swapped), op);
  else
    return op(v, swapped)[0];
}

// Below this exp_negative gives 0, which keeps slow subnormal numbers out of later products.
constexpr float kExpFloor = -80;

// e^x for x <= 0, to about one unit in the last place: 2^n * e^r with |r| <= ln(2) / 2.
FD_INLINE Vec exp_negative(Vec x) {
  const Vec rounder = splat(kRounder);
  const Vec shifted = mul_add(x, splat(1.44269504f), rounder);
  const Vec n = shifted - rounder;
  // ln(2) in two parts, the first so short that its product with n is exact.
  const Vec r = mul_add(n, splat(-1.42860682e-6f), mul_add(n, splat(-0x1.62e4p-1f), x));
  Vec series = splat(1.f / 5040);
  FD_UNROLL
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f})
    series = mul_add(series, r, splat(term));
  const Vec power = Vec((Bits(shifted) + 127) << 23);
  return x < kExpFloor ? Vec{} : series * power;
}

// Calls `body.template operator()<rows>()`, for a row count from 1 to Rows.
template <int Rows = kTileRows, class Body>
FD_INLINE void with_rows(int rows, Body&& body) {
  if (rows == Rows) return body.template operator()<Rows>();
  if constexpr (Rows > 1) with_rows<Rows - 1>(rows, body);
}

// Working memory that belongs to the calling thread. Each Tag has its own.
template <class Tag>
float* scratch(size_t floats) {
  auto& memory = per_thread<std::vector<float>, Tag>();
  if (memory.size() < floats + kLanes) memory.resize(floats + kLanes);
  return reinterpret_cast<float*>(round_up(reinterpret_cast<size_t>(memory.data()), sizeof(Vec)));
}

}  // namespace fd::FD_VARIANT
