// The cache, and cutting attention into tasks.
#include <climits>

#include "device.h"

namespace fd {
namespace {

// With this many tasks each, the threads finish at nearly the same time.
constexpr int kTasksPerThread = 8;
// The most prefill tokens in a task, which converts each span once for all of them.
constexpr int kMaxTaskTokens = 264;
// A latent key serves all heads, each with a query as wide as itself. The queries of more tokens
// than this would not fit the L2 cache.
constexpr int kLatentTaskTokens = 4;
// A task starts by waiting for memory. So one that decodes takes several heads of a short sequence,
// until it has about this many keys.
constexpr int kTaskKeys = 4096;

// `share` is a task's fair share of the step's rows times key heads.
void add_decode_tasks(AttentionPlan& plan, const Queries& q, int share) {
  const int heads = std::max(1, std::min(share, kTaskKeys / (q.first_position + 1)));
  const int tasks = ceil_div(plan.kv_heads, heads);
  for (int task = 0; task < tasks; ++task)
    plan.tasks.push_back({q, part_of(plan.kv_heads, tasks, task)});
}

void add_split_tasks(AttentionPlan& plan, const Queries& q) {
  const int spans = q.first_position / kSpan + 1;
  for (int head = 0; head < plan.kv_heads; ++head, plan.partials += spans)
    plan.splits.push_back({q, head, plan.partials});
}

void add_prefill_tasks(AttentionPlan& plan, const Queries& q, int tokens) {
  for (int head = 0; head < plan.kv_heads; ++head)
    // The last tokens see the most keys, so they go first and the short tasks fill the gaps.
    for (int t = (q.rows.size() - 1) / tokens * tokens; t >= 0; t -= tokens) {
      const Range rows{q.rows.begin + t, std::min(q.rows.end, q.rows.begin + t + tokens)};
      plan.tasks.push_back({{rows, q.first_position + t, q.block_table}, {head, head + 1}});
    }
}

}  // namespace

Cache Device::cache_layout(const CacheShape& shape) const {
  const auto [block_size, kv_heads, head_dim, latent_dim, format] = shape;
  require(block_size > 0 && kv_heads > 0 && head_dim > 0 && latent_dim >= 0,
          "a cache block cannot be empty");
  require(is_float(format) || format == Format::kInt8, "a cache cannot have this type");
  Cache cache{nullptr, format, block_size, kv_heads, head_dim, latent_dim};
  cache.value_stride = round_up(cache.value_dim(), 2 * kernels_.lanes);
  const int keys = latent_dim ? std::max(latent_dim + head_dim, cache.value_stride) : block_size;
  cache.key_stride = round_up(keys, kernels_.lanes);
  const size_t item = cache_item_bytes(format);
  cache.scales_at = item * (latent_dim ? block_size : head_dim) * cache.key_stride;
  if (format == Format::kInt8) cache.scale_stride = round_up(block_size, kernels_.lanes);
  // `vector_bytes` in fd_backends/ops/cache_layout.py explains why wide heads' scales are padded.
  const size_t scales_end =
      cache.scales_at + 2 * sizeof(float) * cache.scale_stride * ceil_div(head_dim, 256);
  cache.values_at = latent_dim ? 0 : scales_end;
  cache.head_bytes = scales_end + (latent_dim ? 0 : item * block_size * cache.value_stride);
  return cache;
}

size_t Device::cache_block_bytes(const CacheShape& shape) const {
  return cache_layout(shape).block_bytes();
}

LayerCache Device::new_cache(const CacheShape& shape, int blocks) const {
  require(blocks > 0, "a cache needs at least one block");
  Cache cache = cache_layout(shape);
  Memory memory = map_pages(blocks * cache.block_bytes());
  cache.data = memory.get();
  return {cache, blocks, memory};
}

LayerCache Device::view_cache(const LayerCache& whole, const CacheShape& shape, int blocks) const {
  Cache cache = cache_layout(shape);
  require(blocks > 0 && blocks * cache.block_bytes() == whole.blocks * whole.cache.block_bytes(),
          "view_cache: the view must be as large as the cache");
  cache.data = whole.cache.data;
  return {cache, blocks, whole.memory};
}

std::shared_ptr<AttentionPlan> Device::plan_attention(Host<int32_t> slots,
                                                      Host<int32_t> query_starts,
                                                      Host<int32_t> seq_lens,
                                                      Host<int32_t> block_tables,
                                                      const CacheShape& shape) const {
  const int block_size = shape.block_size, kv_heads = shape.kv_heads;
  const int sequences = seq_lens.size();
  require(sequences > 0 && block_size > 0 && query_starts.size() == seq_lens.size() + 1 &&
              query_starts.front() == 0 && size_t(query_starts.back()) == slots.size(),
          "attention: query_starts does not match the rows and sequences");
  auto plan = std::make_shared<AttentionPlan>();
  plan->slots.assign(slots.begin(), slots.end());
  plan->block_tables.assign(block_tables.begin(), block_tables.end());
  plan->block_size = block_size;
  plan->kv_heads = kv_heads;
  for (int slot : slots) plan->blocks_needed = std::max(plan->blocks_needed, slot / block_size + 1);
  for (int block : block_tables) {
    require(block >= 0, "attention: a block id is negative");
    plan->blocks_needed = std::max(plan->blocks_needed, block + 1);
  }

  const int64_t table_width = block_tables.size() / sequences;
  const int wanted_tasks = kTasksPerThread * stream_.threads();
  const int share = std::min<size_t>(slots.size() * kv_heads / wanted_tasks, kMaxTaskTokens);
  const int tokens =
      shape.latent_dim ? kLatentTaskTokens : round_up(std::max(share, 1), kernels_.tile_rows);
  plan->parts = ceil_div(wanted_tasks, sequences * kv_heads);
  for (int s = 0; s < sequences; ++s) {
    const Range rows{query_starts[s], query_starts[s + 1]};
    const int first_position = seq_lens[s] - rows.size();
    require(rows.size() > 0 && first_position >= 0 && seq_lens[s] <= table_width * block_size,
            "attention: a sequence's length does not match its rows or its block table");
    const Queries queries{rows, first_position, plan->block_tables.data() + s * table_width};
    if (rows.size() > 1)
      add_prefill_tasks(*plan, queries, tokens);
    else if (plan->parts > 1 && seq_lens[s] > kSpan)
      add_split_tasks(*plan, queries);
    else
      add_decode_tasks(*plan, queries, share);
  }
  return plan;
}

Tensor Device::attention(const Tensor& qkv, const LayerCache& layer,
                         std::shared_ptr<AttentionPlan> plan, int heads, float scale,
                         std::optional<int> window, std::optional<float> soft_cap,
                         const Tensor* sinks) {
  const Cache& cache = layer.cache;
  const int width = qkv.columns, query_width = heads * cache.head_dim;
  const int slot_width = cache.kv_heads * (cache.head_dim + cache.value_dim());
  require(heads > 0 && heads % cache.kv_heads == 0 && window.value_or(1) > 0 &&
              width == query_width + slot_width + heads * cache.latent_dim,
          "attention: qkv, the heads and the cache do not match");
  require(size_t(qkv.rows) == plan->slots.size() && plan->block_size == cache.block_size &&
              plan->kv_heads == cache.kv_heads && plan->blocks_needed <= layer.blocks,
          "attention: the layout does not match qkv or the cache");
  require(soft_cap.value_or(1) > 0, "attention: the soft cap must be positive");
  require(!sinks || (!sinks->is_int && sinks->rows == heads),
          "attention: the sinks must be one float32 for each head");
  Tensor out = floats(qkv.rows, heads * cache.value_dim());
  const Attention a{.qkv = qkv.floats(),
                    .out = out.floats(),
                    .cache = cache,
                    .heads = heads,
                    .window = window.value_or(INT_MAX),
                    .scale = scale,
                    .soft_cap = soft_cap.value_or(0),
                    .sinks = sinks ? sinks->floats() : nullptr};
  const size_t group_floats = a.group() * a.partial_floats();
  const Tensor partials = floats(plan->partials, group_floats);

  for_each_row(qkv.rows, slot_width, [=, this, alive = layer.memory](size_t row) {
    if (plan->slots[row] >= 0)
      kernels_.write_slot(a.cache, plan->slots[row], a.qkv + row * width + query_width);
  });
  const auto attend = cache.latent_dim ? kernels_.attend_latent : kernels_.attend;
  const auto attend_spans = cache.latent_dim ? kernels_.attend_latent_spans : kernels_.attend_spans;
  const int whole = plan->tasks.size(), tasks = whole + plan->splits.size() * plan->parts;
  stream_.submit(tasks, [=, alive = layer.memory, partials = partials.floats()](int index) {
    if (index < whole) return attend(a, plan->tasks[index].queries, plan->tasks[index].kv_heads);
    const AttentionPlan::Split& split = plan->splits[(index - whole) / plan->parts];
    const Range seen = a.spans_seen(split.queries);
    const Range part = part_of(seen.size(), plan->parts, (index - whole) % plan->parts);
    if (part.size() > 0)
      attend_spans(a, split.queries, split.kv_head,
                   {seen.begin + part.begin, seen.begin + part.end},
                   partials + (split.first_partial + part.begin) * group_floats);
  });
  stream_.submit(plan->splits.size(), [=, this, partials = partials.floats()](int index) {
    const AttentionPlan::Split& split = plan->splits[index];
    kernels_.merge_spans(a, split.queries.rows.begin, split.kv_head,
                         a.spans_seen(split.queries).size(),
                         partials + split.first_partial * group_floats);
  });
  return out;
}

}  // namespace fd
