// Recurrent states, and cutting the operations on them into tasks.
#include "device.h"

namespace fd {
namespace {

void require_fit(const Tensor& x, const States& states, size_t floats, const StatePlan& plan) {
  require(!x.is_int && size_t(x.rows) == plan.write.size(), "the state plan does not match x");
  require(states.floats == floats, "the states were allocated for another shape");
  require(plan.slots_needed <= states.slots, "a state slot lies beyond those allocated");
}

}  // namespace

States Device::new_states(int slots, size_t floats) const {
  require(slots > 0 && floats > 0, "states need at least one slot and one value");
  return {slots, floats, map_pages(sizeof(float) * slots * floats)};
}

std::shared_ptr<StatePlan> Device::plan_states(Host<int32_t> query_starts, Host<int32_t> read,
                                               Host<int32_t> write) const {
  require(query_starts.size() == read.size() + 1 && query_starts.front() == 0 &&
              size_t(query_starts.back()) == write.size(),
          "plan_states: query_starts does not match the slots to read and to write");
  auto plan = std::make_shared<StatePlan>();
  plan->write.assign(write.begin(), write.end());
  for (size_t s = 0; s < read.size(); ++s) {
    const Range rows{query_starts[s], query_starts[s + 1]};
    require(rows.size() > 0, "plan_states: a sequence needs a row");
    plan->sequences.push_back({rows, read[s], plan->write.data()});
  }
  // The longest go first, so that the short tasks fill the gaps.
  std::stable_sort(plan->sequences.begin(), plan->sequences.end(),
                   [](const auto& a, const auto& b) { return a.rows.size() > b.rows.size(); });
  for (const Host<int32_t> slots : {read, write})
    for (const int slot : slots) plan->slots_needed = std::max(plan->slots_needed, slot + 1ll);
  return plan;
}

Tensor Device::causal_conv(const Tensor& x, const Tensor& weight, const States& states,
                           std::shared_ptr<StatePlan> plan) {
  constexpr int kTaskColumns = 1024;  // A page of each row, and all taps' rows fit the L1 cache.
  const int width = x.columns;
  require(width > 0 && !weight.is_int && weight.rows % width == 0 && weight.rows > width,
          "causal_conv: the weight must hold two taps or more for each column of x");
  require_fit(x, states, weight.rows - width, *plan);
  Tensor out = floats(x.rows, width);
  const Convolution c{.x = x.floats(),
                      .weight = weight.floats(),
                      .states = states.data(),
                      .out = out.floats(),
                      .width = width,
                      .taps = weight.rows / width};
  const int parts = ceil_div(width, kTaskColumns);
  stream_.submit(plan->sequences.size() * parts, [=, this, alive = states.memory](int task) {
    const int first = task % parts * kTaskColumns;
    kernels_.convolve(c, plan->sequences[task / parts],
                      {first, std::min(width, first + kTaskColumns)});
  });
  return out;
}

Tensor Device::gated_delta_rule(const Tensor& qkv, const Tensor& gates, const States& states,
                                std::shared_ptr<StatePlan> plan, int key_heads, int key_dim,
                                int value_dim, const Tensor& a_log, const Tensor& dt_bias,
                                float eps) {
  const int heads = a_log.rows;
  require(key_heads > 0 && key_dim > 0 && value_dim > 0 && heads % key_heads == 0 &&
              dt_bias.rows == heads && gates.rows == qkv.rows && gates.columns == 2 * heads &&
              qkv.columns == 2 * key_heads * key_dim + heads * value_dim,
          "gated_delta_rule: qkv, the gates and the heads do not match");
  require_fit(qkv, states, size_t(heads) * key_dim * value_dim, *plan);
  Tensor out = floats(qkv.rows, heads * value_dim);
  DeltaRule r{.qkv = qkv.floats(),
              .gates = gates.floats(),
              .a_log = a_log.floats(),
              .dt_bias = dt_bias.floats(),
              .prepared = nullptr,
              .states = states.data(),
              .out = out.floats(),
              .key_heads = key_heads,
              .value_heads = heads,
              .key_dim = key_dim,
              .value_dim = value_dim,
              .eps = eps};
  const Tensor prepared = floats(qkv.rows, r.prepared_width());
  r.prepared = prepared.floats();

  for_each_row(qkv.rows, r.prepared_width(),
               [r, this](size_t row) { kernels_.prepare_delta_row(r, row); });
  // A task takes neighbouring heads, whose states it can fetch ahead.
  const int parts = std::min(heads, 2 * stream_.threads());
  stream_.submit(plan->sequences.size() * parts, [=, this, alive = states.memory](int task) {
    const Range part = part_of(heads, parts, task % parts);
    for (int head = part.begin; head < part.end; ++head)
      kernels_.advance_delta_head(r, plan->sequences[task / parts], head);
  });
  return out;
}

}  // namespace fd
