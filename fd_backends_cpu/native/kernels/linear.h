// x @ weight.T. Each output is one chain of multiply-adds over the inputs in order, in a lane of
// its own, so it has the same bits in every tile shape.
#pragma once

#include "vec.h"

namespace fd::FD_VARIANT {

constexpr int kPanel = 2 * kLanes;

// Where an output stands among its panel's weights for one input. A bfloat16 is the top half of a
// float32, so with the panel's two halves interleaved, a shift and a mask widen them all.
inline int place_in_panel(Format format, int output) {
  const int column = output % kPanel;
  return format == Format::kBfloat16 ? column % kLanes * 2 + column / kLanes : column;
}

template <Format F>
FD_INLINE void widen(const char* from, Vec& low, Vec& high) {
  if constexpr (F == Format::kBfloat16) {
    const Bits pairs = load<Bits>(from);
    low = Vec(pairs << 16);
    high = Vec(pairs & 0xffff0000);
  } else if constexpr (F == Format::kFloat16) {
    low = load_float16(from);
    high = load_float16(from + 2 * kLanes);
  } else {
    low = load(from);
    high = load(from + 4 * kLanes);
  }
}

template <class Body>
FD_INLINE void with_format(Format format, Body&& body) {
  if (format == Format::kBfloat16) return body.template operator()<Format::kBfloat16>();
  if (format == Format::kFloat16) return body.template operator()<Format::kFloat16>();
  body.template operator()<Format::kFloat32>();
}

inline void pack(const Matrix& m, const char* source, Range outputs) {
  with_format(m.format, [&]<Format F>() {
    constexpr int bytes = format_bytes(F);
    for (int output = outputs.begin; output < outputs.end; ++output) {
      char* to = m.data + output / kPanel * m.panel_bytes + place_in_panel(F, output) * bytes;
      for (int k = 0; k < m.inputs; ++k, source += bytes)
        std::memcpy(to + size_t(k) * kPanel * bytes, source, bytes);
    }
  });
}

inline void unpack(const Matrix& m, int output, float* out) {
  with_format(m.format, [&]<Format F>() {
    const char* from = m.data + output / kPanel * m.panel_bytes;
    for (int k = 0; k < m.inputs; ++k, from += kPanel * format_bytes(F)) {
      Vec halves[2];
      widen<F>(from, halves[0], halves[1]);
      out[k] = halves[output % kPanel / kLanes][output % kLanes];
    }
  });
}

// Weights to fetch while a tile computes. Each turn of its loop moves `step` bytes on.
struct Prefetch {
  const char* from;
  size_t step;
};

// The rows that a weight multiplies.
struct Inputs {
  const float* first;
  size_t stride;

  Inputs from_row(int row) const { return {first + row * stride, stride}; }
};

// A place in each of a tile's rows. An address can add one or two strides to a pointer for free, so
// three rows share a pointer, and twelve need five registers.
template <int Rows>
struct RowCursor {
  const float* pointers[ceil_div(Rows, 3)];
  size_t stride;

  FD_INLINE RowCursor(const float* x, size_t stride) : stride(stride) {
    for (int r = 0; r < Rows; r += 3) pointers[r / 3] = x + r * stride;
  }
  FD_INLINE float at(int row, int ahead) const {
    return pointers[row / 3][row % 3 * stride + ahead];
  }
  FD_INLINE void advance(int count) {
    FD_UNROLL
    for (const float*& pointer : pointers) {
      pointer += count;
      asm("" : "+r"(pointer));  // Or the compiler goes back to one offset for each row.
    }
  }
};

template <Format F, int Rows, int Panels>
FD_INLINE void accumulate(Vec (&sums)[Rows][2 * Panels], const RowCursor<Rows>& x, int ahead,
                          const char* weights, size_t panel_stride) {
  FD_UNROLL
  for (int p = 0; p < Panels; ++p) {
    Vec low, high;
    widen<F>(weights + p * panel_stride, low, high);
    FD_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec input = splat(x.at(r, ahead));
      add_product(sums[r][2 * p], input, low);
      add_product(sums[r][2 * p + 1], input, high);
    }
  }
}

// Rows x the panels `panel`, `panel + gap`, ..., with all sums in registers.
template <Format F, int Rows, int Panels>
__attribute__((noinline)) void tile(const Matrix& m, Inputs x, float* out, int panel, int gap,
                                    Prefetch ahead) {
  constexpr int bytes = kPanel * format_bytes(F);
  const size_t inputs = m.inputs, stride = gap * m.panel_bytes;
  const char* weights = m.data + panel * m.panel_bytes;
  Vec sums[Rows][2 * Panels];
  FD_UNROLL
  for (int r = 0; r < Rows; ++r) {
    FD_UNROLL
    for (int v = 0; v < 2 * Panels; ++v) sums[r][v] = Vec{};
  }
  RowCursor<Rows> cursor(x.first, x.stride);
  for (const char* end = weights + (inputs & ~1) * bytes; weights != end; weights += 2 * bytes) {
    FD_UNROLL
    for (int p = 0; p < Panels; ++p)
      for (int line = 0; line < 2 * bytes; line += kCacheLine)
        __builtin_prefetch(ahead.from + p * stride + line, 0, 2);
    ahead.from += ahead.step;
    accumulate<F, Rows, Panels>(sums, cursor, 0, weights, stride);
    accumulate<F, Rows, Panels>(sums, cursor, 1, weights + bytes, stride);
    cursor.advance(2);
  }
  if (inputs & 1) accumulate<F, Rows, Panels>(sums, cursor, 0, weights, stride);

  const int outputs = m.outputs;
  const float* bias = m.bias;
  FD_UNROLL
  for (int v = 0; v < 2 * Panels; ++v) {
    const int column = (panel + v / 2 * gap) * kPanel + v % 2 * kLanes;
    const Vec biases = bias ? load(bias + column) : Vec{};
    FD_UNROLL
    for (int r = 0; r < Rows; ++r)
      store_up_to(out + size_t(r) * outputs + column, sums[r][v] + biases, outputs - column);
  }
}

// A product of few rows waits for memory, not for arithmetic. Reading several runs of panels at
// once keeps more fetches in flight, and gives the multiply-adds enough independent chains.
template <Format F, int Rows, int Runs>
void stream_panels(const Matrix& m, Inputs x, float* out, Range panels) {
  constexpr int kAhead = 1024;  // Bytes: about one memory latency at a core's read rate.
  const auto ahead = [&](int panel) {
    return Prefetch{m.data + panel * m.panel_bytes + kAhead, 2 * kPanel * format_bytes(F)};
  };
  // A panel that is left over would be read alone, so fewer runs are better if they leave none.
  if constexpr (Runs == 4)
    if (panels.size() % 4 && panels.size() % 3 == 0)
      return stream_panels<F, Rows, 3>(m, x, out, panels);
  const int run = panels.size() / Runs;
  for (int p = panels.begin; p < panels.begin + run; ++p)
    tile<F, Rows, Runs>(m, x, out, p, run, ahead(p));
  const int rest = panels.begin + run * Runs;
  if (rest == panels.end) return;
  with_rows<Runs - 1>(panels.end - rest, [&]<int Panels>() {
    tile<F, Rows, Panels>(m, x, out, rest, 1, ahead(rest));
  });
}

// Every tile of rows passes over a panel while it is in cache, and fetches its share of the next.
template <Format F>
void reuse_panels(const Matrix& m, Inputs x, float* out, int rows, Range panels) {
  const int tiles = ceil_div(rows, kTileRows);
  const size_t step = ceil_div(2 * kPanel * format_bytes(F), tiles);
  for (int panel = panels.begin; panel < panels.end; ++panel) {
    const char* next = m.data + (panel + 1) * m.panel_bytes;
    for (int t = 0, row = 0; t < tiles; ++t) {
      const int count = ceil_div(rows - row, tiles - t);
      with_rows(count, [&]<int Rows>() {
        tile<F, Rows, 1>(m, x.from_row(row), out + size_t(row) * m.outputs, panel, 0,
                         {next + t * m.panel_bytes / tiles, step});
      });
      row += count;
    }
  }
}

// Rows that lie a multiple of 2 KiB apart, as those of most models do, fall into one or two sets of
// the L1 cache, and evict each other there. So a tile of several gets a copy in which each row
// starts one cache line further on. Tasks with the same key share the copy.
inline Inputs spread_rows(const float* x, int rows, size_t inputs, uint64_t key) {
  if (rows < 4 || inputs % 512) return {x, inputs};
  auto& copied_key = per_thread<uint64_t, struct CopiedKey>();
  const size_t stride = inputs + kCacheLine / 4;
  float* copy = scratch<struct Spread>(rows * stride);
  if (std::exchange(copied_key, key) != key || key == kNoKey)
    for (int r = 0; r < rows; ++r) std::copy_n(x + r * inputs, inputs, copy + r * stride);
  return {copy, stride};
}

inline void linear(const Matrix& m, const float* all_rows, float* out, Range rows, Range panels,
                   uint64_t key) {
  const Inputs x =
      spread_rows(all_rows + size_t(rows.begin) * m.inputs, rows.size(), m.inputs, key);
  out += size_t(rows.begin) * m.outputs;
  with_format(m.format, [&]<Format F>() {
    if (rows.size() == 1) return stream_panels<F, 1, 4>(m, x, out, panels);
    if (2 * rows.size() <= std::max(4, kTileRows))
      return with_rows<std::max(4, kTileRows) / 2>(
          rows.size(), [&]<int Rows>() { stream_panels<F, Rows, 2>(m, x, out, panels); });
    reuse_panels<F>(m, x, out, rows.size(), panels);
  });
}

}  // namespace fd::FD_VARIANT
