// The interface between the device, which is compiled once, and the kernels, which are compiled
// once per instruction set. A kernel does one task on one thread, over plain pointers.
//
// Exactness: how work is cut into tasks never changes the order in which a result is summed.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fd {

struct Range {
  int begin, end;
  int size() const { return end - begin; }
};

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr size_t round_up(size_t a, size_t b) { return (a + b - 1) / b * b; }

// Part `index` of `parts` nearly equal parts of 0 to `size`.
constexpr Range part_of(int size, int parts, int index) {
  return {int(int64_t(size) * index / parts), int(int64_t(size) * (index + 1) / parts)};
}

// The calling thread's own T, which starts as T{}. Each Tag has its own.
//
// Never declare a thread_local anywhere else. clang keeps values in the registers xmm16 to xmm31
// across the lookup of one, and a thread's first lookup calls the C library, which overwrites them.
template <class T, class Tag>
__attribute__((noinline)) T& per_thread() {
  static thread_local T value{};
  return value;
}

// kExponent is a float's exponent byte alone, which only MXFP4's scales are.
// The last eight are GGUF's. No matrix has kQ4_0 or kQ8_0, which are kept as kInt4 and kInt8.
// The predicates below rely on this order.
// clang-format off
enum class Format {
  kFloat32, kFloat16, kBfloat16, kExponent, kInt4, kInt8, kFp8, kMxfp4,
  kQ4_0, kQ8_0, kQ4_1, kQ5_0, kQ5_1, kQ4_K, kQ5_K, kQ6_K
};
// clang-format on

constexpr bool is_float(Format format) { return format <= Format::kBfloat16; }
constexpr bool is_quantized(Format format) { return format >= Format::kInt4; }
constexpr int format_bytes(Format format) {
  return format == Format::kFloat32 ? 4 : format == Format::kExponent ? 1 : 2;
}
constexpr int code_bits(Format format) {
  return format == Format::kInt4 || format == Format::kMxfp4 ? 4 : 8;
}

// One group of a GGUF type: its inputs, their codes' width, and its bytes in the file and here.
struct GgufType {
  int size, bits, stored_bytes, kept_bytes;
};

constexpr bool is_gguf(Format format) { return format >= Format::kQ4_0; }
constexpr GgufType gguf_type(Format format) {
  constexpr GgufType kTypes[] = {{32, 4, 18, 18},    {32, 8, 34, 34},   {32, 4, 20, 20},
                                 {32, 5, 22, 22},    {32, 5, 24, 24},   {256, 4, 144, 148},
                                 {256, 5, 176, 180}, {256, 6, 210, 210}};
  return kTypes[int(format) - int(Format::kQ4_0)];
}

// A quantized product sums this many inputs before it applies a scale. A group is whole blocks.
constexpr int kBlock = 32;

// What a quantized weight has besides its codes: see fd_backends.contract.QuantizedFormat.
struct Groups {
  int size, count;
  Format scale_format;
  bool short_scales, has_zeros, int8_activations;
  // These two hold, for each panel and then each group, a value for each of the panel's outputs.
  char* scales = nullptr;
  uint8_t* zeros = nullptr;
  uint32_t* floors = nullptr;  // For short scales, the bits of each output's least one.
  int32_t* places = nullptr;   // The column of each input, or null if that is its own number.

  int width() const { return size * count; }
  int scale_bytes() const { return short_scales ? 1 : format_bytes(scale_format); }
};

// The fields of fd_backends.contract.ScaleSearch, and the groups that it is for.
struct Rounding {
  int group_size;
  float zero;  // The code of 0.
  bool short_scales;
  int dropped_bits, candidates;
};

// An [outputs, inputs] weight, cut into panels of two vectors' worth of outputs. A panel holds, for
// each input in turn, that input's weight in each of the panel's outputs. For quantized weights,
// see kernels/codes.h and kernels/gguf_layout.h.
struct Matrix {
  char* data;
  const float* bias;  // Null, or padded to whole panels.
  Format format;
  int outputs, inputs;
  size_t panel_bytes;
  Groups groups{};
};

// The fields of fd_backends.contract.Activation.
struct Activation {
  enum class Function { kSilu, kGeluTanh, kRelu, kSigmoid, kTanh } function;
  float input_scale, output_scale;
};

// The activation between an expert's two products: see fd_backends.contract.ExpertOptions.
struct Gating {
  Activation::Function function;
  bool is_clamped;  // Then it is fd_backends.contract.ClampedSwiglu.
  float limit, alpha;
};

struct Rope {
  int heads, kv_heads, head_dim, angles;
  bool interleaved;
  const float *query_norm, *key_norm;  // Both null if heads are not normalised.
  float eps;
};

constexpr int cache_item_bytes(Format format) {
  return format == Format::kInt8 ? 1 : format_bytes(format);
}

// One layer's cache. Each (block, head) has its keys as [head_dim, key_stride], so that one vector
// holds several tokens, followed by its values as [block_size, value_stride].
//
// A latent cache has rows [block_size, key_stride] instead, each with a token's value and then its
// key. A row is at least value_stride long.
//
// In int8, the floats [2, scale_stride] follow the keys or the rows: each key's scale, and then
// each value's.
struct Cache {
  char* data;
  Format format;
  int block_size, kv_heads, head_dim;
  int latent_dim;  // 0 unless it is latent.
  int key_stride = 0, value_stride = 0, scale_stride = 0;
  size_t values_at = 0, scales_at = 0, head_bytes = 0;  // In bytes, within one (block, head).

  int value_dim() const { return latent_dim ? latent_dim : head_dim; }
  size_t block_bytes() const { return kv_heads * head_bytes; }
  char* keys(int block, int head) const {
    return data + (size_t(block) * kv_heads + head) * head_bytes;
  }
  char* values(int block, int head) const { return keys(block, head) + values_at; }
  float* scales(int block, int head) const {
    return reinterpret_cast<float*>(keys(block, head) + scales_at);
  }
  char* latent_row(int block, int head, int offset) const {
    return keys(block, head) + offset * key_stride * cache_item_bytes(format);
  }
};

// Attention is summed over spans of this many positions, and the spans are merged in order. They
// start at multiples of it, whether one thread walks them all or each has a thread of its own.
constexpr int kSpan = 256;

// Consecutive rows of one sequence.
struct Queries {
  Range rows;
  int first_position;
  const int32_t* block_table;

  int last_position() const { return first_position + rows.size() - 1; }
};

struct Attention {
  const float* qkv;
  float* out;
  Cache cache;
  int heads;
  int window;  // INT_MAX without a sliding window.
  float scale;
  float soft_cap;      // 0 without one.
  const float* sinks;  // One logit for each head, or null.

  int group() const { return heads / cache.kv_heads; }
  int qkv_floats() const {
    return heads * (cache.head_dim + cache.latent_dim) +
           cache.kv_heads * (cache.head_dim + cache.value_dim());
  }
  // A partial result is the weighted sum of values, the largest score and the sum of weights.
  // It is padded to whole cache lines.
  int partial_floats() const { return cache.value_stride + 16; }
  // The spans of which any of the queries sees a part.
  Range spans_seen(const Queries& q) const {
    const int first = q.first_position < window ? 0 : q.first_position + 1 - window;
    return {first / kSpan, q.last_position() / kSpan + 1};
  }
};

// One sequence's rows, and the slots of its recurrent state: see fd_backends.contract.StateSlots.
struct StateRows {
  Range rows;
  int read;
  const int32_t* write;  // For each row of the step.
};

struct Convolution {
  const float *x, *weight;
  float *states, *out;
  int width, taps;
};

struct DeltaRule {
  const float *qkv, *gates, *a_log, *dt_bias;
  // Each row's normalised queries and keys, and then each value head's decay and beta.
  float* prepared;
  float *states, *out;
  int key_heads, value_heads, key_dim, value_dim;
  float eps;

  int qkv_width() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
  int prepared_width() const { return 2 * (key_heads * key_dim + value_heads); }
};

struct SparseRow {
  const int32_t* ids;
  const float* values;
  int size;
};

struct Edits {
  SparseRow history, bias;
  float repetition, presence, frequency;
  const int32_t* mask;  // May be null.
};

struct Draw {
  int vocab_limit;
  float temperature, min_p;
  int top_k;
  float top_p, uniform;
};

// As in fd_backends.contract.
constexpr int kAllBanned = -1, kNotFinite = -2;

struct Score {
  int token, top_k;
  float temperature;
  bool normalize;
  float* logprob;
  int32_t *rank, *top_ids;
  float *top_logprobs, *entropy;
};

// Computes some rows and panels of x @ weight.T. Tasks with the same `key` have the same weight and
// rows, so a thread prepares those rows only once. A task with kNoKey shares nothing.
using LinearKernel = void (*)(const Matrix&, const float* x, float* out, Range rows, Range panels,
                              uint64_t key);
constexpr uint64_t kNoKey = 0;

struct Kernels {
  const char* name;
  int lanes;      // Floats in a vector.
  int tile_rows;  // The most rows that share one pass over a panel.

  int panel_outputs() const { return 2 * lanes; }
  int panels_of(const Matrix& m) const { return ceil_div(m.outputs, panel_outputs()); }

  // For weights of floats, of plain codes and of GGUF's types, in that order.
  void (*pack)(const Matrix&, const char* source, Range outputs);
  void (*unpack)(const Matrix&, int output, float* out);
  LinearKernel linear;
  void (*pack_codes)(const Matrix&, int output, const uint8_t* codes, const char* scales,
                     const uint8_t* zeros);
  void (*unpack_codes)(const Matrix&, int output, float* out);
  LinearKernel quantized_linear;
  void (*pack_gguf)(const Matrix&, int output, const uint8_t* stored);
  void (*unpack_gguf)(const Matrix&, int output, float* out);
  LinearKernel gguf_linear;

  LinearKernel integer_linear;  // For rounded activations, with plain codes or GGUF's types.
  void (*round_row)(const Rounding&, const char* source, Format, int inputs, uint8_t* codes,
                    uint16_t* scales);

  void (*add)(const float* a, const float* b, float* out, int size);
  void (*add_scaled)(const float* base, const float* x, float factor, float* out, int size);
  void (*rms_norm)(const float* x, const float* weight, float eps, float* out, int size);
  void (*gated_silu)(const float* gate, const float* up, float* out, int size);
  void (*gated)(const Gating&, const float* gate, const float* up, float* out, int size);
  void (*activate)(const Activation&, const float* x, float* out, int size);
  void (*multiply)(const float* a, const float* b, float* out, int size);
  // The weight may be null.
  void (*offset_rms_norm)(const float* x, const float* weight, float offset, float eps, float* out,
                          int size);
  void (*rope)(const Rope&, const float* qkv, const float* angles, float* out);

  void (*write_slot)(const Cache&, int slot, const float* keys_and_values);
  // All spans of some queries, for some key heads.
  void (*attend)(const Attention&, const Queries&, Range kv_heads);
  // Some spans of one token, into partials [spans, query heads]; and the merge of such partials.
  void (*attend_spans)(const Attention&, const Queries&, int kv_head, Range spans, float* partials);
  void (*merge_spans)(const Attention&, int row, int kv_head, int spans, const float* partials);
  // `attend` and `attend_spans` for a latent cache.
  void (*attend_latent)(const Attention&, const Queries&, Range kv_heads);
  void (*attend_latent_spans)(const Attention&, const Queries&, int kv_head, Range spans,
                              float* partials);

  void (*convolve)(const Convolution&, const StateRows&, Range columns);
  void (*prepare_delta_row)(const DeltaRule&, size_t row);
  void (*advance_delta_head)(const DeltaRule&, const StateRows&, int head);

  void (*edit)(const Edits&, float* logits, int size);
  int (*draw)(const Draw&, const float* logits, int size, float* processed);
  void (*score)(const Score&, const float* logits, int size);
};

}  // namespace fd
