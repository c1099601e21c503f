// Making quantized weights. The operations that take other weights take these too.
#include "device.h"

namespace fd {

Weight Device::new_quantized_weight(int outputs, int inputs, Format format, Groups groups,
                                    Host<int32_t> places, Host<float> bias) {
  require(outputs > 0 && inputs > 0 && is_quantized(format), "a quantized weight needs codes");
  require(groups.size > 0 && groups.size % kBlock == 0 && groups.width() >= inputs,
          "groups must be whole blocks, and hold every input");
  require(bias.empty() || bias.size() == size_t(outputs), "a bias needs one value per output");
  require(places.empty() || places.size() == size_t(inputs), "each input needs one place");
  for (int32_t place : places)
    require(place >= 0 && place < groups.width(), "a place lies outside the groups");
  require(!groups.int8_activations ||
              (format != Format::kFp8 && (!groups.has_zeros || format == Format::kInt4)),
          "rounded activations need integer codes, and 4-bit ones if they have zero points");
  require(!is_gguf(format) || (groups.size == gguf_type(format).size && !groups.has_zeros &&
                               groups.scale_format == Format::kFloat16),
          "a GGUF type has groups of its own size, float16 scales and no zero points");
  if (format == Format::kQ4_0) format = Format::kInt4;
  if (format == Format::kQ8_0) format = Format::kInt8;
  require((format == Format::kMxfp4) == (groups.scale_format == Format::kExponent) &&
              !(format == Format::kMxfp4 && groups.has_zeros),
          "MXFP4, and nothing else, has exponents as scales and no zero points");
  require(!groups.short_scales || groups.scale_format == Format::kBfloat16,
          "short scales must come as bfloat16");

  const size_t panel = kernels_.panel_outputs(), padded = round_up(outputs, panel);
  const size_t row_bytes = is_gguf(format) ? size_t(groups.count) * gguf_type(format).kept_bytes
                                           : size_t(groups.width()) * code_bits(format) / 8;
  size_t size = 0;
  const auto reserve = [&](size_t bytes) {
    return std::exchange(size, size + round_up(bytes, 64));
  };
  reserve(padded * row_bytes);
  const size_t scales = reserve(is_gguf(format) ? 0 : padded * groups.count * groups.scale_bytes());
  const size_t zeros = reserve(groups.has_zeros ? padded * groups.count : 0);
  const size_t floors = reserve(groups.short_scales ? 4 * padded : 0);
  const size_t placed = reserve(places.size_bytes());
  const size_t biases = reserve(bias.empty() ? 0 : 4 * padded);

  Memory memory = arena_.take(size);
  char* data = memory.get();
  groups.scales = data + scales;
  groups.zeros = groups.has_zeros ? reinterpret_cast<uint8_t*>(data + zeros) : nullptr;
  groups.floors = reinterpret_cast<uint32_t*>(data + floors);
  groups.places = places.empty() ? nullptr : reinterpret_cast<int32_t*>(data + placed);
  float* own_bias = bias.empty() ? nullptr : reinterpret_cast<float*>(data + biases);
  std::copy(places.begin(), places.end(), groups.places);
  std::copy(bias.begin(), bias.end(), own_bias);
  return {{data, own_bias, format, outputs, inputs, panel * row_bytes, groups}, memory};
}

void Device::fill_quantized_weight(const Weight& weight, int first_output, Host<uint8_t> codes,
                                   Host<char> scales, Host<uint8_t> zeros) {
  const Matrix& m = weight.matrix;
  require(is_quantized(m.format) && !is_gguf(m.format), "this weight has no plain codes");
  const size_t width = m.groups.width(), groups = m.groups.count, rows = codes.size() / width;
  const size_t scale_bytes = groups * format_bytes(m.groups.scale_format);
  require(codes.size() % width == 0 && first_output >= 0 &&
              first_output + rows <= size_t(m.outputs) && scales.size() == rows * scale_bytes &&
              zeros.size() == (m.groups.has_zeros ? rows * groups : 0),
          "these rows do not fit the weight");
  for_each_row(rows, width, [&](size_t row) {
    kernels_.pack_codes(m, first_output + row, &codes[row * width], &scales[row * scale_bytes],
                        zeros.empty() ? nullptr : &zeros[row * groups]);
  });
  stream_.wait(stream_.mark());
}

void Device::fill_gguf_weight(const Weight& weight, int first_output, Host<uint8_t> stored) {
  const Matrix& m = weight.matrix;
  const Format type = m.format == Format::kInt4   ? Format::kQ4_0
                      : m.format == Format::kInt8 ? Format::kQ8_0
                                                  : m.format;
  require(is_gguf(type) && m.groups.size == gguf_type(type).size && !m.groups.has_zeros &&
              m.groups.scale_format == Format::kFloat16,
          "this weight has no GGUF type");
  const size_t row_bytes = size_t(m.groups.count) * gguf_type(type).stored_bytes;
  const size_t rows = stored.size() / row_bytes;
  require(stored.size() % row_bytes == 0 && first_output >= 0 &&
              first_output + rows <= size_t(m.outputs),
          "these rows do not fit the weight");
  for_each_row(rows, m.groups.width(), [&](size_t row) {
    kernels_.pack_gguf(m, first_output + row, &stored[row * row_bytes]);
  });
  stream_.wait(stream_.mark());
}

void Device::round_weights(const Rounding& rounding, Host<char> values, Format format, int inputs,
                           std::span<uint8_t> codes, std::span<uint16_t> scales) {
  require(inputs > 0 && rounding.group_size > 0 && rounding.group_size % kBlock == 0 &&
              is_float(format),
          "round_weights: needs floats, in groups of whole blocks");
  const size_t row_bytes = size_t(inputs) * format_bytes(format), rows = values.size() / row_bytes;
  const size_t groups = ceil_div(inputs, rounding.group_size), width = groups * rounding.group_size;
  require(codes.size() == rows * width && scales.size() == rows * groups,
          "round_weights: the results have other sizes than the rows");
  for_each_row(rows, width, [&](size_t row) {
    kernels_.round_row(rounding, &values[row * row_bytes], format, inputs, &codes[row * width],
                       &scales[row * groups]);
  });
  stream_.wait(stream_.mark());
}

}  // namespace fd
