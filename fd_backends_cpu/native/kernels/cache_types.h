// Writing keys and values in the cache's type, and reading them back as floats.
// fd_backends.contract.AttentionOptions.kv_cache_dtype defines the rounding.
#pragma once

#include "vec.h"

namespace fd::FD_VARIANT {

// Calls `body.template operator()<format>()`, for a format that a cache may have.
template <class Body>
FD_INLINE void with_cache_format(Format format, Body&& body) {
  switch (format) {
    case Format::kFloat16:
      return body.template operator()<Format::kFloat16>();
    case Format::kBfloat16:
      return body.template operator()<Format::kBfloat16>();
    case Format::kInt8:
      return body.template operator()<Format::kInt8>();
    default:
      return body.template operator()<Format::kFloat32>();
  }
}

// A vector of cached values. Codes come without their scale.
template <Format F>
FD_INLINE Vec load_cached(const char* from) {
  if constexpr (F == Format::kInt8)
    return __builtin_convertvector(load_widened<int8_t>(from), Vec);
  else
    return load_floats(from, F);
}

// Each lane's nearest value of the type, in its low bits. One that is out of range becomes NaN.
template <Format F>
FD_INLINE Bits narrowed(Vec x, float scale) {
  const Bits bits = Bits(x), magnitude = bits & 0x7fffffff;
  if constexpr (F == Format::kInt8) {
    return Bits(x / scale + kRounder) - Bits(splat(kRounder));
  } else if constexpr (F == Format::kBfloat16) {
    const Bits rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return magnitude < 0x7f7f8000 ? rounded : Bits{} + 0x7fc0;
  } else if constexpr (F == Format::kFloat16) {
    // The exponent biases differ by 112. A sum with 0.5 has the last place of a subnormal float16.
    const Bits normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const Bits subnormal = Bits(Vec(magnitude) + .5f) - Bits(splat(.5f));
    const Bits rounded = (Vec(magnitude) < 0x1p-14f ? subnormal : normal) | (bits >> 16 & 0x8000);
    return Vec(magnitude) < 65520.f ? rounded : Bits{} + 0x7e00;
  } else {
    return bits;
  }
}

// The scale of a key's or a value's int8 codes. It is NaN unless all its numbers are finite.
inline float code_scale(const float* x, int size) {
  Ints peaks = Ints(splat(1e-30f));  // Compared as integers, NaN is the largest magnitude.
  for (int i = 0; i < size; i += kLanes) {
    const Ints magnitudes = Ints(load_up_to(x + i, size - i)) & 0x7fffffff;
    peaks = magnitudes > peaks ? magnitudes : peaks;
  }
  const int32_t bits = fold_lanes(peaks, [](Ints a, Ints b) { return a > b ? a : b; });
  const float peak = load<float>(&bits);
  return peak / 127 + (peak - peak);  // The difference turns infinity into NaN.
}

// Stores one key or value with its numbers `step` places apart, and in int8 its scale.
template <Format F>
void write_vector(const float* x, int size, char* to, size_t step, float* scale_at) {
  constexpr int kItem = cache_item_bytes(F);
  using Item =
      std::conditional_t<kItem == 4, uint32_t, std::conditional_t<kItem == 2, uint16_t, uint8_t>>;
  float scale = 1;
  if constexpr (F == Format::kInt8) scale = *scale_at = code_scale(x, size);
  for (int first = 0; first < size; first += kLanes) {
    const Bits rounded = narrowed<F>(load_up_to(x + first, size - first), scale);
    Item items[kLanes];
    for (int i = 0; i < kLanes; ++i) items[i] = rounded[i];
    const int count = std::min(kLanes, size - first);
    if (step == 1 && count == kLanes)
      std::memcpy(to + first * kItem, items, sizeof items);
    else
      for (int i = 0; i < count; ++i)
        std::memcpy(to + (first + i) * step * kItem, items + i, kItem);
  }
}

// Stores one token. `keys` has its key heads, and then its value heads.
inline void write_slot(const Cache& cache, int slot, const float* keys) {
  const int block = slot / cache.block_size, offset = slot % cache.block_size;
  const int dim = cache.head_dim, value_dim = cache.value_dim();
  const float* values = keys + cache.kv_heads * dim;
  with_cache_format(cache.format, [&]<Format F>() {
    constexpr int kItem = cache_item_bytes(F);
    for (int head = 0; head < cache.kv_heads; ++head) {
      char* key = cache.keys(block, head) + offset * kItem;
      char* value = cache.values(block, head) + offset * cache.value_stride * kItem;
      if (cache.latent_dim) {
        value = cache.latent_row(block, head, offset);
        key = value + value_dim * kItem;
      }
      float* scales = F == Format::kInt8 ? cache.scales(block, head) + offset : nullptr;
      write_vector<F>(keys + head * dim, dim, key, cache.latent_dim ? 1 : cache.key_stride, scales);
      write_vector<F>(values + head * value_dim, value_dim, value, 1,
                      scales ? scales + cache.scale_stride : nullptr);
    }
  });
}

// Converts a row of a narrow latent cache to `key_stride` floats.
inline void widen_latent_row(const Cache& cache, int block, int head, int offset, float* out) {
  const char* row = cache.latent_row(block, head, offset);
  with_cache_format(cache.format, [&]<Format F>() {
    for (int d = 0; d < cache.key_stride; d += kLanes) {
      Vec numbers = load_cached<F>(row + d * cache_item_bytes(F));
      if constexpr (F == Format::kInt8) {
        const float* scales = cache.scales(block, head) + offset;
        const Ints is_value = lane_numbers() + d < cache.latent_dim;
        numbers *= is_value != 0 ? splat(scales[cache.scale_stride]) : splat(*scales);
      }
      store(out + d, numbers);
    }
  });
}

}  // namespace fd::FD_VARIANT
