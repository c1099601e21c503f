// Causal attention over the paged cache. A query is one head of one token, and a tile is a few
// queries that share a key head. Each span gives a query one partial result, and a query's partials
// are merged in order.
#pragma once

#include "attention_tiles.h"
#include "cache_spans.h"
#include "vec.h"

namespace fd::FD_VARIANT {

// Up to this many queries read the cache itself. For more, it pays to convert each span first.
constexpr int kMaxDirectQueries = 3 * kTileRows;

inline void clear_partial(const Attention& a, float* partial) {
  std::fill_n(partial, a.partial_floats(), 0.f);
  partial[a.cache.value_stride] = -kInf;
}

FD_INLINE void merge_partial(const Attention& a, float* total, const float* part) {
  const int size = a.cache.value_stride;
  if (part[size + 1] == 0) return;  // The query sees nothing of this span.
  const float max = std::max(total[size], part[size]);
  Vec shares[] = {splat(total[size] - max), splat(part[size] - max)};
  exponentiate(shares);
  const auto [old_share, new_share] = shares;
  for (int d = 0; d < size; d += kLanes)
    store(total + d, mul_add(load(total + d), old_share, load(part + d) * new_share));
  total[size] = max;
  total[size + 1] = total[size + 1] * old_share[0] + part[size + 1] * new_share[0];
}

// One key head's part of a row is short, and far from the next row's. So rows are asked for early.
constexpr int kRowsAhead = 8;

// The floats of one tile of queries.
inline size_t tile_floats(const Cache& cache) {
  return kTileRows * round_up(cache.head_dim, kLanes);
}

// Returns the scaled queries in tiles. They are numbered token by token, and within a token by the
// heads that share `kv_head`.
inline const float* gather_queries(const Attention& a, const Queries& q, int kv_head) {
  const int dim = a.cache.head_dim, group = a.group(), tokens = q.rows.size();
  const size_t stride = a.qkv_floats(), floats = tile_floats(a.cache);
  float* tiles = scratch<struct ScaledQueries>(ceil_div(tokens * group, kTileRows) * floats);
  const float* row = a.qkv + q.rows.begin * stride + kv_head * group * dim;
  for (int token = 0, query = 0; token < tokens; ++token, row += stride) {
    if (token + kRowsAhead < tokens) prefetch<kL1>(row + kRowsAhead * stride, group * dim);
    for (int head = 0; head < group; ++head, ++query) {
      float* to = tiles + query / kTileRows * floats + query % kTileRows * kLanes;
      for (int d = 0; d < dim; d += kLanes)
        store(to + query_offset(d), load_up_to(row + head * dim + d, dim - d) * a.scale);
    }
  }
  return tiles;
}

FD_INLINE void write_output(const Attention& a, int head, const float* total, float* out) {
  const int dim = a.cache.value_dim();
  float sum = total[a.cache.value_stride + 1];
  // The sink joins once, after all spans. If its weight overflows, the output is rightly 0.
  if (a.sinks) sum += std::exp(a.sinks[head] - total[a.cache.value_stride]);
  for (int d = 0; d < dim; d += kLanes) store_up_to(out + d, load(total + d) / sum, dim - d);
}

// The positions of `span` that the token at `position` sees.
inline Range seen_from(const Attention& a, int position, int span) {
  const int origin = span * kSpan, end = position + 1;
  return {std::max(origin, end - a.window), std::min(origin + kSpan, end)};
}

// The blocks of `span` that any of the queries reads.
inline SpanBlocks blocks_seen(const Attention& a, const Queries& q, int kv_head, int span) {
  const Range positions{seen_from(a, q.first_position, span).begin,
                        seen_from(a, q.last_position(), span).end};
  return blocks_of(a.cache, q.block_table, kv_head, positions);
}

// Fills `seen` with the positions that each query of `tile` sees, counted from the span's start.
inline void list_seen(const Attention& a, const Queries& q, Range tile, int span, Range* seen) {
  const int group = a.group(), origin = span * kSpan;
  int position = q.first_position + tile.begin / group, head = tile.begin % group;
  for (int r = 0; r < tile.size(); ++r) {
    const Range positions = seen_from(a, position, span);
    seen[r] = {positions.begin - origin, positions.end - origin};
    if (++head == group) head = 0, ++position;
  }
}

// Calls `use(tile, partials)` for each tile of queries that sees some of `span`.
//
// Memory is kept busy throughout: the values are fetched while the keys are read, and the keys of
// the `next` blocks while the values are.
template <class Use>
void attend_tiles(const Attention& a, const Queries& q, int kv_head, const float* queries, int span,
                  const SpanBlocks& next, Use use) {
  const Cache& cache = a.cache;
  const int count = q.rows.size() * a.group();
  const bool is_direct = count <= kMaxDirectQueries;
  const SpanBlocks blocks = blocks_seen(a, q, kv_head, span);
  const Span source =
      is_direct ? Span{blocks, cache.scales_at, cache.values_at} : widen_span(cache, blocks, next);
  Prefetcher values = prefetch_values(cache, blocks), keys = prefetch_keys(cache, next);
  float* partials = scratch<struct TilePartials>(kTileRows * a.partial_floats());
  for (int first = 0; first < count; first += kTileRows) {
    const int rows = std::min(kTileRows, count - first);
    Range seen[kTileRows];
    list_seen(a, q, {first, first + rows}, span, seen);
    if (seen[0].begin >= seen[rows - 1].end) continue;
    const float* tile = queries + first / kTileRows * tile_floats(cache);
    if (is_direct)
      with_cache_format(cache.format, [&]<Format F>() {
        attend_tile<F>(a, source, tile, rows, seen, partials, std::exchange(values, {}),
                       std::exchange(keys, {}));
      });
    else
      attend_tile<Format::kFloat32, NoPrefetcher>(a, source, tile, rows, seen, partials, {}, {});
    use(Range{first, first + rows}, partials);
  }
}

// The results of some queries over the spans so far.
class MergedPartials {
 public:
  MergedPartials(const Attention& a, int count)
      : a_(a),
        count_(count),
        floats_(a.partial_floats()),
        at_(scratch<MergedPartials>(count * floats_)) {
    for (int i = 0; i < count; ++i) clear_partial(a, at_ + i * floats_);
  }

  void merge(Range queries, const float* partials) {
    for (int i = queries.begin; i < queries.end; ++i, partials += floats_)
      merge_partial(a_, at_ + i * floats_, partials);
  }

  void write(int first_row, int kv_head) const {
    const int dim = a_.cache.value_dim(), group = a_.group(), tokens = count_ / group;
    const size_t stride = a_.heads * dim;
    float* row = a_.out + first_row * stride + kv_head * group * dim;
    const float* total = at_;
    for (int token = 0; token < tokens; ++token, row += stride) {
      if (token + kRowsAhead < tokens) prefetch<kL1>(row + kRowsAhead * stride, group * dim);
      for (int head = 0; head < group; ++head, total += floats_)
        write_output(a_, kv_head * group + head, total, row + head * dim);
    }
  }

 private:
  const Attention& a_;
  int count_;
  size_t floats_;
  float* at_;
};

inline void attend(const Attention& a, const Queries& q, Range kv_heads) {
  const Range spans = a.spans_seen(q);
  for (int head = kv_heads.begin; head < kv_heads.end; ++head) {
    const float* queries = gather_queries(a, q, head);
    MergedPartials totals(a, q.rows.size() * a.group());
    for (int span = spans.begin; span < spans.end; ++span) {
      const SpanBlocks next = span + 1 < spans.end      ? blocks_seen(a, q, head, span + 1)
                              : head + 1 < kv_heads.end ? blocks_seen(a, q, head + 1, spans.begin)
                                                        : SpanBlocks{};
      attend_tiles(a, q, head, queries, span, next,
                   [&](Range tile, const float* partials) { totals.merge(tile, partials); });
    }
    totals.write(q.rows.begin, head);
  }
}

inline void attend_spans(const Attention& a, const Queries& q, int kv_head, Range spans,
                         float* partials) {
  const int floats = a.partial_floats();
  const float* queries = gather_queries(a, q, kv_head);
  for (int span = spans.begin; span < spans.end; ++span, partials += a.group() * floats) {
    const SpanBlocks next =
        span + 1 < spans.end ? blocks_seen(a, q, kv_head, span + 1) : SpanBlocks{};
    attend_tiles(a, q, kv_head, queries, span, next, [&](Range tile, const float* found) {
      std::copy_n(found, tile.size() * floats, partials + tile.begin * floats);
    });
  }
}

inline void merge_spans(const Attention& a, int row, int kv_head, int spans,
                        const float* partials) {
  MergedPartials totals(a, a.group());
  for (int span = 0; span < spans; ++span, partials += a.group() * a.partial_floats())
    totals.merge({0, a.group()}, partials);
  totals.write(row, kv_head);
}

}  // namespace fd::FD_VARIANT
