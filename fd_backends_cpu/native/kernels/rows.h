// Kernels that work on one row of activations.
#pragma once

#include "vec.h"

namespace fd::FD_VARIANT {

inline void add(const float* a, const float* b, float* out, int size) {
  for (int i = 0; i < size; i += kLanes)
    store_up_to(out + i, load_up_to(a + i, size - i) + load_up_to(b + i, size - i), size - i);
}

// base + factor * x, or without a base the product alone.
inline void add_scaled(const float* base, const float* x, float factor, float* out, int size) {
  for (int i = 0; i < size; i += kLanes) {
    const Vec product = load_up_to(x + i, size - i) * factor;
    store_up_to(out + i, base ? load_up_to(base + i, size - i) + product : product, size - i);
  }
}

inline void rms_norm(const float* x, const float* weight, float eps, float* out, int size) {
  Vec squares{};
  for (int i = 0; i < size; i += kLanes) {
    const Vec v = load_up_to(x + i, size - i);
    squares = mul_add(v, v, squares);
  }
  const float scale = 1 / std::sqrt(sum_lanes(squares) / size + eps);
  for (int i = 0; i < size; i += kLanes) {
    const int left = size - i;
    store_up_to(out + i, load_up_to(x + i, left) * scale * load_up_to(weight + i, left), left);
  }
}

inline void gated_silu(const float* gate, const float* up, float* out, int size) {
  for (int i = 0; i < size; i += kLanes) {
    const Vec g = load_up_to(gate + i, size - i);
    const Vec e = exp_negative(g < 0 ? g : -g);  // Never overflows, unlike exp(-g).
    const Vec sigmoid = (g < 0 ? e : splat(1)) / (e + 1);
    store_up_to(out + i, g * sigmoid * load_up_to(up + i, size - i), size - i);
  }
}

// Turns the pairs (a[i * Step], b[i * Step]).
template <int Step>
FD_INLINE void rotate(float* a, float* b, const float* cos, const float* sin, int count) {
  for (int i = 0; i < count; ++i) {
    const float first = a[i * Step], second = b[i * Step];
    a[i * Step] = first * cos[i] - second * sin[i];
    b[i * Step] = second * cos[i] + first * sin[i];
  }
}

inline void rope(const Rope& r, const float* qkv, const float* angles, float* out) {
  std::memcpy(out, qkv, sizeof(float) * (r.heads + 2 * r.kv_heads) * r.head_dim);
  for (int h = 0; h < r.heads + r.kv_heads; ++h) {
    float* head = out + h * r.head_dim;
    if (r.query_norm)
      rms_norm(head, h < r.heads ? r.query_norm : r.key_norm, r.eps, head, r.head_dim);
    if (r.interleaved)
      rotate<2>(head, head + 1, angles, angles + r.angles, r.angles);
    else
      rotate<1>(head, head + r.angles, angles, angles + r.angles, r.angles);
  }
}

}  // namespace fd::FD_VARIANT
