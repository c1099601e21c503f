// Latent attention, in which many query heads share one wide key that holds the value too.
//
// A token is cached once, as one row. So here a vector holds several queries, and not several keys
// as in attention.h, and each row is fetched once for all of them. The sums are the same kind of
// chains, which no other query or lane affects, and the spans are merged by the same code.
#pragma once

#include "attention.h"

namespace fd::FD_VARIANT {

// The queries that go through a span together: two vectors of them.
constexpr int kBundle = 2 * kLanes;
// The rows that are scored together. Each one's address takes a register too.
constexpr int kScoreRows = std::min(8, kTileRows);
// The queries whose weighted sums of values stay in registers together. It divides kLanes.
constexpr int kMixRows = kLanes == 16 ? 8 : 4;

// The rows of some positions, as floats. Nothing else in this file looks inside the cache.
// Narrow rows are converted as they are fetched, once for a whole bundle of queries.
struct LatentRows {
  // The last row is repeated, so that a whole tile of rows and the one after it can be read.
  const float* at[kSpan + 2 * kScoreRows];
  int count;

  LatentRows(const Cache& cache, const int32_t* block_table, int kv_head, Range positions)
      : count(positions.size()) {
    int block = positions.begin / cache.block_size, offset = positions.begin % cache.block_size;
    const bool is_narrow = cache.format != Format::kFloat32;
    float* wide = is_narrow ? scratch<struct WideRows>(size_t(count) * cache.key_stride) : nullptr;
    for (int p = 0; p < count; ++p) {
      if (is_narrow) {
        widen_latent_row(cache, block_table[block], kv_head, offset, wide);
        at[p] = wide;
        wide += cache.key_stride;
      } else {
        at[p] = reinterpret_cast<float*>(cache.latent_row(block_table[block], kv_head, offset));
      }
      if (++offset == cache.block_size) offset = 0, ++block;
    }
    std::fill_n(at + count, 2 * kScoreRows, at[count - 1]);
  }
};

// Returns the scaled queries as [bundles, row width, kBundle].
inline const float* bundle_queries(const Attention& a, const Queries& q, int kv_head) {
  const Cache& cache = a.cache;
  const int dim = cache.head_dim, latent = cache.latent_dim, width = dim + latent;
  const int count = q.rows.size() * a.group();
  const size_t latents_at = size_t(a.heads) * dim + cache.kv_heads * width;
  float* bundles = scratch<struct ScaledQueries>(round_up(count, kBundle) * width);
  for (int first = 0; first < count; first += kLanes) {
    // The lanes past the last query repeat it.
    const float *latents[kLanes], *rotated[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const int query = std::min(first + lane, count - 1);
      const float* row = a.qkv + size_t(q.rows.begin + query / a.group()) * a.qkv_floats();
      const int head = kv_head * a.group() + query % a.group();
      latents[lane] = row + latents_at + head * latent;
      rotated[lane] = row + head * dim;
    }
    float* to = bundles + size_t(first / kBundle) * kBundle * width + first % kBundle;
    for (int d = 0; d < width; ++d) {
      Vec column{};
      FD_UNROLL
      for (int lane = 0; lane < kLanes; ++lane)
        column[lane] = d < latent ? latents[lane][d] : rotated[lane][d - latent];
      store(to + d * kBundle, column * a.scale);
    }
  }
  return bundles;
}

// Fills scores[position * kBundle + query], up to a whole tile of positions.
//
// With `add_product` here or in `mix_rows`, GCC 12 keeps the sums in memory, at half the speed.
template <int Vectors>
void score_rows(const LatentRows& rows, const float* bundle, int width, float* scores) {
  constexpr int kLineFloats = kCacheLine / sizeof(float);
  for (int first = 0; first < rows.count; first += kScoreRows) {
    const float* const* tile = rows.at + first;
    Vec sums[kScoreRows][Vectors];
    FD_UNROLL
    for (int r = 0; r < kScoreRows; ++r) {
      FD_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = Vec{};
    }
    for (int line = 0; line < width; line += kLineFloats) {
      FD_UNROLL
      for (int r = 0; r < kScoreRows; ++r) __builtin_prefetch(tile[kScoreRows + r] + line, 0, 2);
      for (size_t d = line, end = std::min(width, line + kLineFloats); d < end; ++d) {
        Vec queries[Vectors];
        FD_UNROLL
        for (int v = 0; v < Vectors; ++v) queries[v] = load(bundle + d * kBundle + v * kLanes);
        FD_UNROLL
        for (int r = 0; r < kScoreRows; ++r) {
          const Vec key = splat(tile[r][d]);
          FD_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[r][v] = mul_add(key, queries[v], sums[r][v]);
        }
      }
    }
    FD_UNROLL
    for (int r = 0; r < kScoreRows; ++r) {
      FD_UNROLL
      for (int v = 0; v < Vectors; ++v)
        store(scores + (first + r) * kBundle + v * kLanes, sums[r][v]);
    }
  }
}

// Turns one vector of queries' scores into weights. A query sees the rows from `begins` to `ends`.
// Writes the largest scores and the sums of the weights.
inline void weigh_rows(float* scores, int count, Ints begins, Ints ends, float cap, Vec& best,
                       Vec& sum) {
  best = splat(-kInf), sum = Vec{};
  for (int p = 0; p < count; ++p) {
    Vec score = load(scores + p * kBundle);
    if (cap > 0) score = hyperbolic_tangent(score / cap) * cap;
    score = ((begins <= p) & (ends > p)) != 0 ? score : splat(-kInf);
    store(scores + p * kBundle, score);
    best = larger(score, best);
  }
  const Vec shift = best == -kInf ? Vec{} : best;  // A query that sees no row gets weights of 0.
  for (int p = 0; p < count; ++p) {
    const Vec weights = exp_negative(load(scores + p * kBundle) - shift);
    store(scores + p * kBundle, weights);
    sum += weights;
  }
}

// The weighted sums of the values for kMixRows queries, of which the first `wanted` are stored.
// Past the value's end it sums a part of the key or padding, which no output takes.
inline void mix_rows(const LatentRows& rows, const float* weights, int wanted, const Attention& a,
                     float* partials) {
  for (int d = 0; d < a.cache.value_stride; d += 2 * kLanes) {
    Vec sums[kMixRows][2];
    FD_UNROLL
    for (int r = 0; r < kMixRows; ++r) sums[r][0] = sums[r][1] = Vec{};
    for (int p = 0; p < rows.count; ++p) {
      const Vec first = load(rows.at[p] + d), second = load(rows.at[p] + d + kLanes);
      FD_UNROLL
      for (int r = 0; r < kMixRows; ++r) {
        const Vec weight = splat(weights[p * kBundle + r]);
        sums[r][0] = mul_add(weight, first, sums[r][0]);
        sums[r][1] = mul_add(weight, second, sums[r][1]);
      }
    }
    FD_UNROLL
    for (int r = 0; r < kMixRows; ++r) {
      if (r >= wanted) continue;
      store(partials + r * a.partial_floats() + d, sums[r][0]);
      store(partials + r * a.partial_floats() + d + kLanes, sums[r][1]);
    }
  }
}

// The positions of `span` that a query sees.
inline Range seen_in(const Attention& a, const Queries& q, int query, int span) {
  return seen_from(a, q.first_position + query / a.group(), span);
}

// One partial for each of a bundle's queries, over the part of `span` that it sees.
inline void attend_bundle(const Attention& a, const Queries& q, int kv_head, const float* bundles,
                          Range queries, int span, float* partials) {
  const int floats = a.partial_floats(), width = a.cache.head_dim + a.cache.latent_dim;
  const Range all{seen_in(a, q, queries.begin, span).begin,
                  seen_in(a, q, queries.end - 1, span).end};
  if (all.size() <= 0) {
    for (int r = 0; r < queries.size(); ++r) clear_partial(a, partials + r * floats);
    return;
  }
  const LatentRows rows(a.cache, q.block_table, kv_head, all);
  float* scores = scratch<struct LatentScores>((kSpan + kScoreRows) * kBundle);
  const auto score = queries.size() > kLanes ? score_rows<2> : score_rows<1>;
  score(rows, bundles + size_t(queries.begin) * width, width, scores);
  for (int first = 0; first < queries.size(); first += kLanes) {
    const int lanes = std::min(kLanes, queries.size() - first);
    Ints begins{}, ends{};
    for (int lane = 0; lane < lanes; ++lane) {
      const Range seen = seen_in(a, q, queries.begin + first + lane, span);
      begins[lane] = seen.begin - all.begin;
      ends[lane] = seen.end - all.begin;
    }
    Vec best, sum;
    weigh_rows(scores + first, rows.count, begins, ends, a.soft_cap, best, sum);
    for (int lane = 0; lane < lanes; ++lane) {
      float* max_and_sum = partials + (first + lane) * floats + a.cache.value_stride;
      max_and_sum[0] = best[lane];
      max_and_sum[1] = sum[lane];
    }
  }
  for (int first = 0; first < queries.size(); first += kMixRows)
    mix_rows(rows, scores + first, queries.size() - first, a, partials + first * floats);
}

inline void attend_bundles(const Attention& a, const Queries& q, int kv_head, const float* bundles,
                           int span, float* partials) {
  const int count = q.rows.size() * a.group();
  for (int first = 0; first < count; first += kBundle)
    attend_bundle(a, q, kv_head, bundles, {first, std::min(count, first + kBundle)}, span,
                  partials + first * a.partial_floats());
}

inline void attend_latent(const Attention& a, const Queries& q, Range kv_heads) {
  const int count = q.rows.size() * a.group();
  const Range spans = a.spans_seen(q);
  float* partials = scratch<struct LatentPartials>(size_t(count) * a.partial_floats());
  for (int head = kv_heads.begin; head < kv_heads.end; ++head) {
    const float* bundles = bundle_queries(a, q, head);
    MergedPartials totals(a, count);
    for (int span = spans.begin; span < spans.end; ++span) {
      attend_bundles(a, q, head, bundles, span, partials);
      totals.merge({0, count}, partials);
    }
    totals.write(q.rows.begin, head);
  }
}

inline void attend_latent_spans(const Attention& a, const Queries& q, int kv_head, Range spans,
                                float* partials) {
  const float* bundles = bundle_queries(a, q, kv_head);
  for (int span = spans.begin; span < spans.end; ++span, partials += a.group() * a.partial_floats())
    attend_bundles(a, q, kv_head, bundles, span, partials);
}

}  // namespace fd::FD_VARIANT
