// x @ weight.T with rounded activations, for every format of integer codes.
//
// Each block has an exact integer sum. An output is one chain over those sums times their two
// scales, and over the inputs' sums times any offsets. Few rows read the packed codes. More rows
// share a slab, which the first of them unpack. All run `add_rounded_block`, so a row has the same
// bits in any batch.
//
// A tile's `x` has the first blocks of its rows, then their second ones, and so on.
#pragma once

#include "integer_cursors.h"

namespace fd::FD_VARIANT {

// A tile keeps two integer sums and two totals for each row. Unpacking takes registers too.
constexpr int kIntegerRows = kTileRows > 8 ? 6 : 3, kUnpackingRows = kTileRows > 8 ? 4 : 2;
constexpr int kSlabBlocks = 16;     // A slab and a tile's inputs stay in the L1 cache.
constexpr int kStreamAhead = 2048;  // In bytes. On Zen 5, 8 KB was slower.

// One block of a panel, ready to be multiplied.
template <class A>
struct UnpackedBlock {
  Ints codes[A::kSteps][2];
  Vec numbers[A::kNumbers][2];
};

// Continues the chains of some rows through one block, whose codes `codes_of(step, v)` gives.
template <class A, int Rows, class Codes>
FD_INLINE void add_rounded_block(Vec (&totals)[Rows][2], const RoundedBlock<A>* x,
                                 const Vec (&numbers)[A::kNumbers][2], Codes codes_of) {
  constexpr int kSteps = A::kSteps / A::kParts;
  FD_UNROLL
  for (int part = 0; part < A::kParts; ++part) {
    Ints sums[Rows][2];
    FD_UNROLL
    for (int r = 0; r < Rows; ++r)
      sums[r][0] = sums[r][1] = (part ? x[r].second_start : x[r].start) - Ints{};
    FD_UNROLL
    for (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
      const Ints low = codes_of(step, 0), high = codes_of(step, 1);
      FD_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Ints inputs = load<int32_t>(x[r].inputs + step * kBlock / A::kSteps) - Ints{};
        add_products<A::kProducts>(sums[r][0], low, inputs);
        add_products<A::kProducts>(sums[r][1], high, inputs);
      }
    }
    FD_UNROLL
    for (int i = 0; i < 2 * Rows; ++i) {
      const int r = i / 2, v = i % 2;
      const Ints sum = A::kProducts == Products::kShortSums ? add_halves(sums[r][v]) : sums[r][v];
      add_product(totals[r][v], __builtin_convertvector(sum, Vec), numbers[part][v] * x[r].scale);
      if constexpr (A::kHasOffsets) add_product(totals[r][v], numbers[1][v], splat(x[r].sum));
    }
  }
}

// Fetches part `share` of Bytes bytes, cut into Shares parts. Asking for all at once would stall.
template <int Bytes, int Shares>
FD_INLINE void prefetch_share(const char* from, int share) {
  constexpr int kLines = ceil_div(Bytes, kCacheLine);
  for (int line = share * kLines / Shares; line < (share + 1) * kLines / Shares; ++line)
    __builtin_prefetch(from + line * kCacheLine);
}

// Continues some chains through a cursor's block, which it then leaves. With Keeps, the block is
// stored in `kept`. Otherwise it is part of a stream, whose later codes are fetched meanwhile.
template <bool Keeps, class Cursor, int Rows, class A = typename Cursor::A>
FD_INLINE void add_packed_block(Vec (&totals)[Rows][2], const RoundedBlock<A>* x, Cursor& cursor,
                                UnpackedBlock<A>* kept = nullptr) {
  Vec numbers[A::kNumbers][2];
  cursor.load_numbers(numbers);
  if constexpr (Keeps) {
    FD_UNROLL
    for (int i = 0; i < 2 * A::kNumbers; ++i) kept->numbers[i / 2][i % 2] = numbers[i / 2][i % 2];
  }
  add_rounded_block(totals, x, numbers, [&](int step, int v) __attribute__((always_inline)) {
    Ints codes = cursor.codes(A::kWidens ? step / 2 : step, v);
    if constexpr (A::kWidens) codes = step % 2 ? Ints(ShortBits(codes) >> 8) : codes & 0xff00ff;
    if constexpr (Keeps)
      kept->codes[step][v] = codes;
    else
      prefetch_share<Cursor::kBlockBytes, 2 * A::kSteps>(cursor.own + kStreamAhead, 2 * step + v);
    return codes;
  });
  cursor.advance();
}

// For few rows, which wait for memory. Two panels that lie far apart read faster than one.
template <class Cursor, int Rows>
__attribute__((noinline)) void stream_integers(const Matrix m,
                                               const RoundedBlock<typename Cursor::A>* x,
                                               float* out, Range panels) {
  const int count = m.groups.width() / kBlock, run = ceil_div(panels.size(), 2);
  for (int first = panels.begin; first < panels.begin + run; ++first) {
    const int pair[2] = {first, first + run < panels.end ? first + run : first};
    Cursor cursors[2] = {{m, pair[0]}, {m, pair[1]}};
    Vec totals[2][Rows][2] = {};
    for (int b = 0; b < count; ++b) {
      FD_UNROLL
      for (int p = 0; p < 2; ++p) add_packed_block<false>(totals[p], x + b * Rows, cursors[p]);
    }
    FD_UNROLL
    for (int i = 0; i < 2 * Rows; ++i) {
      const Vec row[2] = {totals[i % 2][i / 2][0], totals[i % 2][i / 2][1]};
      store_panel(m, row, 1, pair[i % 2], out + size_t(i / 2) * m.outputs);
    }
  }
}

// One tile's chains, and the inputs with which they pass through one slab.
template <class A>
struct Chains {
  Vec* totals;  // Two for each row.
  const RoundedBlock<A>* x;
  int blocks;
  Prefetch ahead;  // A step for each block.

  // Calls add(totals, x, b) for each block b, with the totals in registers.
  template <int Rows, class Add>
  FD_INLINE void run(Add add) const {
    Vec own[Rows][2];
    FD_UNROLL
    for (int i = 0; i < 2 * Rows; ++i) own[i / 2][i % 2] = totals[i];
    const Chains copy = *this;  // No store to the slab can change this.
    for (int b = 0; b < copy.blocks; ++b) {
      prefetch<kL2>(copy.ahead.from + b * copy.ahead.step, copy.ahead.step);
      add(own, copy.x + b * Rows, b);
    }
    FD_UNROLL
    for (int i = 0; i < 2 * Rows; ++i) copy.totals[i] = own[i / 2][i % 2];
  }
};

// The first tile fills the slab. Its products leave time to spare for unpacking.
template <int Rows, class Cursor, class A>
__attribute__((noinline)) void unpacking_tile(const Chains<A>& chains, Cursor& cursor,
                                              UnpackedBlock<A>* slab) {
  Cursor own = cursor;
  chains.template run<Rows>([&](auto& totals, auto* x, int b) __attribute__((always_inline)) {
    add_packed_block<true>(totals, x, own, slab + b);
  });
  cursor = own;
}

template <int Rows, class A>
__attribute__((noinline)) void integer_tile(const Chains<A>& chains, const UnpackedBlock<A>* slab) {
  chains.template run<Rows>([&](auto& totals, auto* x, int b) __attribute__((always_inline)) {
    add_rounded_block(totals, x, slab[b].numbers,
                      [&](int step, int v) { return slab[b].codes[step][v]; });
  });
}

// The `first` rows unpack each slab, and `tiles` more tiles share the others.
template <class Cursor, class A = typename Cursor::A>
void reuse_integers(const Matrix& m, const RoundedBlock<A>* x, float* out, int rows, int first,
                    int tiles, Range panels) {
  constexpr int kSlabBytes = kSlabBlocks * Cursor::kBlockBytes;
  const int count = m.groups.width() / kBlock, row_share = ceil_div(kSlabBytes, rows);
  Vec* chains = reinterpret_cast<Vec*>(scratch<struct Totals>(rows * kPanel));
  UnpackedBlock<A> slab[kSlabBlocks];
  for (int panel = panels.begin; panel < panels.end; ++panel) {
    std::fill_n(chains, 2 * rows, Vec{});
    Cursor cursor(m, panel);
    for (int b = 0; b < count; b += kSlabBlocks) {
      const int blocks = std::min(kSlabBlocks, count - b);
      const char* next_slab = cursor.own + kSlabBytes;
      // Each tile fetches its share of the next slab. In the last one it fetches its results' lines
      // and stores them at once, as the lines of all rows may compete for one set of the cache.
      const auto run = [&](int row, int height, auto tile) {
        float* results = out + size_t(row) * m.outputs;
        const bool is_last = b + blocks == count;
        for (int i = 0; is_last && i < 2 * height; ++i)
          __builtin_prefetch(results + size_t(i / 2) * m.outputs + panel * kPanel + i % 2 * kLanes,
                             1);
        tile(Chains<A>{
            chains + 2 * row,
            x + size_t(row) * count + b * height,
            blocks,
            {next_slab + row * row_share, size_t(ceil_div(height * row_share, kSlabBlocks))}});
        if (is_last) store_panel(m, chains + 2 * row, height, panel, results);
      };
      run(0, first, [&](const Chains<A>& own) {
        if (first < kUnpackingRows) return unpacking_tile<kUnpackingRows - 1>(own, cursor, slab);
        unpacking_tile<kUnpackingRows>(own, cursor, slab);
      });
      for_each_tile({first, rows}, tiles, [&](int row, int height) {
        run(row, height, [&](const Chains<A>& own) {
          with_rows<kIntegerRows>(height, [&]<int Rows>() { integer_tile<Rows>(own, slab); });
        });
      });
    }
  }
}

template <class Cursor>
void multiply_integers(const Matrix& m, const float* x, float* out, int rows, Range panels,
                       bool is_prepared) {
  using Block = RoundedBlock<typename Cursor::A>;
  const size_t count = m.groups.width() / kBlock;
  auto* blocks = reinterpret_cast<Block*>(scratch<struct Blocks>(rows * count * sizeof(Block) / 4));
  const auto prepare = [&](size_t row, int height) {
    for (int r = 0; r < height && !is_prepared; ++r) {
      const float* inputs = placed_inputs(m, x + (row + r) * m.inputs);
      for (size_t b = 0; b < count; ++b)
        round_block(inputs + b * kBlock, Cursor::kZero, Cursor::kUnit,
                    blocks[row * count + b * height + r]);
    }
  };
  const int first = std::min(rows, kUnpackingRows), tiles = ceil_div(rows - first, kIntegerRows);
  prepare(0, first);
  for_each_tile({first, rows}, tiles, prepare);
  if (rows == 1) return stream_integers<Cursor, 1>(m, blocks, out, panels);
  if (rows == 2) return stream_integers<Cursor, 2>(m, blocks, out, panels);
  reuse_integers<Cursor>(m, blocks, out, rows, first, tiles, panels);
}

inline void integer_linear(const Matrix& m, const float* x, float* out, Range rows, Range panels,
                           uint64_t key) {
  const bool is_prepared = has_prepared(key);
  with_cursor(m, [&]<class Cursor>() {
    multiply_integers<Cursor>(m, x + size_t(rows.begin) * m.inputs,
                              out + size_t(rows.begin) * m.outputs, rows.size(), panels,
                              is_prepared);
  });
  note_prepared(key);
}

}  // namespace fd::FD_VARIANT
