// Reading one span of one key head out of the paged cache. Positions count from the span's start.
#pragma once

#include "cache_types.h"
#include "vec.h"

namespace fd::FD_VARIANT {

// The blocks that hold some positions of a span, for one key head.
struct SpanBlocks {
  const char* base = nullptr;
  size_t stride = 0;
  const int32_t* ids = nullptr;
  int count = 0;
  int first_position = 0;  // Negative if the first block starts in an earlier span.

  const char* operator[](int index) const { return base + ids[index] * stride; }
};

// `positions` count from the sequence's start here, and lie in one span.
inline SpanBlocks blocks_of(const Cache& cache, const int32_t* block_table, int kv_head,
                            Range positions) {
  const int first = positions.begin / cache.block_size;
  return {cache.keys(0, kv_head), cache.block_bytes(), block_table + first,
          ceil_div(positions.end, cache.block_size) - first,
          first * cache.block_size - positions.begin / kSpan * kSpan};
}

// Asks memory for the same part of each block, a little at each step of a loop over other data.
// The processor cannot guess where the next block is, and stalls if asked for much at once.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const SpanBlocks& blocks, size_t begin, size_t end)
      : blocks_(blocks), begin_(begin), bytes_(end - begin) {}

  template <int Bytes>
  FD_INLINE void step() {
    if (__builtin_expect(left_ <= 0, false)) {
      if (next_ == blocks_.count) return;
      at_ = blocks_[next_++] + begin_;
      left_ = bytes_;
    }
    FD_UNROLL
    for (int line = 0; line < Bytes; line += kCacheLine) __builtin_prefetch(at_ + line, 0, 2);
    at_ += Bytes;
    left_ -= Bytes;
  }

  FD_INLINE void finish() {
    while (left_ > 0 || next_ < blocks_.count) step<kCacheLine>();
  }

 private:
  SpanBlocks blocks_;
  size_t begin_ = 0, bytes_ = 0;
  int next_ = 0;
  const char* at_ = nullptr;
  ptrdiff_t left_ = 0;
};

// Stands in for a Prefetcher where all the data is near already.
struct NoPrefetcher {
  template <int Bytes>
  void step() {}
  void finish() {}
};

inline Prefetcher prefetch_keys(const Cache& cache, const SpanBlocks& blocks) {
  return {blocks, 0, cache.values_at};  // With the scales.
}

inline Prefetcher prefetch_values(const Cache& cache, const SpanBlocks& blocks) {
  return {blocks, cache.values_at, cache.head_bytes};
}

// What the products read: the cache's own blocks, or a copy of them as floats.
struct Span {
  SpanBlocks blocks;
  size_t scales_at, values_at;  // In bytes, within a block.
};

// Converts `count` numbers from byte `from` of each block. The copies lie `stride` floats apart.
template <Format F>
void widen_blocks(const SpanBlocks& blocks, size_t from, int count, float* to, size_t stride,
                  Prefetcher ahead) {
  constexpr int kItem = cache_item_bytes(F);
  for (int block = 0; block < blocks.count; ++block, to += stride) {
    const char* numbers = blocks[block] + from;
    for (int i = 0; i < count; i += kLanes) {
      ahead.step<kLanes * kItem>();
      store(to + i, load_cached<F>(numbers + i * kItem));
    }
  }
  ahead.finish();
}

constexpr auto kConsecutiveIds = [] {
  std::array<int32_t, kSpan> ids{};
  for (int i = 0; i < kSpan; ++i) ids[i] = i;
  return ids;
}();

// Copies a span to floats, once for many queries. That helps a float32 cache too, whose blocks lie
// a multiple of a page apart and so evict each other from the processor's caches.
inline Span widen_span(const Cache& cache, const SpanBlocks& blocks, const SpanBlocks& next) {
  const int keys = cache.head_dim * cache.key_stride, scales = 2 * cache.scale_stride;
  const int values = cache.block_size * cache.value_stride;
  const size_t stride = keys + scales + values;
  float* wide = scratch<struct WideSpan>(blocks.count * stride);
  with_cache_format(cache.format, [&]<Format F>() {
    widen_blocks<F>(blocks, 0, keys, wide, stride, prefetch_values(cache, blocks));
    widen_blocks<Format::kFloat32>(blocks, cache.scales_at, scales, wide + keys, stride, {});
    widen_blocks<F>(blocks, cache.values_at, values, wide + keys + scales, stride,
                    prefetch_keys(cache, next));
  });
  const SpanBlocks copies{reinterpret_cast<const char*>(wide), stride * sizeof(float),
                          kConsecutiveIds.data(), blocks.count, blocks.first_position};
  return {copies, keys * sizeof(float), (keys + scales) * sizeof(float)};
}

}  // namespace fd::FD_VARIANT
