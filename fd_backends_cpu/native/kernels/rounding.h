// Rounding a row of weights to codes. fd_backends/contract/rounding.py defines the result, and this
// gives the same bits. Each lane works on a group of its own.
#pragma once

#include "codes.h"

namespace fd::FD_VARIANT {

// The code nearest to a weight that is given in units of its scale, minus the code of 0.
FD_INLINE Vec nearest_code(Vec units, float zero) {
  const Vec highest = splat(zero - 1), within = larger(units, splat(-zero));
  return ((within < highest ? within : highest) + kRounder) - kRounder;
}

// Tries the scales next to the one that gives each group's largest weight the lowest code.
inline Vec best_scales(const Rounding& r, const Vec* weights, uint32_t floor) {
  Vec highest{}, lowest{}, not_finite{};
  for (int i = 0; i < r.group_size; ++i) {
    highest = larger(highest, weights[i]);
    lowest = weights[i] < lowest ? weights[i] : lowest;
    not_finite += weights[i] - weights[i];
  }
  const Bits signs = Bits(highest > -lowest) & kSignBit;
  const Ints first = Ints(Bits(larger(highest, -lowest) / r.zero) & ~kSignBit) >> r.dropped_bits;
  Vec* importance = reinterpret_cast<Vec*>(scratch<struct Importance>(r.group_size * kLanes));
  const Vec inverse_peak = 1 / larger(larger(highest, -lowest), splat(1e-30f));
  for (int i = 0; i < r.group_size; ++i) {
    const Vec share = weights[i] * inverse_peak, square = share * share;
    importance[i] = square * square * square + 0.125f;
  }
  Vec best{}, min_error = splat(kInf);
  for (int step = 0; step < r.candidates; ++step) {
    const Ints tried = first + step, least = int32_t(floor >> r.dropped_bits) - Ints{};
    const Vec scale = Vec(Bits(tried > least ? tried : least) << r.dropped_bits | signs);
    const Vec inverse = 1 / scale;
    Vec squares{};
    for (int i = 0; i < r.group_size; ++i) {
      const Vec units = weights[i] * inverse, miss = units - nearest_code(units, r.zero);
      squares += miss * miss * importance[i];
    }
    const Vec error = squares * scale * scale;
    const Ints better = step == 0 ? Ints{} - 1 : error < min_error;
    best = better ? scale : best;
    min_error = better ? error : min_error;
  }
  return best + not_finite;
}

// The bits of the least scale that a row's groups may have.
inline uint32_t min_scale(const Rounding& r, const float* row, int inputs) {
  constexpr int32_t kMinScale = 27 << 23;  // 2^-100, whose inverse is far from overflowing.
  if (!r.short_scales) return kMinScale;
  Ints peaks{};
  for (int i = 0; i < inputs; i += kLanes) {
    const Ints sizes = Ints(load_up_to(row + i, inputs - i)) & 0x7fffffff;
    peaks = sizes > peaks ? sizes : peaks;
  }
  const uint32_t first = Bits(splat(max_lane(Vec(peaks)) / r.zero))[0];
  const int32_t top = (first + ((r.candidates - 1) << r.dropped_bits)) & kExponentBits;
  return std::max(kMinScale, top - (7 << 23));
}

// Writes a code for each input and for the last group's padding, and a bfloat16 scale per group.
inline void round_row(const Rounding& r, const char* source, Format format, int inputs,
                      uint8_t* codes, uint16_t* scales) {
  const int size = r.group_size, groups = ceil_div(inputs, size);
  const size_t padded = round_up(groups, kLanes) * size;
  float* row = scratch<struct RoundedRow>(padded);
  Vec* weights = reinterpret_cast<Vec*>(scratch<struct RoundedGroups>(size * kLanes));
  for (int i = 0; i < inputs; i += kLanes) {
    char last[sizeof(Vec)] = {};
    const char* from = source + i * format_bytes(format);
    if (inputs - i < kLanes)
      from = static_cast<char*>(std::memcpy(last, from, (inputs - i) * format_bytes(format)));
    store(row + i, load_floats(from, format));
  }
  std::fill(row + inputs, row + padded, 0.f);
  const uint32_t floor = min_scale(r, row, inputs);
  for (int first = 0; first < groups; first += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane)
      for (int i = 0; i < size; ++i) weights[i][lane] = row[(first + lane) * size + i];
    const Vec best = best_scales(r, weights, floor);
    for (int group = first; group < std::min(groups, first + kLanes); ++group) {
      scales[group] = Bits(best)[group - first] >> 16;
      const float inverse = 1 / best[group - first];
      for (int k = group * size; k < (group + 1) * size; k += kBlock) {
        uint32_t whole[kBlock];
        for (int i = 0; i < kBlock; i += kLanes) {
          const Vec low_bits =
              nearest_code(load(row + k + i) * inverse, r.zero) + r.zero + kRounder;
          std::memcpy(whole + i, &low_bits, sizeof low_bits);
        }
        for (int i = 0; i < kBlock; ++i) codes[k + i] = whole[i];
      }
    }
  }
}

}  // namespace fd::FD_VARIANT
