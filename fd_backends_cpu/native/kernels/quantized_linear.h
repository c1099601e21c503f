// x @ weight.T for a quantized weight and float activations: cutting a task into tiles.
#pragma once

#include "quantized_tiles.h"

namespace fd::FD_VARIANT {

// The most rows of a `quantized_tile`. With 16 registers, its codes and masks leave room for few.
constexpr int kQuantizedRows = kTileRows > 8 ? 8 : 4;

// For few rows, as `stream_panels` in linear.h.
template <class P, int Rows, int Runs>
void stream_codes(const Matrix& m, const Block* x, float* out, Range panels) {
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
void reuse_codes(const Matrix& m, const Block* x, float* out, int rows, int tiles, Range panels) {
  const size_t per_row = m.groups.width() / kBlock, step = ceil_div(kWordBytes, tiles);
  for (int panel = panels.begin; panel < panels.end; ++panel) {
    Prefetch ahead{m.data + (panel + 1) * m.panel_bytes, step};
    for_each_tile({0, rows}, tiles, [&](int row, int count) {
      with_rows<kQuantizedRows>(count, [&]<int Rows>() {
        quantized_tile<P, Rows, 1>(m, x + row * per_row, out + size_t(row) * m.outputs, panel, 0,
                                   ahead);
      });
      ahead.from += m.panel_bytes / tiles;
    });
  }
}

// The same through slabs, so that each code is converted to a float only once. The first tile
// fills each slab, and `tiles` more share the other rows.
template <class P>
void reuse_slabs(const Matrix& m, const Block* x, float* out, int rows, int tiles, Range panels) {
  constexpr int kSlabBytes = Slab::kBlocks * kBlock * kPanel * P::kBits / 8;
  const int per_row = m.groups.width() / kBlock;
  Vec* totals = reinterpret_cast<Vec*>(scratch<struct Totals>(rows * kPanel));
  Slab slab;
  for (int panel = panels.begin; panel < panels.end; ++panel) {
    std::fill_n(totals, 2 * rows, Vec{});
    slab.units[0] = slab.units[1] = Vec{};
    PanelCursor<1> cursor(m, panel, 0,
                          {m.data + panel * m.panel_bytes + 2 * kSlabBytes, kWordBytes});
    for (int b = 0; b < per_row; b += Slab::kBlocks) {
      const Range blocks{b, std::min(per_row, b + Slab::kBlocks)};
      fill_slab<P, kQuantizedRows>(m.groups, cursor, blocks, slab, x + b * kQuantizedRows, totals);
      for_each_tile({kQuantizedRows, rows}, tiles, [&](int row, int count) {
        with_rows(count, [&]<int Rows>() {
          slab_tile<Rows>(slab, x + size_t(row) * per_row + b * Rows, totals + 2 * row);
        });
      });
    }
    for (int i = 0; i < 2 * rows; ++i)
      store_outputs(m, totals[i] * slab.units[i % 2], cursor.column(i % 2),
                    out + size_t(i / 2) * m.outputs);
  }
}

template <class P>
void multiply_codes(const Matrix& m, const float* x, float* out, int rows, Range panels,
                    bool is_prepared) {
  const size_t per_row = m.groups.width() / kBlock, floats = rows * per_row * sizeof(Block) / 4;
  auto* blocks = reinterpret_cast<Block*>(scratch<struct Blocks>(floats));
  const auto prepare = [&](int row, int count) {
    for (int r = 0; r < count && !is_prepared; ++r)
      prepare_row<P>(m, x + size_t(row + r) * m.inputs, blocks + row * per_row + r, count);
  };
  if (rows > 2 * kQuantizedRows) {
    const int tiles = ceil_div(rows - kQuantizedRows, kTileRows);
    prepare(0, kQuantizedRows);
    for_each_tile({kQuantizedRows, rows}, tiles, prepare);
    return reuse_slabs<P>(m, blocks, out, rows, tiles, panels);
  }
  const int tiles = ceil_div(rows, kQuantizedRows);
  for_each_tile({0, rows}, tiles, prepare);
  if (rows == 1) return stream_codes<P, 1, 4>(m, blocks, out, panels);
  if (rows == 2) return stream_codes<P, 2, 2>(m, blocks, out, panels);
  reuse_codes<P>(m, blocks, out, rows, tiles, panels);
}

inline void quantized_linear(const Matrix& m, const float* x, float* out, Range rows, Range panels,
                             uint64_t key) {
  const bool is_prepared = has_prepared(key);
  with_layout(m, [&]<class P>() {
    multiply_codes<P>(m, x + size_t(rows.begin) * m.inputs, out + size_t(rows.begin) * m.outputs,
                      rows.size(), panels, is_prepared);
  });
  note_prepared(key);
}

}  // namespace fd::FD_VARIANT
