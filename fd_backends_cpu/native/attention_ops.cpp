// The cache, and cutting attention into tasks.
#include <climits>

#include "device.h"

namespace fd {
namespace {

// Prefill tokens per task: enough to reuse a span of keys while it is in cache.
constexpr int kTaskTokens = 32;
// A latent key serves all heads, whose queries are as wide. More would not fit the L2 cache.
constexpr int kLatentTaskTokens = 4;

}  // namespace

Cache Device::cache_layout(const CacheShape& shape) const {
  const auto [block_size, kv_heads, head_dim, latent_dim, format] = shape;
  require(block_size > 0 && kv_heads > 0 && head_dim > 0 && latent_dim >= 0,
          "a cache block cannot be empty");
  require(format <= Format::kBfloat16 || format == Format::kInt8, "a cache cannot have this type");
  Cache cache{nullptr, format, block_size, kv_heads, head_dim, latent_dim};
  cache.value_stride = round_up(cache.value_dim(), 2 * kernels_.lanes);
  const int keys = latent_dim ? std::max(latent_dim + head_dim, cache.value_stride) : block_size;
  cache.key_stride = round_up(keys, kernels_.lanes);
  const size_t item = cache_item_bytes(format);
  cache.values_at = latent_dim ? 0 : item * head_dim * cache.key_stride;
  cache.scales_at =
      cache.values_at + item * block_size * (latent_dim ? cache.key_stride : cache.value_stride);
  if (format == Format::kInt8) cache.scale_stride = round_up(block_size, kernels_.lanes);
  // The padding is that of `vector_bytes` in fd_backends/ops/cache_layout.py, which gives the
  // reason.
  cache.head_bytes =
      cache.scales_at + 2 * sizeof(float) * cache.scale_stride * ceil_div(head_dim, 256);
  return cache;
}

size_t Device::cache_block_bytes(const CacheShape& shape) const {
  return cache_layout(shape).block_bytes();
}

LayerCache Device::new_cache(const CacheShape& shape, int blocks) const {
  require(blocks > 0, "a cache needs at least one block");
  Cache cache = cache_layout(shape);
  Memory memory = map_pages(blocks * cache.block_bytes());
  cache.data = reinterpret_cast<decltype(cache.data)>(memory.get());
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
  const int tokens = shape.latent_dim ? kLatentTaskTokens : kTaskTokens;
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
  const bool few_tasks = sequences * kv_heads < 8 * stream_.threads();
  for (int s = 0; s < sequences; ++s) {
    const Range rows{query_starts[s], query_starts[s + 1]};
    const int first_position = seq_lens[s] - rows.size(), spans = ceil_div(seq_lens[s], kSpan);
    require(rows.size() > 0 && first_position >= 0 && seq_lens[s] <= table_width * block_size,
            "attention: a sequence's length does not match its rows or its block table");
    const int32_t* table = plan->block_tables.data() + s * table_width;
    for (int head = 0; head < kv_heads; ++head) {
      if (rows.size() == 1 && spans > 1 && few_tasks) {
        plan->merges.push_back({rows.begin, head, spans, plan->partials});
        for (int span = 0; span < spans; ++span)
          plan->tasks.push_back({{rows, first_position, table}, head, span, plan->partials++});
        continue;
      }
      // The last tokens see the most keys, so they go first and the short tasks fill the gaps.
      for (int t = (rows.size() - 1) / tokens * tokens; t >= 0; t -= tokens) {
        const Range part{rows.begin + t, std::min(rows.end, rows.begin + t + tokens)};
        plan->tasks.push_back({{part, first_position + t, table}, head, -1, 0});
      }
    }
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
  const auto attend_span = cache.latent_dim ? kernels_.attend_latent_span : kernels_.attend_span;
  stream_.submit(plan->tasks.size(), [=, alive = layer.memory,
                                      partials = partials.floats()](int index) {
    const AttentionPlan::Task& task = plan->tasks[index];
    if (task.span < 0) return attend(a, task.queries, task.kv_head);
    attend_span(a, task.queries, task.kv_head, task.span, partials + task.partial * group_floats);
  });
  stream_.submit(plan->merges.size(), [=, this, partials = partials.floats()](int index) {
    const AttentionPlan::Merge& merge = plan->merges[index];
    kernels_.merge_spans(a, merge.row, merge.kv_head, merge.spans,
                         partials + merge.first_partial * group_floats);
  });
  return out;
}

}  // namespace fd
