// The Python module. Its users are fd_backends_cpu and fd_backends/contract/native_rounding.py.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "device.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace fd;

namespace {

template <class T>
using Array = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;
using Ints = Array<int32_t>;
using Floats = Array<float>;
using Bytes = Array<uint8_t>;
template <class T>
using Output = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

// Queued stages share the plan itself and not its Python object, so they never need the GIL.
struct PlannedAttention {
  std::shared_ptr<AttentionPlan> shared;
};

struct PlannedStates {
  std::shared_ptr<StatePlan> shared;
};

template <class T>
Host<T> view(const Array<T>& array) {
  return {array.data(), array.size()};
}

template <class T>
Host<T> view(const std::optional<Array<T>>& array) {
  return array ? view(*array) : Host<T>();
}

Host<char> bytes_of(const Bytes& array) {
  return {reinterpret_cast<const char*>(array.data()), array.size()};
}

template <class T>
std::vector<T> copy(const Array<T>& array) {
  return {array.data(), array.data() + array.size()};
}

template <class T>
Tensor upload(Device& device, const Array<T>& array) {
  require(array.ndim() == 1 || array.ndim() == 2, "upload: needs one or two dimensions");
  return device.upload(array.data(), array.shape(0),
                       array.ndim() == 2 ? int(array.shape(1)) : Tensor::kVector,
                       std::is_integral_v<T>);
}

nb::ndarray<nb::numpy> download(Device& device, const Tensor& x) {
  auto* host = new Memory(device.download(x));
  const nb::capsule owner(host, [](void* memory) noexcept { delete static_cast<Memory*>(memory); });
  const size_t shape[] = {size_t(x.rows), size_t(x.width())};
  return nb::ndarray<nb::numpy>(host->get(), x.columns == Tensor::kVector ? 1 : 2, shape, owner,
                                nullptr, x.is_int ? nb::dtype<int32_t>() : nb::dtype<float>());
}

void wait_for(Device& device, uint64_t mark) {
  {
    nb::gil_scoped_release unlocked;
    device.stream().wait(mark);
  }
  device.trim();
}

const Kernels& variant_named(const std::string& name) {
  for (const Kernels* kernels : runnable_variants())
    if (name == kernels->name) return *kernels;
  throw std::invalid_argument("this processor cannot run the variant " + name);
}

void bind_edits(nb::module_& m) {
  nb::class_<LogitEdits>(m, "LogitEdits")
      .def(nb::init<>())
      .def("replace",
           [](LogitEdits& e, Ints rows, Floats logits) {
             e.replaced_rows = copy(rows);
             e.replacements = copy(logits);
           })
      .def("penalize",
           [](LogitEdits& e, Ints offsets, Ints ids, Floats counts, Floats repetition,
              Floats presence, Floats frequency) {
             e.history = {copy(offsets), copy(ids), copy(counts)};
             e.repetition = copy(repetition);
             e.presence = copy(presence);
             e.frequency = copy(frequency);
           })
      .def("bias", [](LogitEdits& e, Ints offsets, Ints ids,
                      Floats values) { e.bias = {copy(offsets), copy(ids), copy(values)}; })
      .def("mask", [](LogitEdits& e, Ints rows, Ints words) {
        e.masked_rows = copy(rows);
        e.masks = copy(words);
      });
}

void bind_device(nb::module_& m) {
  nb::class_<Device>(m, "Device")
      .def("__init__",
           [](Device* self, const std::string& variant, int threads) {
             require(threads > 0, "a device needs at least one thread");
             new (self) Device(variant_named(variant), threads);
           })
      .def("upload", upload<float>, "array"_a.noconvert())
      .def("upload", upload<int32_t>, "array"_a.noconvert())
      .def("download", download)
      .def("mark", [](Device& d) { return d.stream().mark(); })
      .def("wait", wait_for)
      .def("release_memory", &Device::release_memory)
      .def("close", &Device::close)
      .def("take_rows", &Device::take_rows)
      .def("carry_tokens", &Device::carry_tokens)
      .def(
          "new_weight",
          [](Device& d, int outputs, int inputs, Format format, std::optional<Floats> bias) {
            return d.new_weight(outputs, inputs, format, view(bias));
          },
          "outputs"_a, "inputs"_a, "format"_a, "bias"_a.none())
      .def("fill_weight", [](Device& d, const Weight& weight, int first_output,
                             Bytes rows) { d.fill_weight(weight, first_output, bytes_of(rows)); })
      .def(
          "new_quantized_weight",
          [](Device& d, int outputs, int inputs, Format format, const Groups& groups,
             std::optional<Ints> places, std::optional<Floats> bias) {
            return d.new_quantized_weight(outputs, inputs, format, groups, view(places),
                                          view(bias));
          },
          "outputs"_a, "inputs"_a, "format"_a, "groups"_a, "places"_a.none(), "bias"_a.none())
      .def(
          "fill_quantized_weight",
          [](Device& d, const Weight& weight, int first_output, Bytes codes, Bytes scales,
             std::optional<Bytes> zeros) {
            d.fill_quantized_weight(weight, first_output, view(codes), bytes_of(scales),
                                    view(zeros));
          },
          "weight"_a, "first_output"_a, "codes"_a, "scales"_a, "zeros"_a.none())
      .def("fill_gguf_weight",
           [](Device& d, const Weight& weight, int first_output, Bytes stored) {
             d.fill_gguf_weight(weight, first_output, view(stored));
           })
      .def("round_weights",
           [](Device& d, const Rounding& rounding, Bytes values, Format format, int inputs,
              Output<uint8_t> codes, Output<uint16_t> scales) {
             d.round_weights(rounding, bytes_of(values), format, inputs,
                             {codes.data(), codes.size()}, {scales.data(), scales.size()});
           })
      .def("embed", &Device::embed)
      .def("linear", &Device::linear)
      .def("rms_norm", &Device::rms_norm)
      .def("add_rms_norm", &Device::add_rms_norm)
      .def("gated_silu", &Device::gated_silu)
      .def("scale", &Device::scale)
      .def("split_columns",
           [](Device& d, const Tensor& x, const std::vector<int>& widths) {
             nb::list parts;  // A tensor cannot be copied, as converting a vector would ask.
             for (Tensor& part : d.split_columns(x, widths)) parts.append(std::move(part));
             return parts;
           })
      .def("concat_columns", &Device::concat_columns)
      .def("activate",
           [](Device& d, const Tensor& x, Activation::Function function, float input_scale,
              float output_scale) { return d.activate(x, {function, input_scale, output_scale}); })
      .def("multiply", &Device::multiply)
      .def("grouped_rms_norm", &Device::grouped_rms_norm, "x"_a, "weight"_a.none(), "group_size"_a,
           "eps"_a, "offset"_a, "gate"_a.none())
      .def("linear_per_head", &Device::linear_per_head)
      .def("select_experts", &Device::select_experts, "logits"_a, "bias"_a.none(),
           "scales"_a.none(), "routing"_a)
      .def("apply_experts", &Device::apply_experts)
      .def("add_weighted", &Device::add_weighted, "x"_a, "y"_a, "weights"_a.none())
      .def("rope_angles", &Device::rope_angles)
      .def("rope", &Device::rope, "qkv"_a, "angles"_a, "heads"_a, "kv_heads"_a, "head_dim"_a,
           "interleaved"_a, "query_norm"_a.none() = nb::none(), "key_norm"_a.none() = nb::none(),
           "eps"_a = 0.f)
      .def("cache_block_bytes", &Device::cache_block_bytes)
      .def("new_cache", &Device::new_cache)
      .def("view_cache", &Device::view_cache)
      .def("plan_attention",
           [](Device& d, Ints slots, Ints query_starts, Ints seq_lens, Ints block_tables,
              const CacheShape& shape) {
             return PlannedAttention{d.plan_attention(view(slots), view(query_starts),
                                                      view(seq_lens), view(block_tables), shape)};
           })
      .def(
          "attention",
          [](Device& d, const Tensor& qkv, const LayerCache& cache, const PlannedAttention& plan,
             int heads, float scale, std::optional<int> window, std::optional<float> soft_cap,
             const Tensor* sinks) {
            return d.attention(qkv, cache, plan.shared, heads, scale, window, soft_cap, sinks);
          },
          "qkv"_a, "cache"_a, "plan"_a, "heads"_a, "scale"_a, "window"_a.none(),
          "soft_cap"_a.none(), "sinks"_a.none())
      .def("new_states", &Device::new_states)
      .def("plan_states",
           [](Device& d, Ints query_starts, Ints read, Ints write) {
             return PlannedStates{d.plan_states(view(query_starts), view(read), view(write))};
           })
      .def("causal_conv",
           [](Device& d, const Tensor& x, const Tensor& weight, const States& states,
              const PlannedStates& plan) { return d.causal_conv(x, weight, states, plan.shared); })
      .def("gated_delta_rule",
           [](Device& d, const Tensor& qkv, const Tensor& gates, const States& states,
              const PlannedStates& plan, int key_heads, int key_dim, int value_dim,
              const Tensor& a_log, const Tensor& dt_bias, float eps) {
             return d.gated_delta_rule(qkv, gates, states, plan.shared, key_heads, key_dim,
                                       value_dim, a_log, dt_bias, eps);
           })
      .def("edit_logits", [](Device& d, const Tensor& logits,
                             LogitEdits& edits) { return d.edit_logits(logits, std::move(edits)); })
      .def("draw",
           [](Device& d, const Tensor& logits, int vocab_limit, Floats temperatures, Floats min_p,
              Ints top_k, Floats top_p, Floats uniforms, bool keep_processed) {
             return d.draw(logits, vocab_limit, view(temperatures), view(min_p), view(top_k),
                           view(top_p), view(uniforms), keep_processed);
           })
      .def("logprobs", [](Device& d, const Tensor& logits, const Tensor& ids, Floats temperatures,
                          Array<bool> normalize, Ints top_k) {
        return d.logprobs(logits, ids, view(temperatures), view(normalize), view(top_k));
      });
}

}  // namespace

NB_MODULE(_fd_backends_cpu, m) {
  nb::set_leak_warnings(false);  // An engine that is still alive at exit is no fault.
  nb::enum_<Format>(m, "Format")
      .value("float32", Format::kFloat32)
      .value("float16", Format::kFloat16)
      .value("bfloat16", Format::kBfloat16)
      .value("int4", Format::kInt4)
      .value("int8", Format::kInt8)
      .value("fp8", Format::kFp8)
      .value("mxfp4", Format::kMxfp4)
      .value("q4_0", Format::kQ4_0)
      .value("q8_0", Format::kQ8_0)
      .value("q4_1", Format::kQ4_1)
      .value("q5_0", Format::kQ5_0)
      .value("q5_1", Format::kQ5_1)
      .value("q4_k", Format::kQ4_K)
      .value("q5_k", Format::kQ5_K)
      .value("q6_k", Format::kQ6_K)
      .value("float8_e8m0fnu", Format::kExponent);
  nb::enum_<Activation::Function>(m, "Function")
      .value("silu", Activation::Function::kSilu)
      .value("gelu_tanh", Activation::Function::kGeluTanh)
      .value("relu", Activation::Function::kRelu)
      .value("sigmoid", Activation::Function::kSigmoid)
      .value("tanh", Activation::Function::kTanh);
  nb::class_<Groups>(m, "Groups").def(nb::init<int, int, Format, bool, bool, bool>());
  nb::class_<Rounding>(m, "Rounding").def(nb::init<int, float, bool, int, int>());
  nb::class_<Tensor>(m, "Tensor");
  nb::class_<Weight>(m, "Weight");
  nb::class_<Experts>(m, "Experts").def("__init__", [](Experts* self, std::vector<Weight> each) {
    new (self) Experts{std::make_shared<const std::vector<Weight>>(std::move(each))};
  });
  nb::class_<CacheShape>(m, "CacheShape").def(nb::init<int, int, int, int, Format>());
  nb::class_<Routing>(m, "Routing")
      .def(nb::init<bool, int, int, int, bool, float, float, bool, bool>());
  nb::class_<Gating>(m, "Gating").def(nb::init<Activation::Function, bool, float, float>());
  nb::class_<LayerCache>(m, "LayerCache");
  nb::class_<States>(m, "States");
  nb::class_<PlannedStates>(m, "StatePlan");
  nb::class_<PlannedAttention>(m, "AttentionPlan");
  bind_edits(m);
  bind_device(m);
  m.def("variants", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : runnable_variants()) names.push_back(kernels->name);
    return names;
  });
}
