// The kernels that carry a state along one sequence: the causal convolution and the delta rule.
//
// Exactness: a lane works on one column, and does the same operations for a row whether the state
// before it comes from a slot or from the row above. So chunking changes no bit.
#pragma once

#include "rows.h"

namespace fd::FD_VARIANT {

inline void convolve(const Convolution& c, const StateRows& sequence, Range columns) {
  const int taps = c.taps, kept = taps - 1, width = c.width, size = columns.size(),
            first = sequence.rows.begin;
  const auto in_slot = [&](size_t slot, int row) {
    return c.states + (slot * kept + row) * c.width + columns.begin;
  };
  // A copy, because a row may write the slot that later rows of the sequence still need.
  float* earlier = scratch<Convolution>(size_t(kept) * size);
  for (int row = 0; row < kept; ++row) {
    if (sequence.read < 0)
      std::fill_n(earlier + row * size, size, 0.f);
    else
      std::copy_n(in_slot(sequence.read, row), size, earlier + row * size);
  }
  const auto input = [&](int row) {
    return row < first ? earlier + (row - first + kept) * size
                       : c.x + size_t(row) * c.width + columns.begin;
  };

  std::vector<const float*> window(taps);
  const float* weight = c.weight + columns.begin;
  for (int row = first; row < sequence.rows.end; ++row) {
    float* out = c.out + size_t(row) * c.width + columns.begin;
    for (int tap = 0; tap < taps; ++tap) window[tap] = input(row - kept + tap);
    const float* next = input(std::min(row + 1, sequence.rows.end - 1));
    for (int i = 0; i < size; i += kLanes) {
      __builtin_prefetch(next + i);
      Vec sum{};
      for (int tap = 0; tap < taps; ++tap)
        sum = mul_add(load_up_to(window[tap] + i, size - i),
                      load_up_to(weight + tap * width + i, size - i), sum);
      store_up_to(out + i, sum * sigmoid(sum), size - i);
    }
    if (const int slot = sequence.write[row]; slot >= 0)
      for (int i = 0; i < kept; ++i) std::copy_n(window[i + 1], size, in_slot(slot, i));
  }
}

inline void prepare_delta_row(const DeltaRule& r, size_t row) {
  const float *qkv = r.qkv + row * r.qkv_width(), *gates = r.gates + row * 2 * r.value_heads;
  float* out = r.prepared + row * r.prepared_width();
  for (int head = 0; head < 2 * r.key_heads; ++head, qkv += r.key_dim, out += r.key_dim) {
    // The inverse of the RMS is sqrt(key_dim) times that of the length.
    const float inverse = inverse_rms(qkv, r.eps / r.key_dim, r.key_dim);
    const float divisor = head < r.key_heads ? r.key_dim : std::sqrt(float(r.key_dim));
    add_scaled(nullptr, qkv, inverse / divisor, out, r.key_dim);
  }
  for (int head = 0; head < r.value_heads; ++head) {
    const float time = gates[r.value_heads + head] + r.dt_bias[head];
    const float softplus = std::max(time, 0.f) + std::log1p(std::exp(-std::abs(time)));
    const float exponent = -std::exp(r.a_log[head]) * softplus;
    out[2 * head] = exponent < kExpFloor ? 0 : std::exp(exponent);
    out[2 * head + 1] = 1 / (1 + std::exp(-gates[head]));
  }
}

// A head's state is cut into strips of columns, each stored as [key_dim, its width]. A strip of 128
// keys stays in the L1 cache, and three sums for each of its vectors stay in registers.
constexpr int kStripVectors = kTileRows >= 12 ? 4 : 2;
constexpr int kStrip = kStripVectors * kLanes;

// Advances one strip through a sequence's rows. One pass over the strip updates it, queries it,
// and multiplies it by the next row's key.
template <bool Whole>
void advance_strip(const DeltaRule& r, const StateRows& sequence, int head, int column) {
  const int dim = r.key_dim, width = Whole ? kStrip : r.value_dim - column;
  const size_t floats = size_t(dim) * width, stride = r.prepared_width();
  const auto get = [&](const float* from, int v) {
    return load_up_to(from + v * kLanes, width - v * kLanes);
  };
  const auto in_slot = [&](size_t slot) {
    return r.states + ((slot * r.value_heads + head) * r.value_dim + column) * dim;
  };
  const float* queries = r.prepared + head / (r.value_heads / r.key_heads) * dim;
  const float* keys = queries + r.key_heads * dim;
  const float* factors = r.prepared + 2 * (r.key_heads * dim + head);
  const float* values = r.qkv + 2 * r.key_heads * dim + head * r.value_dim + column;

  float* unsaved = scratch<DeltaRule>(floats);
  if (sequence.read < 0) std::fill_n(unsaved, floats, 0.f);
  const float* from = sequence.read < 0 ? unsaved : in_slot(sequence.read);
  Vec recalled[kStripVectors] = {};  // key @ state, before the row's decay.
  for (int i = 0; i < dim; ++i) {
    const Vec key = splat(keys[sequence.rows.begin * stride + i]);
    FD_UNROLL
    for (int v = 0; v < kStripVectors; ++v)
      recalled[v] = mul_add(key, get(from + i * width, v), recalled[v]);
  }

  for (size_t row = sequence.rows.begin, last = sequence.rows.end - 1; row <= last; ++row) {
    const float *query = queries + row * stride, *key = keys + row * stride;
    const float* next_key = keys + std::min(row + 1, last) * stride;
    const size_t ahead = std::min(row + 2, last);
    prefetch<kL1>(queries + ahead * stride, dim);
    prefetch<kL1>(keys + ahead * stride, dim);
    prefetch<kL1>(factors + ahead * stride, 1);
    prefetch<kL1>(values + ahead * r.qkv_width(), width);
    // Decoding is bound by memory, so the first row's pass fetches the strip that comes next.
    const float* next_strip = from + (row == size_t(sequence.rows.begin) ? floats : 0);

    const Vec decay = splat(factors[row * stride]), beta = splat(factors[row * stride + 1]);
    Vec update[kStripVectors], result[kStripVectors] = {};
    FD_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      update[v] = beta * (get(values + row * r.qkv_width(), v) - decay * recalled[v]);
      recalled[v] = Vec{};
    }
    float* to = sequence.write[row] < 0 ? unsaved : in_slot(sequence.write[row]);
    for (int i = 0; i < dim; ++i) {
      const Vec q = splat(query[i]), k = splat(key[i]), next_k = splat(next_key[i]);
      if (row == last)
        for (int at = 0; at < kStrip; at += kCacheLine / 4)
          __builtin_prefetch(next_strip + i * width + at, 1, 2);
      FD_UNROLL
      for (int v = 0; v < kStripVectors; ++v) {
        const Vec state = mul_add(k, update[v], decay * get(from + i * width, v));
        store_up_to(to + i * width + v * kLanes, state, width - v * kLanes);
        result[v] = mul_add(q, state, result[v]);
        recalled[v] = mul_add(next_k, state, recalled[v]);
      }
    }
    float* out = r.out + (row * r.value_heads + head) * r.value_dim + column;
    FD_UNROLL
    for (int v = 0; v < kStripVectors; ++v)
      store_up_to(out + v * kLanes, result[v], width - v * kLanes);
    from = to;
  }
}

inline void advance_delta_head(const DeltaRule& r, const StateRows& sequence, int head) {
  int column = 0;
  for (; column + kStrip <= r.value_dim; column += kStrip)
    advance_strip<true>(r, sequence, head, column);
  if (column < r.value_dim) advance_strip<false>(r, sequence, head, column);
}

}  // namespace fd::FD_VARIANT
