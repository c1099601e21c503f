// x @ weight.T for a weight in the layout of gguf_layout.h.
//
// With rounded activations, each block has an exact integer sum. An output is one chain over those
// sums times their scales, and over the inputs' sums times the offsets. One or two rows read the
// packed codes. More rows share a slab, into which each code is unpacked once. Both run
// `add_rounded_block`, so a row has the same bits in any batch.
#pragma once

#include "gguf_layout.h"
#include "quantized_linear.h"

namespace fd::FD_VARIANT {

// A tile keeps two integer sums and two totals for each row.
constexpr int kGgufRows = kTileRows > 8 ? 6 : 3;

// One row's rounded inputs for one block.
struct RoundedBlock {
  int8_t inputs[kBlock];
  float scale;
  float sum;          // Of the values that the inputs stand for.
  int32_t starts[2];  // What each half's sum starts at, to make up for Q6_K's zero point.
};

using BytePath = Path<Format::kInt4, 4>;

// Writes one row's blocks, `stride` blocks apart.
inline void round_gguf_row(const Matrix& m, const float* x, RoundedBlock* blocks, int stride) {
  const int count = m.groups.width() / kBlock;
  auto* rounded = reinterpret_cast<Block<BytePath>*>(
      scratch<struct RoundedRow>(count * sizeof(Block<BytePath>) / 4));
  prepare_row<BytePath>(m, x, rounded, 1);
  for (int b = 0; b < count; ++b, blocks += stride) {
    int16_t sums[2] = {};
    for (int half : {0, 1})
      for (int i = 0; i < kBlock / 2; ++i) sums[half] += rounded[b].inputs[half * kBlock / 2 + i];
    std::memcpy(blocks->inputs, rounded[b].inputs, kBlock);
    blocks->scale = rounded[b].scale;
    blocks->sum = rounded[b].scale * (sums[0] + sums[1]);
    for (int half : {0, 1}) blocks->starts[half] = -kQ6Zero * sums[half];
  }
}

// Without a dot product, x86 can sum a whole block of 4-bit codes in 16 bits.
#if !defined(FD_DOT) && (defined(FD_AVX2) || defined(FD_AVX512))
template <int CodeBits>
constexpr bool kSumsInShorts = CodeBits == 4;
#else
template <int CodeBits>
constexpr bool kSumsInShorts = false;
#endif

FD_INLINE Ints add_pairs(Ints shorts) { return dot_shorts(shorts, 0x10001 - Ints{}); }

// Adds each lane's four products of a code and an input.
template <int CodeBits>
FD_INLINE void add_four_products(Ints& sum, Ints codes, Ints inputs) {
#if defined(FD_DOT)
  add_step<BytePath>(sum, codes, inputs);
#elif defined(FD_AVX2) || defined(FD_AVX512)
  if constexpr (kSumsInShorts<CodeBits>)
    add_step<BytePath>(sum, codes, inputs);
  else
    sum += add_pairs(add_byte_products(Ints{}, codes, inputs));
#else
  sum += dot_shorts(codes & 0xff00ff, Ints(Shorts(ShortBits(inputs) << 8) >> 8)) +
         dot_shorts(Ints(ShortBits(codes) >> 8), Ints(Shorts(inputs) >> 8));
#endif
}

// One block of a panel with a byte for each code. It reads as a `PackedBlock` does.
struct UnpackedBlock {
  Ints all_codes[kStepsInBlock][2];
  Vec numbers[2][2];

  FD_INLINE Ints codes(int step, int v) const { return all_codes[step][v]; }
  FD_INLINE Vec number(int which, int v) const { return numbers[which][v]; }
};

// Continues the chains of some rows through one block of a panel.
template <int CodeBits, int Rows, class Weights>
FD_INLINE void add_rounded_block(Vec (&totals)[Rows][2], const RoundedBlock* x,
                                 const Weights& block) {
  constexpr bool kHasHalves = CodeBits == 6;
  constexpr int kParts = kHasHalves ? 2 : 1, kSteps = kStepsInBlock / kParts;
  FD_UNROLL
  for (int part = 0; part < kParts; ++part) {
    Ints sums[Rows][2];
    FD_UNROLL
    for (int r = 0; r < Rows; ++r)
      sums[r][0] = sums[r][1] = (kHasHalves ? x[r].starts[part] : 0) - Ints{};
    FD_UNROLL
    for (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
      const Ints low = block.codes(step, 0), high = block.codes(step, 1);
      FD_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Ints inputs = load<int32_t>(x[r].inputs + 4 * step) - Ints{};
        add_four_products<CodeBits>(sums[r][0], low, inputs);
        add_four_products<CodeBits>(sums[r][1], high, inputs);
      }
    }
    FD_UNROLL
    for (int i = 0; i < 2 * Rows; ++i) {
      const int r = i / 2, v = i % 2;
      const Ints sum = kSumsInShorts<CodeBits> ? add_pairs(sums[r][v]) : sums[r][v];
      add_product(totals[r][v], __builtin_convertvector(sum, Vec),
                  block.number(part, v) * x[r].scale);
      if constexpr (!kHasHalves) add_product(totals[r][v], block.number(1, v), splat(x[r].sum));
    }
  }
}

FD_INLINE void store_panel(const Matrix& m, const Vec* totals, int rows, int panel, float* out) {
  for (int i = 0; i < 2 * rows; ++i)
    store_outputs(m, totals[i], panel * kPanel + i % 2 * kLanes, out + size_t(i / 2) * m.outputs);
}

FD_INLINE void prefetch_lines(const char* from, int lines) {
  for (int line = 0; line < lines; ++line) __builtin_prefetch(from + line * kCacheLine, 0, 2);
}

// For few rows, which memory bounds. Two panels that lie far apart read faster than one.
template <Format F, int Rows>
__attribute__((noinline)) void stream_gguf(const Matrix& m, const RoundedBlock* x, float* out,
                                           Range panels) {
  using Layout = GgufLayout<F>;
  constexpr int kAhead = 4096, kLines = ceil_div(Layout::kGroupBytes / Layout::kBlocks, kCacheLine);
  const int count = m.groups.width() / kBlock, run = ceil_div(panels.size(), 2);
  for (int first = panels.begin; first < panels.begin + run; ++first) {
    const int pair[2] = {first, first + run < panels.end ? first + run : first};
    Vec totals[2][Rows][2] = {};
    for (int b = 0; b < count; ++b) {
      FD_UNROLL
      for (int p = 0; p < 2; ++p) {
        const PackedBlock<F> block(m, pair[p], b);
        prefetch_lines(block.own + kAhead, kLines);
        add_rounded_block<Layout::kType.bits, Rows>(totals[p], x + b * Rows, block);
      }
    }
    FD_UNROLL
    for (int i = 0; i < 2 * Rows; ++i) {
      const Vec row[2] = {totals[i % 2][i / 2][0], totals[i % 2][i / 2][1]};
      store_panel(m, row, 1, pair[i % 2], out + size_t(i / 2) * m.outputs);
    }
  }
}

// Continues the chains of some rows through a slab. With each block it fetches `lines` more of the
// next slab's packed codes.
template <int CodeBits, int Rows>
__attribute__((noinline)) void rounded_tile(const UnpackedBlock* slab, int blocks,
                                            const RoundedBlock* x, Vec* kept, const char* ahead,
                                            int lines) {
  Vec totals[Rows][2];
  FD_UNROLL
  for (int i = 0; i < 2 * Rows; ++i) totals[i / 2][i % 2] = kept[i];
  for (int b = 0; b < blocks; ++b, x += Rows, ahead += lines * kCacheLine) {
    prefetch_lines(ahead, lines);
    add_rounded_block<CodeBits, Rows>(totals, x, slab[b]);
  }
  FD_UNROLL
  for (int i = 0; i < 2 * Rows; ++i) kept[i] = totals[i / 2][i % 2];
}

template <Format F>
FD_INLINE void unpack_block(const PackedBlock<F>& packed, UnpackedBlock& block) {
  FD_UNROLL
  for (int i = 0; i < 2 * kStepsInBlock; ++i)
    block.all_codes[i / 2][i % 2] = packed.codes(i / 2, i % 2);
  FD_UNROLL
  for (int i = 0; i < 4; ++i) block.numbers[i / 2][i % 2] = packed.number(i / 2, i % 2);
}

template <Format F>
void reuse_gguf(const Matrix& m, const RoundedBlock* x, float* out, int rows, int tiles,
                Range panels) {
  using Layout = GgufLayout<F>;
  constexpr int kSlabBlocks = 8, kSlabBytes = kSlabBlocks * Layout::kGroupBytes / Layout::kBlocks;
  const int count = m.groups.width() / kBlock;
  const int lines = ceil_div(kSlabBytes, tiles * kSlabBlocks * kCacheLine);
  Vec* totals = reinterpret_cast<Vec*>(scratch<struct Totals>(rows * kPanel));
  UnpackedBlock slab[kSlabBlocks];
  for (int panel = panels.begin; panel < panels.end; ++panel) {
    std::fill_n(totals, 2 * rows, Vec{});
    for (int first = 0; first < count; first += kSlabBlocks) {
      const int blocks = std::min(kSlabBlocks, count - first);
      for (int b = 0; b < blocks; ++b) unpack_block(PackedBlock<F>(m, panel, first + b), slab[b]);
      const char* ahead = PackedBlock<F>(m, panel, first + blocks).group + kSlabBytes;
      for_each_tile({0, rows}, tiles, [&](int row, int height) {
        with_rows<kGgufRows>(height, [&]<int Rows>() {
          rounded_tile<Layout::kType.bits, Rows>(
              slab, blocks, x + size_t(row) * count + first * Rows, totals + 2 * row, ahead, lines);
        });
        ahead += kSlabBytes / tiles;
      });
    }
    store_panel(m, totals, rows, panel, out);
  }
}

// With float activations, the slabs of quantized_tiles.h hold the weights themselves.
template <Format F>
void multiply_gguf_floats(const Matrix& m, const BlockOf<float>* x, float* out, int rows, int tiles,
                          Range panels) {
  const int count = m.groups.width() / kBlock;
  Vec* totals = reinterpret_cast<Vec*>(scratch<struct Totals>(rows * kPanel));
  Slab slab;
  slab.has_zeros = false;
  for (auto& ratios : slab.ratios) ratios[0] = ratios[1] = splat(1);
  for (int panel = panels.begin; panel < panels.end; ++panel) {
    std::fill_n(totals, 2 * rows, Vec{});
    for (int first = 0; first < count; first += Slab::kBlocks) {
      slab.blocks = std::min(Slab::kBlocks, count - first);
      for (int i = 0; i < 2 * slab.blocks; ++i) {
        const PackedBlock<F> block(m, panel, first + i / 2);
        Vec weights[kBlock];
        FD_UNROLL
        for (int k = 0; k < kBlock; ++k) weights[k] = block.weights(k, i % 2);
        FD_UNROLL
        for (int k = 0; k < kBlock; ++k) slab.codes[i / 2][k][i % 2] = weights[k];
      }
      for_each_tile({0, rows}, tiles, [&](int row, int height) {
        with_rows(height, [&]<int Rows>() {
          slab_tile<Rows>(slab, x + size_t(row) * count + first * Rows, totals + 2 * row);
        });
      });
    }
    store_panel(m, totals, rows, panel, out);
  }
}

inline void gguf_linear(const Matrix& m, const float* x, float* out, Range rows, Range panels,
                        uint64_t key) {
  using FloatPath = Path<Format::kMxfp4, 1>;  // Its blocks hold the inputs as they are.
  const bool rounds = m.groups.int8_activations, is_prepared = has_prepared(key);
  const int height = rows.size(), tiles = ceil_div(height, rounds ? kGgufRows : kTileRows);
  const size_t count = m.groups.width() / kBlock;
  const size_t block_bytes = rounds ? sizeof(RoundedBlock) : sizeof(Block<FloatPath>);
  float* memory = scratch<struct Blocks>(height * count * block_bytes / 4);
  auto* rounded = reinterpret_cast<RoundedBlock*>(memory);
  auto* floats = reinterpret_cast<Block<FloatPath>*>(memory);
  x += size_t(rows.begin) * m.inputs, out += size_t(rows.begin) * m.outputs;
  for_each_tile({0, height}, is_prepared ? 0 : tiles, [&](size_t row, int stride) {
    for (int r = 0; r < stride; ++r)
      if (rounds)
        round_gguf_row(m, x + (row + r) * m.inputs, rounded + row * count + r, stride);
      else
        prepare_row<FloatPath>(m, x + (row + r) * m.inputs, floats + row * count + r, stride);
  });
  with_gguf_layout(m.format, [&]<Format F>() {
    if (!rounds) return multiply_gguf_floats<F>(m, floats, out, height, tiles, panels);
    if (height == 1) return stream_gguf<F, 1>(m, rounded, out, panels);
    if (height == 2) return stream_gguf<F, 2>(m, rounded, out, panels);
    reuse_gguf<F>(m, rounded, out, height, tiles, panels);
  });
  note_prepared(key);
}

}  // namespace fd::FD_VARIANT
