// x @ weight.T for a quantized weight: cutting a task's rows and panels into tiles.
#pragma once

#include "quantized_tiles.h"

namespace fd::FD_VARIANT {

// The most rows of a `quantized_tile`. With 16 registers, its codes and masks leave room for few.
constexpr int kQuantizedRows = kTileRows > 8 ? 8 : 4;

// For few rows, as `stream_panels` in linear.h.
template <class P, int Rows, int Runs>
void stream_codes(const Matrix& m, const Block<P>* x, float* out, Range panels) {
  constexpr int kAhead = 1024;
  const auto ahead = [&](int p) {
    return Prefetch{m.data + p * m.panel_bytes + kAhead, kWordBytes};
  };
  const int run = panels.size() / Runs;
  for (int p = panels.begin; p < panels.begin + run; ++p)
    quantized_tile<P, Rows, Runs>(m, x, out, p, run, ahead(p));
  for (int p = panels.begin + run * Runs; p < panels.end; ++p)
    quantized_tile<P, Rows, 1>(m, x, out, p, 0, ahead(p));
}

// Every tile passes over a panel while it is in cache, and fetches its share of the next.
template <class P>
void reuse_codes(const Matrix& m, const Block<P>* x, float* out, int rows, int tiles,
                 Range panels) {
  const size_t per_row = m.groups.width() / kBlock, step = ceil_div(kWordBytes, tiles);
  for (int panel = panels.begin; panel < panels.end; ++panel)
    for (int t = 0, row = 0; t < tiles; ++t) {
      const int count = ceil_div(rows - row, tiles - t);
      const Prefetch ahead{m.data + (panel + 1) * m.panel_bytes + t * m.panel_bytes / tiles, step};
      with_rows<kQuantizedRows>(count, [&]<int Rows>() {
        quantized_tile<P, Rows, 1>(m, x + row * per_row, out + size_t(row) * m.outputs, panel, 0,
                                   ahead);
      });
      row += count;
    }
}

// The same through slabs, so that each code is converted to a float only once.
template <class P>
void reuse_slabs(const Matrix& m, const Block<P>* x, float* out, int rows, int tiles,
                 Range panels) {
  constexpr int kSlabBytes = Slab::kBlocks * kBlock * kPanel * P::kBits / 8;
  const int per_row = m.groups.width() / kBlock;
  const size_t share = ceil_div(kSlabBytes, tiles), step = ceil_div(share, Slab::kBlocks * 4);
  Vec* totals = reinterpret_cast<Vec*>(scratch<struct Totals>(rows * kPanel));
  Slab slab;
  for (int panel = panels.begin; panel < panels.end; ++panel) {
    std::fill_n(totals, 2 * rows, Vec{});
    slab.units[0] = slab.units[1] = Vec{};
    PanelCursor<1> cursor(m, panel, 0, {});
    for (int b = 0; b < per_row; b += Slab::kBlocks) {
      const Range blocks{b, std::min(per_row, b + Slab::kBlocks)};
      fill_slab<P>(m.groups, cursor, blocks, slab);
      for (int t = 0, row = 0; t < tiles; ++t) {
        const int count = ceil_div(rows - row, tiles - t);
        with_rows(count, [&]<int Rows>() {
          slab_tile<Rows>(slab, x + size_t(row) * per_row + b * Rows, totals + 2 * row,
                          {cursor.word + kSlabBytes + t * share, step});
        });
        row += count;
      }
    }
    for (int i = 0; i < 2 * rows; ++i)
      store_outputs(m, totals[i] * slab.units[i % 2], cursor.column(i % 2),
                    out + size_t(i / 2) * m.outputs);
  }
}

template <class P>
void multiply_codes(const Matrix& m, const float* x, float* out, int rows, Range panels) {
  const bool slabs = !P::kRounds && rows > kQuantizedRows;
  const int tiles = ceil_div(rows, slabs ? kTileRows : kQuantizedRows);
  const size_t per_row = m.groups.width() / kBlock, floats = rows * per_row * sizeof(Block<P>) / 4;
  auto* blocks = reinterpret_cast<Block<P>*>(scratch<struct Blocks>(floats));
  for (int t = 0, row = 0; t < tiles; ++t) {
    const int count = ceil_div(rows - row, tiles - t);
    for (int r = 0; r < count; ++r)
      prepare_row<P>(m, x + size_t(row + r) * m.inputs, blocks + row * per_row + r, count);
    row += count;
  }
  if (rows == 1) return stream_codes<P, 1, 4>(m, blocks, out, panels);
  if (rows == 2) return stream_codes<P, 2, 2>(m, blocks, out, panels);
  if constexpr (!P::kRounds)
    if (slabs) return reuse_slabs<P>(m, blocks, out, rows, tiles, panels);
  reuse_codes<P>(m, blocks, out, rows, tiles, panels);
}

inline void quantized_linear(const Matrix& m, const float* x, float* out, Range rows,
                             Range panels) {
  with_path(m, [&]<class P>() {
    multiply_codes<P>(m, x + size_t(rows.begin) * m.inputs, out + size_t(rows.begin) * m.outputs,
                      rows.size(), panels);
  });
}

}  // namespace fd::FD_VARIANT
