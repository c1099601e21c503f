// Preparing a row of activations for a quantized product, in blocks of 32 inputs.
#pragma once

#include "codes.h"

namespace fd::FD_VARIANT {

// One row's inputs for one block, as a path's steps read them.
template <class Input>
struct BlockOf {
  // Codes are unsigned. To make up for that, a sum starts at minus the inputs' sum times the code
  // of 0.
  std::conditional_t<std::is_integral_v<Input>, int32_t, float> start;
  Input inputs[kBlock];
  float scale;  // Of rounded inputs.
};

template <class P>
using Block = BlockOf<typename P::Input>;

// Combines a vector's lanes pairwise, so that every lane has the result.
template <int Distance = kLanes / 2, class V, class Combine>
FD_INLINE V combine_lanes(V v, Combine combine) {
  if constexpr (Distance == 0) {
    return v;
  } else {
    V other;
    FD_UNROLL
    for (int i = 0; i < kLanes; ++i) other[i] = v[i ^ Distance];
    return combine_lanes<Distance / 2>(combine(v, other), combine);
  }
}

template <class P>
FD_INLINE void prepare_floats(const float* x, Block<P>& block) {
  Vec sum{};
  FD_UNROLL
  for (int i = 0; i < kBlock; i += kLanes) {
    Vec factors;
    FD_UNROLL
    for (int j = 0; j < kLanes; ++j) factors[j] = 1 / excess_of_step<P>((i + j) % P::kSteps);
    store(block.inputs + i, load(x + i) * factors);
    sum += load(x + i);
  }
  const float total = combine_lanes(sum, [](Vec a, Vec b) { return a + b; })[0];
  block.start = P::kFormat == Format::kFp8 || P::kMxfp4 ? 0 : -P::kZero * total;
}

// Rounds a block as `fd_backends.contract.QuantizedFormat.int8_activations` says.
template <class P>
FD_INLINE void prepare_integers(const float* x, Block<P>& block) {
  Ints peaks = Ints(splat(1e-30f));  // Compared as integers, NaN is the largest magnitude.
  const auto most = [](Ints a, Ints b) { return a > b ? a : b; };
  FD_UNROLL
  for (int i = 0; i < kBlock; i += kLanes) peaks = most(peaks, load<Ints>(x + i) & 0x7fffffff);
  const float peak = Vec(combine_lanes(peaks, most))[0], inverse = 127 / peak;
  int32_t whole[kBlock];
  Ints sums{};
  FD_UNROLL
  for (int i = 0; i < kBlock; i += kLanes) {
    const Ints rounded = Ints(Bits(load(x + i) * inverse + kRounder) - Bits(splat(kRounder)));
    std::memcpy(whole + i, &rounded, sizeof rounded);
    sums += Ints(Bits(rounded) << 24) >> 24;
  }
  for (int i = 0; i < kBlock; ++i) block.inputs[i] = int8_t(whole[i]);
  const int total = combine_lanes(sums, [](Ints a, Ints b) { return a + b; })[0];
  block.start = P::kSigned ? 0 : -P::kZero * total;
  if constexpr (P::kShortSums) {  // Each half of a lane sums two of every four inputs.
    int even = 0;
    for (int i = 0; i < kLanes; ++i) even += i % 4 < 2 ? sums[i] : 0;
    block.start = uint16_t(-P::kZero * even) | uint32_t(-P::kZero * (total - even)) << 16;
  }
  block.scale = peak / 127 + (peak - peak);   // An infinite input must give NaN too.
  if constexpr (P::kMxfp4) block.scale /= 2;  // Its integers are doubled.
}

// Writes one row's blocks, `stride` blocks apart.
template <class P>
void prepare_row(const Matrix& m, const float* x, Block<P>* blocks, int stride) {
  const int width = m.groups.width();
  if (const int32_t* places = m.groups.places; places || width != m.inputs) {
    float* placed = scratch<struct PlacedInputs>(width);
    std::fill_n(placed, width, 0.f);
    for (int k = 0; k < m.inputs; ++k) placed[places ? places[k] : k] = x[k];
    x = placed;
  }
  for (int k = 0; k < width; k += kBlock, blocks += stride)
    if constexpr (P::kRounds)
      prepare_integers<P>(x + k, *blocks);
    else
      prepare_floats<P>(x + k, *blocks);
}

}  // namespace fd::FD_VARIANT
