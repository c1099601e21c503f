// The arithmetic of attention, for one tile of queries and one span: scores, weights, and weighted
// sums of values. A score is one chain of multiply-adds over the head's numbers, and a sum one
// chain over the span's positions, so neither depends on the tile's shape or on its other queries.
//
// The products are never inlined, so that their loops have all the registers to themselves.
#pragma once

#include "cache_spans.h"
#include "rows.h"
#include "vec.h"

namespace fd::FD_VARIANT {

// A tile's scores, and then its weights, have a row for each query and a float for each position.
// A vector of keys can stick out of a span at either end, so each row has margins.
constexpr int kScoreStride = kSpan + 2 * kLanes;
// In int8, one more row has the scales of the values.
constexpr int kValueScalesAt = kTileRows * kScoreStride;

// Where number `d` of a tile's first query is. A tile is [vectors of a head, kTileRows, kLanes].
constexpr size_t query_offset(size_t d) { return d / kLanes * kLanes * kTileRows + d % kLanes; }

// The vectors of sums for each row. Few rows need more, or each multiply-add waits for the last.
constexpr int tile_vectors(int rows) { return 2 * rows < kTileRows ? 4 : 2; }

// Adds `factors[r * stride] * vectors[v]` to each of a tile's sums, which stay in registers.
template <int Rows, int Vectors>
FD_INLINE void add_to_sums(Vec (&sums)[Rows][Vectors], const float* factors, int stride,
                           const Vec* vectors) {
  FD_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const Vec factor = splat(factors[r * stride]);
    FD_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v] = mul_add(factor, vectors[v], sums[r][v]);
  }
}

template <int Rows, int Vectors>
FD_INLINE void clear_sums(Vec (&sums)[Rows][Vectors]) {
  FD_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = Vec{};
}

// A vector's worth of consecutive keys in one block.
struct Strip {
  const char* keys;
  const float* scales;  // Only in int8.
  int position;
};

// Lists the strips that have some of `positions`, and returns their count.
__attribute__((noinline)) inline int list_strips(const Cache& cache, const Span& span,
                                                 int item_bytes, Range positions, Strip* strips) {
  const int block_size = cache.block_size;
  int count = 0;
  for (int block = 0, first = span.blocks.first_position; first < positions.end;
       ++block, first += block_size) {
    const char* keys = span.blocks[block];
    const float* scales = reinterpret_cast<const float*>(keys + span.scales_at);
    for (int offset = 0; offset < block_size && first + offset < positions.end; offset += kLanes)
      if (first + offset + kLanes > positions.begin)
        strips[count++] = {keys + offset * item_bytes, scales + offset, first + offset};
  }
  return count;
}

// Scores `positions` for a tile of `queries`. Lanes past a block's end give junk, which the next
// strip overwrites or the softmax masks.
template <Format F, int Rows, class Ahead>
__attribute__((noinline)) void multiply_keys(const Cache& cache, const Span& span,
                                             const float* queries, Range positions, float* scores,
                                             Ahead ahead) {
  constexpr int kItem = cache_item_bytes(F), kVectors = tile_vectors(Rows);
  Strip strips[kSpan + kLanes + kVectors];
  const int count = list_strips(cache, span, kItem, positions, strips);
  std::fill_n(strips + count, kVectors - 1, strips[count - 1]);
  const size_t dim = cache.head_dim, stride = cache.key_stride * kItem;
  for (const Strip* group = strips; group < strips + count; group += kVectors) {
    Vec sums[Rows][kVectors];
    clear_sums(sums);
    for (size_t d = 0; d < dim; ++d) {
      ahead.template step<kVectors * kLanes * kItem>();
      Vec keys[kVectors];
      FD_UNROLL
      for (int v = 0; v < kVectors; ++v) keys[v] = load_cached<F>(group[v].keys + d * stride);
      add_to_sums(sums, queries + query_offset(d), kLanes, keys);
    }
    FD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* to = scores + group[v].position;
      Vec scales = splat(1);
      if (cache.format == Format::kInt8) {
        scales = load(group[v].scales);
        store(to + kValueScalesAt, load(group[v].scales + cache.scale_stride));
      }
      FD_UNROLL
      for (int r = 0; r < Rows; ++r) store(to + r * kScoreStride, sums[r][v] * scales);
    }
  }
  ahead.finish();
}

// Sums the values' numbers from `column` on, as many as fill the vectors.
template <Format F, int Rows, int Vectors, class Ahead>
FD_INLINE void multiply_columns(const Attention& a, const Span& span, const float* weights,
                                Range positions, int column, float* partials, Ahead& ahead) {
  constexpr int kItem = cache_item_bytes(F), kVectorBytes = kLanes * kItem;
  const int block_size = a.cache.block_size, floats = a.partial_floats();
  const size_t stride = a.cache.value_stride * kItem;
  Vec sums[Rows][Vectors];
  clear_sums(sums);
  for (int block = 0, first = span.blocks.first_position; first < positions.end;
       ++block, first += block_size) {
    const int begin = std::max(first, positions.begin);
    const int end = std::min(first + block_size, positions.end);
    if (begin >= end) continue;
    const char* row =
        span.blocks[block] + span.values_at + (begin - first) * stride + column * kItem;
    for (const float* weight = weights + begin; weight < weights + end; ++weight, row += stride) {
      ahead.template step<Vectors * kVectorBytes>();
      Vec values[Vectors];
      FD_UNROLL
      for (int v = 0; v < Vectors; ++v) values[v] = load_cached<F>(row + v * kVectorBytes);
      add_to_sums(sums, weight, kScoreStride, values);
    }
  }
  FD_UNROLL
  for (int r = 0; r < Rows; ++r) {
    FD_UNROLL
    for (int v = 0; v < Vectors; ++v)
      store(partials + r * floats + column + v * kLanes, sums[r][v]);
  }
}

// Writes each row's weighted sum of the values of `positions` into its partial.
template <Format F, int Rows, class Ahead>
__attribute__((noinline)) void multiply_values(const Attention& a, const Span& span,
                                               const float* weights, Range positions,
                                               float* partials, Ahead ahead) {
  constexpr int kVectors = tile_vectors(Rows);
  int column = 0;
  for (; column + kVectors * kLanes <= a.cache.value_stride; column += kVectors * kLanes)
    multiply_columns<F, Rows, kVectors>(a, span, weights, positions, column, partials, ahead);
  if (kVectors > 2 && column < a.cache.value_stride)
    multiply_columns<F, Rows, 2>(a, span, weights, positions, column, partials, ahead);
  ahead.finish();
}

// Replaces each score s by cap * tanh(s / cap). Here and below, `all` is whole vectors.
inline void cap_scores(float* scores, Range all, float cap) {
  for (int i = all.begin; i < all.end; i += kLanes)
    store(scores + i, hyperbolic_tangent(load(scores + i) / cap) * cap);
}

// Puts `fill` in the part of `all` that is outside `seen`.
FD_INLINE void mask_unseen(float* row, Range all, Range seen, float fill) {
  const auto mask = [&](int i) {
    const Ints positions = lane_numbers() + i;
    const Vec rest = positions < seen.end ? load(row + i) : splat(fill);
    store(row + i, positions >= seen.begin ? rest : splat(fill));
  };
  for (int i = all.begin; i < std::min(seen.begin, all.end); i += kLanes) mask(i);
  for (int i = all.end; i > std::max(seen.end, all.begin); i -= kLanes) mask(i - kLanes);
}

FD_INLINE float largest_score(const float* scores, Range all) {
  Vec best = splat(-kInf);
  for (int i = all.begin; i < all.end; i += kLanes) best = larger(load(scores + i), best);
  return fold_lanes(best, [](Vec a, Vec b) { return larger(a, b); });
}

// Replaces each x <= 0 by e^x, as 2^n * 2^r with |r| <= 1/2. It is shorter than `exp_negative` and
// nearly as exact. Several vectors take each step together, so that their latencies overlap.
template <int Count>
FD_INLINE void exponentiate(Vec (&x)[Count]) {
  const Vec log2_e = splat(1.44269504f), rounder = splat(kRounder + 127);  // The exponent's bias.
  Vec power[Count], r[Count], series[Count];
  FD_UNROLL
  for (int i = 0; i < Count; ++i) {
    const Vec shifted = mul_add(x[i], log2_e, rounder);
    power[i] = Vec(Bits(shifted) << 23);
    r[i] = mul_add(x[i], log2_e, rounder - shifted);
    series[i] = splat(0.0013264727f);
  }
  // The polynomial of this degree that is closest to 2^r: within 1.1e-7 of it.
  FD_UNROLL
  for (float term : {0.009671513f, 0.055507336f, 0.24022242f, 0.693147f, 1.f}) {
    FD_UNROLL
    for (int i = 0; i < Count; ++i) series[i] = mul_add(series[i], r[i], splat(term));
  }
  FD_UNROLL
  for (int i = 0; i < Count; ++i) x[i] = x[i] < kExpFloor ? Vec{} : series[i] * power[i];
}

// Turns `Count` vectors of scores from `first` on into weights, and adds them to `sum`. If the
// values are codes, the weights that are stored include the values' `scales`.
template <int Count>
FD_INLINE void weigh_vectors(float* scores, int first, float max, const float* scales, Vec& sum) {
  Vec weights[Count];
  FD_UNROLL
  for (int v = 0; v < Count; ++v) weights[v] = load(scores + first + v * kLanes) - max;
  exponentiate(weights);
  FD_UNROLL
  for (int v = 0; v < Count; ++v) {
    const int at = first + v * kLanes;
    sum += weights[v];
    store(scores + at, scales ? weights[v] * load(scales + at) : weights[v]);
  }
}

// Turns a row of scores into weights, and returns their sum.
FD_INLINE float weigh_row(float* scores, Range all, float max, const float* scales) {
  constexpr int kTogether = kTileRows / 3;
  Vec sum{};
  int i = all.begin;
  for (; i + kTogether * kLanes <= all.end; i += kTogether * kLanes)
    weigh_vectors<kTogether>(scores, i, max, scales, sum);
  for (; i < all.end; i += kLanes) weigh_vectors<1>(scores, i, max, scales, sum);
  return fold_lanes(sum, [](Vec a, Vec b) { return a + b; });
}

// Turns the scores of `positions` into weights, which are 0 outside what each row has `seen`.
// Writes each row's largest score and sum of weights into its partial.
inline void softmax_tile(const Attention& a, int rows, Range positions, const Range* seen,
                         float* scores, float* partials) {
  const Range all{positions.begin / kLanes * kLanes, int(round_up(positions.end, kLanes))};
  const int floats = a.partial_floats();
  float* max_and_sum = partials + a.cache.value_stride;
  const float* scales = a.cache.format == Format::kInt8 ? scores + kValueScalesAt : nullptr;
  // In two loops, so that no row's weights have to wait for its largest score.
  for (int r = 0; r < rows; ++r) {
    float* row = scores + r * kScoreStride;
    if (a.soft_cap > 0) cap_scores(row, all, a.soft_cap);
    mask_unseen(row, all, seen[r], -kInf);
    max_and_sum[r * floats] = largest_score(row, all);
  }
  for (int r = 0; r < rows; ++r) {
    float* row = scores + r * kScoreStride;
    const float sum = weigh_row(row, all, max_and_sum[r * floats], scales);
    max_and_sum[r * floats + 1] = seen[r].size() > 0 ? sum : 0;
    mask_unseen(row, all, seen[r], 0);  // An unseen position's scale may be NaN.
  }
}

// One partial for each of `rows` queries, over the positions that each has `seen`. While the keys
// are read, `first` prefetches, and while the values are, `second`.
template <Format F, class Ahead>
void attend_tile(const Attention& a, const Span& span, const float* queries, int rows,
                 const Range* seen, float* partials, const Ahead& first, const Ahead& second) {
  const Range positions{seen[0].begin, seen[rows - 1].end};
  alignas(Vec) float memory[kValueScalesAt + kScoreStride];
  float* scores = memory + kLanes;
  with_rows(rows, [&]<int Rows>() {
    multiply_keys<F, Rows>(a.cache, span, queries, positions, scores, first);
  });
  softmax_tile(a, rows, positions, seen, scores, partials);
  with_rows(rows, [&]<int Rows>() {
    multiply_values<F, Rows>(a, span, scores, positions, partials, second);
  });
}

}  // namespace fd::FD_VARIANT
