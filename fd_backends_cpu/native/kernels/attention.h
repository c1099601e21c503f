// Causal attention over the paged cache. A query is one head of one token, and a tile is a few
// queries that share a key head. A score is one chain of multiply-adds over the head's values, and
// an output one chain over a span's positions, so neither depends on the rest of the tile.
#pragma once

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
  bool cold;  // Whether this is the first tile to read the span, which is then not in cache yet.

  const float* keys(int block) const { return cache.keys(block_table[block], kv_head); }
  const float* values(int block) const { return cache.values(block_table[block], kv_head); }
};

// A vector's worth of consecutive keys in one block.
struct Strip {
  const float* keys;
  int position;
};

inline int list_strips(const Context& c, Range positions, Strip* strips) {
  const int block_size = c.cache.block_size;
  int count = 0;
  for (int block = positions.begin / block_size; block * block_size < positions.end; ++block)
    for (int offset = 0; offset < block_size; offset += kLanes) {
      const int position = block * block_size + offset;
      if (position < positions.end && position + kLanes > positions.begin)
        strips[count++] = {c.keys(block) + offset, position};
    }
  return count;
}

// Fills scores[r * kScoreStride + position - origin]. Lanes past a block's end give junk, which the
// next strip overwrites or the softmax masks.
template <int Rows, bool Cold>
void multiply_keys(const Context& c, const float* queries, Range positions, int origin,
                   float* scores) {
  Strip strips[kSpan + kLanes];
  const int count = list_strips(c, positions, strips);
  const size_t dim = c.cache.head_dim, stride = c.cache.key_stride,
               to_values = c.cache.key_floats();
  for (int s = 0; s < count; s += 2) {
    const Strip a = strips[s], b = strips[std::min(s + 1, count - 1)];
    const float* later = strips[std::min(s + 2, count - 1)].keys;
    Vec sums[Rows][2];
    FD_UNROLL
    for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = Vec{};
    for (size_t d = 0; d < dim; ++d) {
      if constexpr (Cold) {
        __builtin_prefetch(later + d * stride, 0, 2);
        __builtin_prefetch(a.keys + to_values + d * stride, 0, 2);
        if constexpr (sizeof(Vec) == kCacheLine)
          __builtin_prefetch(b.keys + to_values + d * stride, 0, 2);
      }
      const Vec first = load(a.keys + d * stride), second = load(b.keys + d * stride);
      FD_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec q = splat(queries[r * dim + d]);
        add_product(sums[r][0], q, first);
        add_product(sums[r][1], q, second);
      }
    }
    FD_UNROLL
    for (int r = 0; r < Rows; ++r) {
      store(scores + r * kScoreStride + (a.position - origin), sums[r][0]);
      store(scores + r * kScoreStride + (b.position - origin), sums[r][1]);
    }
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

template <int Rows>
void multiply_values(const Context& c, const float* weights, Range positions, int origin,
                     float* partials, int partial_floats) {
  const int block_size = c.cache.block_size, stride = c.cache.value_stride;
  for (int d = 0; d < stride; d += 2 * kLanes) {
    Vec sums[Rows][2];
    FD_UNROLL
    for (int r = 0; r < Rows; ++r) sums[r][0] = sums[r][1] = Vec{};
    const float* weight = weights + (positions.begin - origin);
    for (int p = positions.begin, block = p / block_size; p < positions.end; ++block) {
      const float* value = c.values(block) + (p - block * block_size) * stride + d;
      const int end = std::min(positions.end, (block + 1) * block_size);
      for (; p < end; ++p, ++weight, value += stride) {
        const Vec first = load(value), second = load(value + kLanes);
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
inline void attend_tile(const Attention& a, const Queries& q, const Context& c,
                        const float* queries, Range tile, int span, float* partials) {
  const int origin = span * kSpan, floats = a.partial_floats();
  const auto seen_by = [&](int query) { return seen_in(a, q, query, span); };
  const Range all{seen_by(tile.begin).begin, seen_by(tile.end - 1).end};
  if (all.size() <= 0) {
    for (int r = 0; r < tile.size(); ++r) clear_partial(a, partials + r * floats);
    return;
  }
  alignas(Vec) float memory[kTileRows * kScoreStride];
  float* scores = memory + kLanes;
  queries += tile.begin * a.cache.head_dim;
  with_rows(tile.size(), [&]<int Rows>() {
    if (c.cold)
      multiply_keys<Rows, true>(c, queries, all, origin, scores);
    else
      multiply_keys<Rows, false>(c, queries, all, origin, scores);
    for (int r = 0; r < Rows; ++r) {
      const Range seen = seen_by(tile.begin + r);
      if (a.soft_cap > 0)
        cap_scores(scores + r * kScoreStride, {seen.begin - origin, seen.end - origin}, a.soft_cap);
      weigh(scores + r * kScoreStride, {all.begin - origin, all.end - origin},
            {seen.begin - origin, seen.end - origin}, partials + r * floats + a.cache.value_stride);
    }
    multiply_values<Rows>(c, scores, all, origin, partials, floats);
  });
}

inline void attend_queries(const Attention& a, const Queries& q, int kv_head, const float* queries,
                           int span, float* partials) {
  const int count = q.rows.size() * a.group();
  for (int first = 0; first < count; first += kTileRows)
    attend_tile(a, q, {a.cache, q.block_table, kv_head, first == 0}, queries,
                {first, std::min(count, first + kTileRows)}, span,
                partials + first * a.partial_floats());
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
