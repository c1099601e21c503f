// x @ weight.T for a weight in the layout of gguf_layout.h, and float activations.
#pragma once

#include "gguf_layout.h"
#include "quantized_tiles.h"

namespace fd::FD_VARIANT {

// It uses the slabs of quantized_tiles.h, but fills them with dequantized weights and scales of 1.
template <Format F>
void multiply_gguf_floats(const Matrix& m, const Block* x, float* out, int rows, int tiles,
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
  using Unchanged = CodeLayout<Format::kMxfp4>;  // Its blocks hold the inputs as they are.
  const int height = rows.size(), tiles = ceil_div(height, kTileRows);
  const size_t count = m.groups.width() / kBlock, floats = height * count * sizeof(Block) / 4;
  auto* blocks = reinterpret_cast<Block*>(scratch<struct Blocks>(floats));
  x += size_t(rows.begin) * m.inputs, out += size_t(rows.begin) * m.outputs;
  for_each_tile({0, height}, has_prepared(key) ? 0 : tiles, [&](size_t row, int stride) {
    for (int r = 0; r < stride; ++r)
      prepare_row<Unchanged>(m, x + (row + r) * m.inputs, blocks + row * count + r, stride);
  });
  with_gguf_layout(m.format, [&]<Format F>() {
    multiply_gguf_floats<F>(m, blocks, out, height, tiles, panels);
  });
  note_prepared(key);
}

}  // namespace fd::FD_VARIANT
