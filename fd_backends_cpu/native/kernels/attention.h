// Causal attention over the paged cache. A query is one head of one token, and a tile is a few
// queries that share a key head. A score is one chain of multiply-adds over the head's values, and
// an output one chain over a span's positions, so neither depends on the rest of the tile.
#pragma once

#include "cache_types.h"
#include "rows.h"
#include "vec.h"

namespace fd::FD_VARIANT {

// A vector of keys can stick out of a span at either end, so each row of scores has margins.
constexpr int kScoreStride = kSpan + 2 * kLanes;

// One sequence's view of one key head.
struct Context {
  const Cache& cache;
  const int32_t* block_table;
  int kv_head;
  int length;  // The positions that these queries' last one has behind it, and its own.
  bool cold;   // Whether this is the first tile to read the span, which is then not in cache yet.

  const char* keys(int block) const { return cache.keys(block_table[block], kv_head); }
  const char* values(int block) const { return cache.values(block_table[block], kv_head); }
  const float* scales(int block) const { return cache.scales(block_table[block], kv_head); }
};

// A vector's worth of consecutive keys in one block.
struct Strip {
  const char* keys;
  const float* scales;  // Only in int8.
  int position;
};

inline int list_strips(const Context& c, Range positions, Strip* strips) {
  const int block_size = c.cache.block_size, item = cache_item_bytes(c.cache.format);
  int count = 0;
  for (int block = positions.begin / block_size; block * block_size < positions.end; ++block)
    for (int offset = 0; offset < block_size; offset += kLanes) {
      const int position = block * block_size + offset;
      if (position < positions.end && position + kLanes > positions.begin)
        strips[count++] = {c.keys(block) + offset * item,
                           c.cache.scale_stride ? c.scales(block) + offset : nullptr, position};
    }
  return count;
}

// Fills scores[r * kScoreStride + position - origin]. Lanes past a block's end give junk, which the
// next strip overwrites or the softmax masks. In int8, the row after the last gets the scales of
// the values.
template <Format F, int Rows, bool Cold>
void multiply_keys(const Context& c, const float* queries, Range positions, int origin,
                   float* scores) {
  constexpr int kItem = cache_item_bytes(F);
  Strip strips[kSpan + kLanes];
  const int count = list_strips(c, positions, strips);
  const size_t dim = c.cache.head_dim, stride = c.cache.key_stride * kItem,
               to_values = c.cache.values_at;
  for (int s = 0; s < count; s += 2) {
    const Strip a = strips[s], b = strips[std::min(s + 1, count - 1)];
    const char* later = strips[std::min(s + 2, count - 1)].keys;
    Vec sums[Rows][2];
    FD_UNROLL
    for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = Vec{};
    for (size_t d = 0; d < dim; ++d) {
      if (Cold && d % (4 / kItem) == 0) {  // Once for each cache line, in blocks of 16.
        __builtin_prefetch(later + d * stride, 0, 2);
        __builtin_prefetch(a.keys + to_values + d * stride, 0, 2);
        if constexpr (sizeof(Vec) == kCacheLine)
          __builtin_prefetch(b.keys + to_values + d * stride, 0, 2);
      }
      const Vec first = load_cached<F>(a.keys + d * stride);
      const Vec second = load_cached<F>(b.keys + d * stride);
      FD_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec q = splat(queries[r * dim + d]);
        add_product(sums[r][0], q, first);
        add_product(sums[r][1], q, second);
      }
    }
    const auto finish = [&](const Strip& strip, int r, Vec sum) {
      if constexpr (F == Format::kInt8) sum *= load(strip.scales);
      store(scores + r * kScoreStride + (strip.position - origin), sum);
    };
    FD_UNROLL
    for (int r = 0; r < Rows; ++r) finish(a, r, sums[r][0]), finish(b, r, sums[r][1]);
    if constexpr (F == Format::kInt8)
      for (const Strip& strip : {a, b})
        store(scores + Rows * kScoreStride + (strip.position - origin),
              load(strip.scales + c.cache.scale_stride));
  }
}

// Replaces each score s by cap * tanh(s / cap).
inline void cap_scores(float* scores, Range seen, float cap) {
  for (int i = seen.begin; i < seen.end; i += kLanes) {
    const Vec ratios = load_up_to(scores + i, seen.end - i) / cap;
    store_up_to(scores + i, hyperbolic_tangent(ratios) * cap, seen.end - i);
  }
}

// Turns scores into weights: 0 in `all` outside `seen`. Writes the largest score and the weights'
// sum.
inline void weigh(float* scores, Range all, Range seen, float* max_and_sum) {
  const int begin = all.begin / kLanes * kLanes, end = round_up(all.end, kLanes);
  if (seen.size() <= 0) {
    std::fill(scores + begin, scores + end, 0.f);
    max_and_sum[0] = -kInf;
    max_and_sum[1] = 0;
    return;
  }
  std::fill(scores + begin, scores + seen.begin, -kInf);
  std::fill(scores + seen.end, scores + end, -kInf);
  Vec best = splat(-kInf), sum{};
  for (int i = begin; i < end; i += kLanes) best = larger(load(scores + i), best);
  const float max = max_lane(best);
  for (int i = begin; i < end; i += kLanes) {
    const Vec weights = exp_negative(load(scores + i) - max);
    store(scores + i, weights);
    sum += weights;
  }
  max_and_sum[0] = max;
  max_and_sum[1] = sum_lanes(sum);
}

// The keys of the block that lies a span after this one, if they will be read and are not in cache.
// Fetching them while this block's values are summed keeps the memory busy in both halves of a
// span.
inline const char* keys_to_fetch(const Context& c, int block) {
  const int later = block + ceil_div(kSpan, c.cache.block_size);
  return c.keys(c.cold && later * c.cache.block_size < c.length ? later : block);
}

template <Format F, int Rows>
void multiply_values(const Context& c, const float* weights, Range positions, int origin,
                     float* partials, int partial_floats) {
  constexpr int kItem = cache_item_bytes(F), kVector = kLanes * kItem;
  const int block_size = c.cache.block_size, stride = c.cache.value_stride;
  for (int d = 0; d < stride; d += 2 * kLanes) {
    Vec sums[Rows][2];
    FD_UNROLL
    for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = Vec{};
    const float* weight = weights + (positions.begin - origin);
    for (int p = positions.begin, block = p / block_size; p < positions.end; ++block) {
      const char* value = c.values(block) + ((p - block * block_size) * stride + d) * kItem;
      const int end = std::min(positions.end, (block + 1) * block_size);
      const char* ahead = keys_to_fetch(c, block) + d * block_size * kItem;
      if (F == Format::kInt8 && d == 0) {
        const char* scales = ahead + c.cache.scales_at;
        __builtin_prefetch(scales, 0, 2);
        __builtin_prefetch(scales + c.cache.scale_stride * sizeof(float), 0, 2);
      }
      for (; p < end; ++p, ++weight, value += stride * kItem, ahead += 2 * kVector) {
        if constexpr (F != Format::kFloat32) __builtin_prefetch(ahead, 0, 2);
        const Vec first = load_cached<F>(value), second = load_cached<F>(value + kVector);
        FD_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Vec w = splat(weight[r * kScoreStride]);
          add_product(sums[r][0], w, first);
          add_product(sums[r][1], w, second);
        }
      }
    }
    FD_UNROLL
    for (int r = 0; r < Rows; ++r) {
      store(partials + r * partial_floats + d, sums[r][0]);
      store(partials + r * partial_floats + d + kLanes, sums[r][1]);
    }
  }
}

// Multiplies the weights of `positions` by the scales of their values, whose codes are then summed.
inline void scale_weights(float* weights, const float* scales, Range positions) {
  for (int i = positions.begin; i < positions.end; i += kLanes) {
    const int count = positions.end - i;
    store_up_to(weights + i, load_up_to(weights + i, count) * load_up_to(scales + i, count), count);
  }
}

inline void clear_partial(const Attention& a, float* partial) {
  std::fill_n(partial, a.partial_floats(), 0.f);
  partial[a.cache.value_stride] = -kInf;
}

inline void merge_partial(const Attention& a, float* total, const float* part) {
  const int size = a.cache.value_stride;
  if (part[size + 1] == 0) return;  // The query sees nothing of this span.
  const float max = std::max(total[size], part[size]);
  const Vec old_share = exp_negative(splat(total[size] - max));
  const Vec new_share = exp_negative(splat(part[size] - max));
  for (int d = 0; d < size; d += kLanes)
    store(total + d, mul_add(load(total + d), old_share, load(part + d) * new_share));
  total[size] = max;
  total[size + 1] = total[size + 1] * old_share[0] + part[size + 1] * new_share[0];
}

// Queries are numbered token by token, and within a token by the heads that share `kv_head`.
inline void write_output(const Attention& a, int first_row, int kv_head, int query,
                         const float* total) {
  const int dim = a.cache.value_dim(), head = kv_head * a.group() + query % a.group();
  float* out = a.out + (size_t(first_row + query / a.group()) * a.heads + head) * dim;
  float sum = total[a.cache.value_stride + 1];
  // The sink joins once, after all spans. If its weight overflows, the output is rightly 0.
  if (a.sinks) sum += std::exp(a.sinks[head] - total[a.cache.value_stride]);
  for (int d = 0; d < dim; d += kLanes) store_up_to(out + d, load(total + d) / sum, dim - d);
}

inline const float* gather_queries(const Attention& a, const Queries& q, int kv_head) {
  const int dim = a.cache.head_dim, size = a.group() * dim;
  float* queries = scratch<struct ScaledQueries>(size_t(q.rows.size()) * size);
  for (int t = 0; t < q.rows.size(); ++t) {
    const float* row = a.qkv + size_t(q.rows.begin + t) * a.qkv_floats();
    for (int i = 0; i < size; ++i) queries[t * size + i] = row[kv_head * size + i] * a.scale;
  }
  return queries;
}

// The positions of `span` that a query sees.
inline Range seen_in(const Attention& a, const Queries& q, int query, int span) {
  const int origin = span * kSpan, end = q.first_position + query / a.group() + 1;
  return {std::max(origin, end - a.window), std::min(origin + kSpan, end)};
}

// One partial for each of the queries in `tile`, over the part of `span` that it sees.
template <Format F>
void attend_tile(const Attention& a, const Queries& q, const Context& c, const float* queries,
                 Range tile, int span, float* partials) {
  const int origin = span * kSpan, floats = a.partial_floats();
  const auto seen_by = [&](int query) { return seen_in(a, q, query, span); };
  const Range all{seen_by(tile.begin).begin, seen_by(tile.end - 1).end};
  if (all.size() <= 0) {
    for (int r = 0; r < tile.size(); ++r) clear_partial(a, partials + r * floats);
    return;
  }
  alignas(Vec) float memory[(kTileRows + 1) * kScoreStride];
  float* scores = memory + kLanes;
  queries += tile.begin * a.cache.head_dim;
  with_rows(tile.size(), [&]<int Rows>() {
    (c.cold ? multiply_keys<F, Rows, true> : multiply_keys<F, Rows, false>)(c, queries, all, origin,
                                                                            scores);
  });
  const auto in_span = [&](Range r) { return Range{r.begin - origin, r.end - origin}; };
  for (int r = 0; r < tile.size(); ++r) {
    float* row = scores + r * kScoreStride;
    const Range seen = in_span(seen_by(tile.begin + r));
    if (a.soft_cap > 0) cap_scores(row, seen, a.soft_cap);
    weigh(row, in_span(all), seen, partials + r * floats + a.cache.value_stride);
    if constexpr (F == Format::kInt8) scale_weights(row, scores + tile.size() * kScoreStride, seen);
  }
  with_rows(tile.size(), [&]<int Rows>() {
    multiply_values<F, Rows>(c, scores, all, origin, partials, floats);
  });
}

inline void attend_queries(const Attention& a, const Queries& q, int kv_head, const float* queries,
                           int span, float* partials) {
  const int count = q.rows.size() * a.group(), length = q.first_position + q.rows.size();
  with_cache_format(a.cache.format, [&]<Format F>() {
    for (int first = 0; first < count; first += kTileRows)
      attend_tile<F>(a, q, {a.cache, q.block_table, kv_head, length, first == 0}, queries,
                     {first, std::min(count, first + kTileRows)}, span,
                     partials + first * a.partial_floats());
  });
}

// `each_span` is `attend_queries`, or its counterpart for queries in another layout.
FD_INLINE void attend_all_spans(const Attention& a, const Queries& q, int kv_head,
                                const float* queries, decltype(attend_queries) each_span) {
  const int count = q.rows.size() * a.group(), floats = a.partial_floats();
  float* totals = scratch<struct Partials>(2 * size_t(count) * floats);
  float* parts = totals + count * floats;
  for (int i = 0; i < count; ++i) clear_partial(a, totals + i * floats);
  const int first_span = std::max(0, q.first_position + 1 - a.window) / kSpan;
  for (int span = first_span; span * kSpan < q.first_position + q.rows.size(); ++span) {
    each_span(a, q, kv_head, queries, span, parts);
    for (int i = 0; i < count; ++i) merge_partial(a, totals + i * floats, parts + i * floats);
  }
  for (int i = 0; i < count; ++i) write_output(a, q.rows.begin, kv_head, i, totals + i * floats);
}

inline void attend(const Attention& a, const Queries& q, int kv_head) {
  attend_all_spans(a, q, kv_head, gather_queries(a, q, kv_head), attend_queries);
}

inline void attend_span(const Attention& a, const Queries& q, int kv_head, int span,
                        float* partials) {
  attend_queries(a, q, kv_head, gather_queries(a, q, kv_head), span, partials);
}

inline void merge_spans(const Attention& a, int row, int kv_head, int spans,
                        const float* partials) {
  const int floats = a.partial_floats();
  float* total = scratch<struct Partials>(floats);
  for (int i = 0; i < a.group(); ++i) {
    clear_partial(a, total);
    for (int span = 0; span < spans; ++span)
      merge_partial(a, total, partials + (span * a.group() + i) * floats);
    write_output(a, row, kv_head, i, total);
  }
}

}  // namespace fd::FD_VARIANT
