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

inline void multiply(const float* a, const float* b, float* out, int size) {
  for (int i = 0; i < size; i += kLanes)
    store_up_to(out + i, load_up_to(a + i, size - i) * load_up_to(b + i, size - i), size - i);
}

FD_INLINE float inverse_rms(const float* x, float eps, int size) {
  Vec squares{};
  for (int i = 0; i < size; i += kLanes) {
    const Vec v = load_up_to(x + i, size - i);
    squares = mul_add(v, v, squares);
  }
  return 1 / std::sqrt(sum_lanes(squares) / size + eps);
}

inline void rms_norm(const float* x, const float* weight, float eps, float* out, int size) {
  const float scale = inverse_rms(x, eps, size);
  for (int i = 0; i < size; i += kLanes) {
    const int left = size - i;
    store_up_to(out + i, load_up_to(x + i, left) * scale * load_up_to(weight + i, left), left);
  }
}

inline void offset_rms_norm(const float* x, const float* weight, float offset, float eps,
                            float* out, int size) {
  const float scale = inverse_rms(x, eps, size);
  for (int i = 0; i < size; i += kLanes) {
    const int left = size - i;
    const Vec gain = weight ? load_up_to(weight + i, left) + offset : splat(1);
    store_up_to(out + i, load_up_to(x + i, left) * scale * gain, left);
  }
}

FD_INLINE Vec sigmoid(Vec x) {
  const Vec e = exp_negative(x < 0 ? x : -x);  // Never overflows, unlike exp(-x).
  return (x < 0 ? e : splat(1)) / (e + 1);
}

FD_INLINE Vec hyperbolic_tangent(Vec x) {
  const Vec size = x < 0 ? -x : x, square = x * x, e = exp_negative(-2 * size);
  // Near 0, 1 - e cancels. Below 1/4, five terms of the Taylor series are right to the last place.
  Vec series = splat(62.f / 2835);
  for (float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f})
    series = mul_add(series, square, splat(term));
  return size < .25f ? x * series : (x < 0 ? e - 1 : 1 - e) / (1 + e);
}

FD_INLINE Vec activated(Activation::Function function, Vec x) {
  switch (function) {
    case Activation::Function::kSilu:
      return x * sigmoid(x);
    case Activation::Function::kGeluTanh:
      // (1 + tanh(u)) / 2 is sigmoid(2u), so the first constant is 2 * sqrt(2 / pi).
      return x * sigmoid(1.59576912f * (x + .044715f * x * x * x));
    case Activation::Function::kRelu:
      return x < 0 ? Vec{} : x;
    case Activation::Function::kSigmoid:
      return sigmoid(x);
    default:
      return hyperbolic_tangent(x);
  }
}

inline void activate(const Activation& a, const float* x, float* out, int size) {
  for (int i = 0; i < size; i += kLanes) {
    const Vec input = load_up_to(x + i, size - i) * a.input_scale;
    store_up_to(out + i, activated(a.function, input) * a.output_scale, size - i);
  }
}

inline void gated_silu(const float* gate, const float* up, float* out, int size) {
  for (int i = 0; i < size; i += kLanes) {
    const Vec g = load_up_to(gate + i, size - i);
    store_up_to(out + i, g * sigmoid(g) * load_up_to(up + i, size - i), size - i);
  }
}

inline void gated(const Gating& gating, const float* gate, const float* up, float* out, int size) {
  if (!gating.is_clamped && gating.function == Activation::Function::kSilu)
    return gated_silu(gate, up, out, size);
  const Vec limit = splat(gating.limit);
  for (int i = 0; i < size; i += kLanes) {
    Vec g = load_up_to(gate + i, size - i), u = load_up_to(up + i, size - i);
    if (gating.is_clamped) {  // Each comparison is false for NaN, which therefore stays.
      g = g > limit ? limit : g, u = u > limit ? limit : u, u = u < -limit ? -limit : u;
      store_up_to(out + i, (u + 1) * g * sigmoid(gating.alpha * g), size - i);
    } else {
      store_up_to(out + i, activated(gating.function, g) * u, size - i);
    }
  }
}

// Rotates the pairs (a[i * Step], b[i * Step]).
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
