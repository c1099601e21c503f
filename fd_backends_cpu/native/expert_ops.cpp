// The operations of a mixture-of-experts layer. A pair is one row with one of its experts.
//
// The products are those of `linear`, whose rows do not depend on each other, and a row's experts
// are summed in the order of its ids. So no schedule changes a bit.
#include <cmath>
#include <cstring>
#include <numeric>

#include "device.h"

namespace fd {
namespace {

// Working memory that belongs to the calling thread.
template <class T, class Tag>
T* scratch(size_t count) {
  auto& memory = per_thread<std::vector<T>, Tag>();
  if (memory.size() < count) memory.resize(count);
  return memory.data();
}

void score_experts(const float* logits, int count, bool sigmoid, float* scores) {
  if (sigmoid) {
    for (int e = 0; e < count; ++e) scores[e] = 1 / (1 + std::exp(-logits[e]));
    return;
  }
  const float top = *std::max_element(logits, logits + count);
  double total = 0;
  for (int e = 0; e < count; ++e) total += scores[e] = std::exp(logits[e] - top);
  for (int e = 0; e < count; ++e) scores[e] /= float(total);
}

// The index of the largest value that is not taken yet, the first of equal ones. It is then taken.
int take_best(const float* values, char* taken, int count) {
  int best = std::find(taken, taken + count, 0) - taken;
  for (int i = best + 1; i < count; ++i)
    if (!taken[i] && values[i] > values[best]) best = i;
  taken[best] = 1;
  return best;
}

// Marks the experts of all but the best groups as taken.
void rule_out_groups(const float* biased, int count, const Routing& routing, char* taken) {
  const int groups = routing.groups, size = count / groups;
  float* sums = scratch<float, struct GroupSums>(groups);
  char* kept = scratch<char, struct KeptGroups>(groups);
  for (int g = 0; g < groups; ++g) {
    const float* own = biased + g * size;
    const float best = own[take_best(own, taken + g * size, size)];
    sums[g] = routing.groups_by_best ? best : best + own[take_best(own, taken + g * size, size)];
    kept[g] = 0;
  }
  for (int i = 0; i < routing.top_groups; ++i) take_best(sums, kept, groups);
  for (int e = 0; e < count; ++e) taken[e] = !kept[e / size];
}

void route_row(const float* logits, const float* bias, const float* scales, int count,
               const Routing& routing, int32_t* ids, float* weights) {
  float *scores = scratch<float, struct Scores>(2 * count), *biased = scores + count;
  char* taken = scratch<char, struct Taken>(count);
  if (bias && routing.bias_on_logits) {
    for (int e = 0; e < count; ++e) biased[e] = logits[e] + bias[e];
    logits = biased, bias = nullptr;
  }
  score_experts(logits, count, routing.sigmoid, scores);
  for (int e = 0; e < count; ++e) biased[e] = bias ? scores[e] + bias[e] : scores[e];
  std::fill_n(taken, count, 0);
  if (routing.top_groups < routing.groups) rule_out_groups(biased, count, routing, taken);
  float total = 0;
  for (int k = 0; k < routing.top_k; ++k) total += scores[ids[k] = take_best(biased, taken, count)];
  const float divisor = routing.renormalize ? std::max(total, routing.least_sum) : 1;
  for (int k = 0; k < routing.top_k; ++k) weights[k] = scores[ids[k]] / divisor * routing.scale;
  for (int k = 0; scales && k < routing.top_k; ++k) weights[k] *= scales[ids[k]];
}

// Some of one expert's pairs, few enough that their rows stay in the L2 cache.
struct Band {
  int expert;
  Range places;
};

// A step's pairs in the order of their experts. A pair's place is its index in that order. The
// first stage fills it, and the others read it.
struct Grouping {
  std::vector<int32_t> pair_at, place_of;
  std::vector<Band> bands;

  // Sized at once, because the later stages run even if `fill` runs out of memory.
  explicit Grouping(int pairs) : pair_at(pairs), place_of(pairs) {}

  void fill(const int32_t* ids, int experts, int tile_rows, int band_tiles) {
    const int pairs = pair_at.size();
    const auto expert_of = [&](int pair) { return std::clamp(ids[pair], 0, experts - 1); };
    std::vector<int32_t> next(experts + 1);
    for (int pair = 0; pair < pairs; ++pair) ++next[expert_of(pair) + 1];
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (int e = 0; e < experts; ++e) {
      const int tiles = ceil_div(next[e + 1] - next[e], tile_rows);
      for (int count = ceil_div(tiles, band_tiles), i = 0; i < count; ++i) {
        const Range own = part_of(tiles, count, i);
        bands.push_back({e,
                         {next[e] + own.begin * tile_rows,
                          std::min(next[e + 1], next[e] + own.end * tile_rows)}});
      }
    }
    for (int pair = 0; pair < pairs; ++pair)
      pair_at[place_of[pair] = next[expert_of(pair)]++] = pair;
  }
};

}  // namespace

std::pair<Tensor, Tensor> Device::select_experts(const Tensor& logits, const Tensor* bias,
                                                 const Tensor* scales, const Routing& routing) {
  const int count = logits.columns, top_k = routing.top_k, groups = routing.groups;
  require(!logits.is_int && (!bias || bias->rows == count) && (!scales || scales->rows == count),
          "select_experts: the bias or the scales do not match the logits");
  require(routing.top_groups >= 1 && routing.top_groups <= groups && count % groups == 0 &&
              (routing.top_groups == groups || count >= 2 * groups) && top_k >= 1 &&
              top_k <= count / groups * routing.top_groups,
          "select_experts: these groups cannot give so many experts");
  Tensor ids = ints(logits.rows, top_k), weights = floats(logits.rows, top_k);
  for_each_row(logits.rows, count * top_k,
               [=, logits = logits.floats(), bias = bias ? bias->floats() : nullptr,
                scales = scales ? scales->floats() : nullptr, ids = ids.ints(),
                weights = weights.floats()](size_t row) {
                 route_row(logits + row * count, bias, scales, count, routing, ids + row * top_k,
                           weights + row * top_k);
               });
  return {std::move(ids), std::move(weights)};
}

Tensor Device::apply_experts(const Tensor& x, const Tensor& ids, const Tensor& weights,
                             const Experts& gate_up, const Experts& down, const Gating& gating) {
  const int hidden = x.columns, top_k = ids.columns, experts = down.each->size();
  require(experts > 0 && gate_up.each->size() == size_t(experts),
          "apply_experts: the two projections have different experts");
  const int inner = down[0].inputs;
  require(!x.is_int && gate_up[0].inputs == hidden && gate_up[0].outputs == 2 * inner &&
              down[0].outputs == hidden,
          "apply_experts: x and the projections do not match");
  require(ids.is_int && !weights.is_int && ids.rows == x.rows && weights.rows == x.rows &&
              top_k > 0 && weights.columns == top_k,
          "apply_experts: needs int32 ids and float32 weights for each row");
  Tensor out = floats(x.rows, hidden);
  if (x.rows == 0) return out;

  // The ids are not known yet, so there are tasks for as many bands as any routing could make.
  const int pairs = x.rows * top_k, tile = kernels_.tile_rows,
            band_tiles = tiles_in_band(gate_up[0]);
  const int max_bands = std::min(pairs, experts + pairs / (band_tiles * tile));
  const auto grouping = std::make_shared<Grouping>(pairs);
  stream_.submit(1, [=, ids = ids.ints()](int) { grouping->fill(ids, experts, tile, band_tiles); });

  // `gather(place, row)` writes the input of one pair. Bands are cut into columns only where there
  // are too few of them to keep every thread busy to the end.
  const int min_bands = std::max(top_k, pairs / (band_tiles * tile));
  const int wanted_columns = ceil_div(4 * stream_.threads(), min_bands);
  const auto product = [&](const Experts& weight, float* to, auto gather) {
    const int panels = kernels_.panels_of(weight[0]);
    const int columns = std::min(panels, wanted_columns);
    stream_.submit(max_bands * columns, [=, this](int task) {
      if (size_t(task / columns) >= grouping->bands.size()) return;
      const auto [expert, places] = grouping->bands[task / columns];
      const Matrix& m = weight[expert];
      float* rows = scratch<float, struct Rows>(size_t(places.size()) * m.inputs);
      for (int i = 0; i < places.size(); ++i)
        gather(size_t(places.begin + i), rows + size_t(i) * m.inputs);
      run_linear(m, rows, to + size_t(places.begin) * m.outputs, {0, places.size()},
                 part_of(panels, columns, task % columns), kNoKey);
    });
  };
  const Tensor wide = floats(pairs, 2 * inner), results = floats(pairs, hidden);
  product(gate_up, wide.floats(), [=, x = x.floats()](size_t place, float* row) {
    std::memcpy(row, x + size_t(grouping->pair_at[place] / top_k) * hidden, 4 * hidden);
  });
  product(down, results.floats(), [=, this, wide = wide.floats()](size_t place, float* row) {
    kernels_.gated(gating, wide + 2 * place * inner, wide + (2 * place + 1) * inner, row, inner);
  });

  for_each_row(x.rows, top_k * hidden / 2,
               [=, this, results = results.floats(), weights = weights.floats(),
                out = out.floats()](size_t row) {
                 float* sum = out + row * hidden;
                 for (size_t pair = row * top_k; pair < (row + 1) * top_k; ++pair)
                   kernels_.add_scaled(pair == row * top_k ? nullptr : sum,
                                       results + size_t(grouping->place_of[pair]) * hidden,
                                       weights[pair], sum, hidden);
               });
  return out;
}

Tensor Device::add_weighted(const Tensor& x, const Tensor& y, const Tensor* weights) {
  const int width = x.columns;
  require(y.rows == x.rows && y.columns == width &&
              (!weights || (weights->rows == x.rows && weights->columns == 1)),
          "add_weighted: x, y and the weights do not match");
  Tensor out = floats(x.rows, width);
  for_each_row(x.rows, width,
               [=, this, x = x.floats(), y = y.floats(),
                weights = weights ? weights->floats() : nullptr, to = out.floats()](size_t row) {
                 const size_t at = row * width;
                 kernels_.add_scaled(x + at, y + at, weights ? weights[row] : 1, to + at, width);
               });
  return out;
}

}  // namespace fd
