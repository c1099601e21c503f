// Editing, drawing from and scoring one row of logits, as fd_backends.contract defines them.
#pragma once

#include "selection.h"

namespace fd::FD_VARIANT {

inline void edit(const Edits& e, float* logits, int size) {
  for (int i = 0; i < e.history.size; ++i) {
    float& x = logits[e.history.ids[i]];
    x = x > 0 ? x / e.repetition : x * e.repetition;
    if (e.history.values[i] > 0) x -= e.frequency * e.history.values[i] + e.presence;
  }
  for (int i = 0; i < e.bias.size; ++i) logits[e.bias.ids[i]] += e.bias.values[i];
  if (!e.mask) return;
  const Bits lane_bits = (Bits{} + 1) << Bits(lane_numbers());
  for (int i = 0; i < size; i += kLanes) {
    const Ints allowed = (lane_bits & (uint32_t(e.mask[i / 32]) >> i % 32)) != 0;
    store_up_to(logits + i, allowed ? load_up_to(logits + i, size - i) : splat(-kInf), size - i);
  }
}

// A working copy of a row: divided by the temperature, and padded with -inf.
struct Row {
  int padded;
  float *values, *weights;
  float max;  // NaN if any value is.

  Row(const float* logits, int size, float temperature)
      : padded(round_up(size, kChunk)),
        values(scratch<Row>(2 * size_t(padded))),
        weights(values + padded) {
    Vec best = splat(-kInf);
    Ints broken{};
    for (int i = 0; i < padded; i += kLanes) {
      Vec v = load_up_to(logits + i, size - i, -kInf);
      if (temperature != 1) v /= temperature;
      store(values + i, v);
      best = larger(v, best);
      broken |= v != v;
    }
    max = any(broken) ? std::nanf("") : max_lane(best);
  }

  int argmax() const {
    int i = 0;
    while (!any(load(values + i) == max)) i += kLanes;
    while (values[i] != max) ++i;
    return i;
  }

  // Fills in the weights, and drops the tokens whose weight is below `min_p`.
  void weigh(float min_p) {
    for (int i = 0; i < padded; i += kLanes) {
      const Vec v = load(values + i), w = exp_negative(v - max);
      keep(i, v, w, w >= min_p);
    }
  }

  void drop_after(Token last) {
    for (int i = 0; i < padded; i += kLanes) {
      const Vec v = load(values + i);
      keep(i, v, load(weights + i), comes_before(v, i, {last.value, last.id + 1}));
    }
  }

  FD_INLINE void keep(int i, Vec v, Vec w, Ints kept) {
    store(values + i, kept ? v : splat(-kInf));
    store(weights + i, kept ? w : Vec{});
  }

  float chunk_mass(int chunk) const {
    Vec sum{};
    for (int i = chunk; i < chunk + kChunk; i += kLanes) sum += load(weights + i);
    return sum_lanes(sum);
  }

  // The token at which the running sum of the weights passes `uniform` times their total.
  int pick(float uniform) const {
    double total = 0, before = 0;
    for (int chunk = 0; chunk < padded; chunk += kChunk) total += chunk_mass(chunk);
    const double goal = uniform * total;
    int id = 0;
    for (; id + kChunk < padded && before + chunk_mass(id) <= goal; id += kChunk)
      before += chunk_mass(id);
    for (; id < padded; ++id)
      if (weights[id] > 0 && (before += weights[id]) > goal) return id;
    while (weights[--id] == 0) continue;
    return id;
  }
};

inline int draw(const Draw& d, const float* logits, int size, float* processed) {
  const int limit = std::min(size, d.vocab_limit);
  Row row(logits, limit, d.temperature == 0 ? 1 : d.temperature);
  if (processed) std::fill_n(processed, size, -kInf);
  if (!std::isfinite(row.max)) return row.max == -kInf ? kAllBanned : kNotFinite;
  if (d.temperature == 0) {
    const int id = row.argmax();
    if (processed) processed[id] = row.max;
    return id;
  }
  row.weigh(d.min_p);
  if (d.top_k > 0 && d.top_k < limit) row.drop_after(top_tokens(row.values, limit, d.top_k).back());
  if (d.top_p < 1)
    row.drop_after(nucleus_edge(row.values, row.weights, row.padded, row.max, d.top_p));
  if (processed) std::copy_n(row.values, limit, processed);
  return row.pick(d.uniform);
}

inline void score(const Score& s, const float* logits, int size) {
  const Row row(logits, size, s.temperature);
  if (!std::isfinite(row.max)) {
    *s.logprob = *s.entropy = std::nanf("");
    return;
  }
  const Token own{row.values[s.token], s.token};
  double mass = 0, surprise = 0;
  Ints ahead{};
  for (int chunk = 0; chunk < row.padded; chunk += kChunk) {
    Vec chunk_mass{}, chunk_surprise{};
    for (int i = chunk; i < chunk + kChunk; i += kLanes) {
      const Vec v = load(row.values + i), gap = v - row.max, weight = exp_negative(gap);
      chunk_mass += weight;
      chunk_surprise -= weight * larger(gap, splat(kExpFloor));  // 0 * -inf would be NaN.
      ahead -= comes_before(v, i, own);
    }
    mass += sum_lanes(chunk_mass);
    surprise += sum_lanes(chunk_surprise);
  }
  const double log_mass = std::log(mass), offset = s.normalize ? log_mass : 0;
  const double origin = s.normalize ? row.max : 0;
  *s.logprob = own.value - origin - offset;
  *s.rank = 1 + sum_lanes(ahead);
  *s.entropy = log_mass + surprise / mass;
  if (s.top_k == 0) return;
  std::vector<Token> top = top_tokens(row.values, size, s.top_k);
  std::sort(top.begin(), top.end());
  for (int i = 0; i < s.top_k; ++i) {
    s.top_ids[i] = top[i].id;
    s.top_logprobs[i] = top[i].value - origin - offset;
  }
}

}  // namespace fd::FD_VARIANT
