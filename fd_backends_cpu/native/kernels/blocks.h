// The rows of a quantized product: cutting them into tiles and blocks, and storing their results.
#pragma once

#include "codes.h"

namespace fd::FD_VARIANT {

// Calls body(first row, count) for each of some tiles, whose heights differ by at most one.
template <class Body>
FD_INLINE void for_each_tile(Range rows, int tiles, Body&& body) {
  for (int row = rows.begin, count; tiles > 0; row += count, --tiles)
    body(row, count = ceil_div(rows.end - row, tiles));
}

struct PreparedKey;

// Whether this thread still holds the blocks of the rows that have this key. It forgets the key
// until `note_prepared`, in case preparing them throws.
inline bool has_prepared(uint64_t key) {
  return std::exchange(per_thread<uint64_t, PreparedKey>(), kNoKey) == key && key != kNoKey;
}
inline void note_prepared(uint64_t key) { per_thread<uint64_t, PreparedKey>() = key; }

// Returns a row with each input in its column of the weight, and 0 in those that are padding.
inline const float* placed_inputs(const Matrix& m, const float* x) {
  const int32_t* places = m.groups.places;
  if (!places && m.groups.width() == m.inputs) return x;
  float* placed = scratch<struct PlacedInputs>(m.groups.width());
  std::fill_n(placed, m.groups.width(), 0.f);
  for (int k = 0; k < m.inputs; ++k) placed[places ? places[k] : k] = x[k];
  return placed;
}

FD_INLINE void store_outputs(const Matrix& m, Vec sums, int column, float* row) {
  store_up_to(row + column, m.bias ? sums + load(m.bias + column) : sums, m.outputs - column);
}

FD_INLINE void store_panel(const Matrix& m, const Vec* totals, int rows, int panel, float* out) {
  for (int i = 0; i < 2 * rows; ++i)
    store_outputs(m, totals[i], panel * kPanel + i % 2 * kLanes, out + size_t(i / 2) * m.outputs);
}

}  // namespace fd::FD_VARIANT
