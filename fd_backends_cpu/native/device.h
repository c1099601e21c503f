// The operations behind CpuOps. Each checks its shapes, allocates its result, cuts the work into
// tasks and queues them. Only loading weights, releasing memory and `Stream::wait` block. One
// thread at a time may use a device.
#pragma once

#include <optional>
#include <span>
#include <stdexcept>
#include <tuple>

#include "kernels.h"
#include "memory.h"
#include "stream.h"

namespace fd {

template <class T>
using Host = std::span<const T>;

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

struct Weight {
  Matrix matrix;
  Memory memory;
};

// One projection of each of a layer's experts, or of each head.
struct Experts {
  std::shared_ptr<const std::vector<Weight>> each;

  const Matrix& operator[](int expert) const { return (*each)[expert].matrix; }
};

// The fields of fd_backends.contract.RouterOptions.
struct Routing {
  bool sigmoid;
  int groups, top_groups, top_k;
  bool renormalize;
  float least_sum, scale;
  bool bias_on_logits, groups_by_best;
};

// The fields of fd_backends.contract.CacheShape. `latent_dim` is 0 unless the cache is latent.
struct CacheShape {
  int block_size, kv_heads, head_dim, latent_dim;
  Format format;
};

struct LayerCache {
  Cache cache;
  int blocks;
  Memory memory;
};

// A step's layout, cut into tasks.
struct AttentionPlan {
  struct Task {
    Queries queries;
    Range kv_heads;
  };
  // One token and key head, whose spans are shared among `parts` tasks and then merged.
  struct Split {
    Queries queries;
    int kv_head;
    int first_partial;  // Counted in spans, each of which has a partial for every query head.
  };
  std::vector<int32_t> slots, block_tables;
  std::vector<Task> tasks;
  std::vector<Split> splits;
  int block_size, kv_heads, parts = 1, partials = 0, blocks_needed = 0;
};

// Slots that each hold one recurrent state of `floats` numbers.
struct States {
  int slots;
  size_t floats;
  Memory memory;

  float* data() const { return reinterpret_cast<float*>(memory.get()); }
};

struct StatePlan {
  std::vector<int32_t> write;
  std::vector<StateRows> sequences;
  long long slots_needed = 0;
};

struct SparseRows {
  std::vector<int32_t> offsets, ids;
  std::vector<float> values;
};

// The fields of fd_backends.contract.LogitEdits. An empty vector stands for None.
struct LogitEdits {
  std::vector<int32_t> replaced_rows, masked_rows, masks;
  std::vector<float> replacements, repetition, presence, frequency;
  SparseRows history, bias;
};

// The variants that this processor can run, the best first and the baseline last.
std::vector<const Kernels*> runnable_variants();

class Device {
 public:
  Device(const Kernels& kernels, int threads) : kernels_(kernels), stream_(threads) {}

  // device.cpp
  Tensor upload(const void* data, int rows, int columns, bool is_int);
  Memory download(const Tensor& x);  // Filled once the stream has passed this point.
  Stream& stream() { return stream_; }
  void trim();
  void release_memory();
  void close();
  Tensor take_rows(const Tensor& x, const Tensor& rows);
  Tensor carry_tokens(const Tensor& ids, const Tensor& rows, const Tensor& drawn,
                      const Tensor& sources);

  // layer_ops.cpp
  Weight new_weight(int outputs, int inputs, Format format, Host<float> bias);
  void fill_weight(const Weight& weight, int first_output, Host<char> rows);
  Tensor embed(const Tensor& ids, const Weight& weight);
  Tensor linear(const Tensor& x, const Weight& weight);
  Tensor rms_norm(const Tensor& x, const Tensor& weight, float eps);
  std::pair<Tensor, Tensor> add_rms_norm(const Tensor& x, const Tensor& residual,
                                         const Tensor& weight, float eps);
  Tensor gated_silu(const Tensor& gate_up);
  Tensor scale(const Tensor& x, float factor);
  Tensor rope_angles(const Tensor& positions, const Tensor& frequencies, float scale);
  Tensor rope(const Tensor& qkv, const Tensor& angles, int heads, int kv_heads, int head_dim,
              bool interleaved, const Tensor* query_norm, const Tensor* key_norm, float eps);

  // general_ops.cpp
  std::vector<Tensor> split_columns(const Tensor& x, const std::vector<int>& widths);
  Tensor concat_columns(const std::vector<const Tensor*>& parts);
  Tensor activate(const Tensor& x, const Activation& activation);
  Tensor multiply(const Tensor& x, const Tensor& y);
  Tensor grouped_rms_norm(const Tensor& x, const Tensor* weight, int group_size, float eps,
                          float offset, const Tensor* gate);
  Tensor linear_per_head(const Tensor& x, const Experts& heads);

  // quantized_ops.cpp
  Weight new_quantized_weight(int outputs, int inputs, Format format, Groups groups,
                              Host<int32_t> places, Host<float> bias);
  void fill_quantized_weight(const Weight& weight, int first_output, Host<uint8_t> codes,
                             Host<char> scales, Host<uint8_t> zeros);
  void fill_gguf_weight(const Weight& weight, int first_output, Host<uint8_t> stored);
  void round_weights(const Rounding& rounding, Host<char> values, Format format, int inputs,
                     std::span<uint8_t> codes, std::span<uint16_t> scales);

  // expert_ops.cpp
  std::pair<Tensor, Tensor> select_experts(const Tensor& logits, const Tensor* bias,
                                           const Tensor* scales, const Routing& routing);
  Tensor apply_experts(const Tensor& x, const Tensor& ids, const Tensor& weights,
                       const Experts& gate_up, const Experts& down, const Gating& gating);
  Tensor add_weighted(const Tensor& x, const Tensor& y, const Tensor* weights);

  // attention_ops.cpp
  size_t cache_block_bytes(const CacheShape& shape) const;
  LayerCache new_cache(const CacheShape& shape, int blocks) const;
  LayerCache view_cache(const LayerCache& whole, const CacheShape& shape, int blocks) const;
  std::shared_ptr<AttentionPlan> plan_attention(Host<int32_t> slots, Host<int32_t> query_starts,
                                                Host<int32_t> seq_lens, Host<int32_t> block_tables,
                                                const CacheShape& shape) const;
  Tensor attention(const Tensor& qkv, const LayerCache& cache, std::shared_ptr<AttentionPlan> plan,
                   int heads, float scale, std::optional<int> window, std::optional<float> soft_cap,
                   const Tensor* sinks);

  // recurrent_ops.cpp
  States new_states(int slots, size_t floats) const;
  std::shared_ptr<StatePlan> plan_states(Host<int32_t> query_starts, Host<int32_t> read,
                                         Host<int32_t> write) const;
  Tensor causal_conv(const Tensor& x, const Tensor& weight, const States& states,
                     std::shared_ptr<StatePlan> plan);
  Tensor gated_delta_rule(const Tensor& qkv, const Tensor& gates, const States& states,
                          std::shared_ptr<StatePlan> plan, int key_heads, int key_dim,
                          int value_dim, const Tensor& a_log, const Tensor& dt_bias, float eps);

  // sampling_ops.cpp
  Tensor edit_logits(const Tensor& logits, LogitEdits edits);
  std::pair<Tensor, std::optional<Tensor>> draw(const Tensor& logits, int vocab_limit,
                                                Host<float> temperatures, Host<float> min_p,
                                                Host<int32_t> top_k, Host<float> top_p,
                                                Host<float> uniforms, bool keep_processed);
  std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> logprobs(const Tensor& logits,
                                                              const Tensor& ids,
                                                              Host<float> temperatures,
                                                              Host<bool> normalize,
                                                              Host<int32_t> top_k);

 private:
  Tensor floats(int rows, int columns) { return Tensor(pool_, rows, columns, false); }
  Tensor ints(int rows, int columns) { return Tensor(pool_, rows, columns, true); }

  // Queues body(row) for each row, in tasks large enough to be worth handing to another thread.
  template <class Body>
  void for_each_row(int rows, int floats_per_row, Body body) {
    constexpr int kTaskFloats = 4096;
    const int per_task = std::max(1, kTaskFloats / std::max(1, floats_per_row));
    const int tasks = std::min(ceil_div(rows, per_task), 8 * stream_.threads());
    stream_.submit(tasks, [=, body = std::move(body)](int task) {
      const Range part = part_of(rows, tasks, task);
      for (int row = part.begin; row < part.end; ++row) body(size_t(row));
    });
  }

  // A band of rows stays in the L2 cache while a weight's panels pass by. It has at least four
  // tiles, or fetching the panels would take longer than using them.
  int tiles_in_band(const Matrix& m) const {
    constexpr int kBandBytes = 128 << 10;
    const int row_bytes = m.inputs * (m.groups.int8_activations ? 1 : 4);
    // Codes are converted to floats once for each band, which takes as long as two more rows.
    const int min_tiles =
        is_quantized(m.format) && !m.groups.int8_activations ? 72 / kernels_.tile_rows : 4;
    return std::max(min_tiles, kBandBytes / (row_bytes * kernels_.tile_rows));
  }

  // Runs one task of a product, with the kernel for the weight's format.
  void run_linear(const Matrix& m, const float* x, float* out, Range rows, Range panels,
                  uint64_t key) const {
    const auto kernel = m.groups.int8_activations ? kernels_.integer_linear
                        : is_gguf(m.format)       ? kernels_.gguf_linear
                        : is_quantized(m.format)  ? kernels_.quantized_linear
                                                  : kernels_.linear;
    kernel(m, x, out, rows, panels, key);
  }

  Cache cache_layout(const CacheShape& shape) const;

  const Kernels& kernels_;
  Arena arena_{stream_};
  std::shared_ptr<Pool> pool_ = std::make_shared<Pool>();
  Stream stream_;  // Last, so that its workers end before any memory goes.
};

}  // namespace fd
