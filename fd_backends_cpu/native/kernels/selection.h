// Finding the top of a row of logits without sorting the row. Rows are padded to whole chunks.
#pragma once

#include "vec.h"

namespace fd::FD_VARIANT {

// Masses are summed in float32 within a chunk, and in float64 between chunks to avoid drift.
constexpr int kChunk = 256;

struct Token {
  float value;
  int id;
  // Falling value, then rising id.
  bool operator<(const Token& other) const {
    return value > other.value || (value == other.value && id < other.id);
  }
};

// The top k of `size` values, with the k-th last and the others in no order.
inline std::vector<Token> top_tokens(const float* values, int size, int k) {
  std::vector<Token> found;
  const auto trim = [&] {
    std::nth_element(found.begin(), found.begin() + k - 1, found.end());
    found.resize(k);
    return found.back().value;
  };
  int i = 0;
  for (; i < size && (i < k || i % kLanes); ++i) found.push_back({values[i], i});
  // From here on a token must beat the k-th so far: its id loses every tie.
  for (float bar = trim(); i < size; i += kLanes) {
    if (!any(load(values + i) > bar)) continue;
    for (int id = i; id < i + kLanes; ++id)
      if (values[id] > bar) found.push_back({values[id], id});
    if (found.size() >= 2 * size_t(k) + kLanes) bar = trim();
  }
  trim();
  return found;
}

// The tokens above some value: the sum of their weights, and their count.
struct Share {
  double mass;
  int count;
};

inline Share share_above(const float* values, const float* weights, int padded, float bar) {
  double mass = 0;
  Ints count{};
  for (int chunk = 0; chunk < padded; chunk += kChunk) {
    Vec sum{};
    for (int i = chunk; i < chunk + kChunk; i += kLanes) {
      const Ints above = load(values + i) > bar;
      sum += Vec(above & load<Ints>(weights + i));
      count -= above;
    }
    mass += sum_lanes(sum);
  }
  return {mass, sum_lanes(count)};
}

// The last of the fewest top tokens that hold `fraction` of the mass. Bisection narrows the values
// down to a band of a few tokens, and only that band is sorted.
inline Token nucleus_edge(const float* values, const float* weights, int padded, float max,
                          float fraction) {
  constexpr int kBand = 256;  // Sorting this many costs about as much as one more pass.
  float low = std::nextafter(max + kExpFloor, -kInf), high = max;
  Share above_low = share_above(values, weights, padded, low), above_high{0, 0};
  const double goal = fraction * above_low.mass;
  while (above_low.count - above_high.count > kBand) {
    const float middle = low + (high - low) / 2;
    if (middle <= low || middle >= high) break;
    const Share above = share_above(values, weights, padded, middle);
    if (above.mass >= goal) {
      low = middle;
      above_low = above;
    } else {
      high = middle;
      above_high = above;
    }
  }
  std::vector<Token> band;
  for (int i = 0; i < padded; i += kLanes) {
    const Vec v = load(values + i);
    if (!any((v > low) & (v <= high))) continue;
    for (int id = i; id < i + kLanes; ++id)
      if (values[id] > low && values[id] <= high) band.push_back({values[id], id});
  }
  std::sort(band.begin(), band.end());
  double mass = above_high.mass;
  for (const Token& token : band)
    if ((mass += weights[token.id]) >= goal) return token;
  return band.back();
}

// Which of the lanes, holding ids from `first_id`, come before `token`.
FD_INLINE Ints comes_before(Vec values, int first_id, Token token) {
  return (values > token.value) |
         ((values == token.value) & (lane_numbers() + first_id < token.id));
}

}  // namespace fd::FD_VARIANT
