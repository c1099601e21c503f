// Weights of floats, and the operations of a dense layer other than attention.
#include <cmath>

#include "device.h"

namespace fd {

Weight Device::new_weight(int outputs, int inputs, Format format, Host<float> bias) {
  require(outputs > 0 && inputs > 0 && is_float(format), "a weight needs floats");
  require(bias.empty() || bias.size() == size_t(outputs), "a bias needs one value per output");
  const int panel = kernels_.panel_outputs(), panels = ceil_div(outputs, panel);
  const size_t panel_bytes = size_t(inputs) * panel * format_bytes(format);
  Memory memory = arena_.take(panels * (panel_bytes + (bias.empty() ? 0 : 4 * panel)));
  float* own_bias =
      bias.empty() ? nullptr : reinterpret_cast<float*>(memory.get() + panels * panel_bytes);
  std::copy(bias.begin(), bias.end(), own_bias);
  return {{memory.get(), own_bias, format, outputs, inputs, panel_bytes}, memory};
}

void Device::fill_weight(const Weight& weight, int first_output, Host<char> rows) {
  const Matrix& m = weight.matrix;
  const size_t row_bytes = size_t(m.inputs) * format_bytes(m.format);
  const int count = rows.size() / row_bytes, tasks = stream_.threads();
  require(rows.size() % row_bytes == 0 && first_output >= 0 && first_output + count <= m.outputs,
          "these rows do not fit the weight");
  stream_.submit(tasks, [&](int task) {
    const Range part = part_of(count, tasks, task);
    kernels_.pack(m, rows.data() + part.begin * row_bytes,
                  {first_output + part.begin, first_output + part.end});
  });
  stream_.wait(stream_.mark());
}

Tensor Device::embed(const Tensor& ids, const Weight& weight) {
  require(ids.is_int, "embed: ids must be int32");
  const int width = weight.matrix.inputs;
  const Format format = weight.matrix.format;
  const auto unpack = is_gguf(format)        ? kernels_.unpack_gguf
                      : is_quantized(format) ? kernels_.unpack_codes
                                             : kernels_.unpack;
  Tensor out = floats(ids.rows, width);
  for_each_row(ids.rows, width, [=, ids = ids.ints(), to = out.floats()](size_t row) {
    unpack(weight.matrix, std::clamp(ids[row], 0, weight.matrix.outputs - 1), to + row * width);
  });
  return out;
}

Tensor Device::linear(const Tensor& x, const Weight& weight) {
  const Matrix& m = weight.matrix;
  require(x.columns == m.inputs && !x.is_int, "linear: x does not match the weight's inputs");
  Tensor out = floats(x.rows, m.outputs);
  if (x.rows == 0) return out;

  const int rows = x.rows, tile = kernels_.tile_rows, tiles = ceil_div(rows, tile);
  const int bands = ceil_div(tiles, tiles_in_band(m));
  // Each task starts with cold weights. Few rows cannot hide that, so they get one task per thread.
  // Quantized products are bound by arithmetic, and get one for about every half million weights,
  // so that a late thread delays no other.
  const int panels = kernels_.panels_of(m), threads = stream_.threads();
  const size_t shares = is_quantized(m.format) ? (size_t(m.outputs) * m.inputs >> 19) / threads : 0;
  const int by_size = std::bit_floor(std::clamp<size_t>(shares, 1, 8));
  const int wanted = threads * std::max(by_size, std::clamp(rows / 16, 1, 16));
  // Keys are unique in the process, because one thread may work for several devices.
  static std::atomic<uint64_t> next_key = 1;
  const uint64_t first_key = next_key.fetch_add(bands);
  const int columns = std::min(panels, ceil_div(wanted, bands));
  stream_.submit(bands * columns, [=, this, from = x.floats(), to = out.floats()](int task) {
    const Range band = part_of(tiles, bands, task / columns);
    run_linear(weight.matrix, from, to, {band.begin * tile, std::min(rows, band.end * tile)},
               part_of(panels, columns, task % columns), first_key + task / columns);
  });
  return out;
}

Tensor Device::rms_norm(const Tensor& x, const Tensor& weight, float eps) {
  const int width = x.columns;
  require(weight.rows == width, "rms_norm: x does not match the weight");
  Tensor out = floats(x.rows, width);
  for_each_row(x.rows, width,
               [=, this, x = x.floats(), weight = weight.floats(), to = out.floats()](size_t row) {
                 kernels_.rms_norm(x + row * width, weight, eps, to + row * width, width);
               });
  return out;
}

std::pair<Tensor, Tensor> Device::add_rms_norm(const Tensor& x, const Tensor& residual,
                                               const Tensor& weight, float eps) {
  const int width = x.columns;
  require(weight.rows == width && residual.rows == x.rows && residual.columns == width,
          "add_rms_norm: x, the residual and the weight do not match");
  Tensor out = floats(x.rows, width), sum = floats(x.rows, width);
  for_each_row(x.rows, width,
               [=, this, x = x.floats(), residual = residual.floats(), weight = weight.floats(),
                sum = sum.floats(), to = out.floats()](size_t row) {
                 const size_t at = row * width;
                 kernels_.add(x + at, residual + at, sum + at, width);
                 kernels_.rms_norm(sum + at, weight, eps, to + at, width);
               });
  return {std::move(out), std::move(sum)};
}

Tensor Device::gated_silu(const Tensor& gate_up) {
  require(gate_up.columns % 2 == 0, "gated_silu: needs an even width");
  const int width = gate_up.columns / 2;
  Tensor out = floats(gate_up.rows, width);
  for_each_row(out.rows, 2 * width,
               [=, this, from = gate_up.floats(), to = out.floats()](size_t row) {
                 kernels_.gated_silu(from + 2 * row * width, from + (2 * row + 1) * width,
                                     to + row * width, width);
               });
  return out;
}

Tensor Device::scale(const Tensor& x, float factor) {
  require(!x.is_int, "scale_activations: needs float32");
  const int width = x.width();
  Tensor out = floats(x.rows, x.columns);
  for_each_row(x.rows, width, [=, this, from = x.floats(), to = out.floats()](size_t row) {
    kernels_.add_scaled(nullptr, from + row * width, factor, to + row * width, width);
  });
  return out;
}

Tensor Device::rope_angles(const Tensor& positions, const Tensor& frequencies, float scale) {
  require(positions.is_int && !frequencies.is_int, "rope_angles: needs int32 and float32");
  const int count = frequencies.rows;
  Tensor out = floats(positions.rows, 2 * count);
  for_each_row(out.rows, 2 * count,
               [=, positions = positions.ints(), frequencies = frequencies.floats(),
                to = out.floats()](size_t row) {
                 for (int i = 0; i < count; ++i) {
                   const double angle = float(positions[row]) * frequencies[i];
                   to[2 * row * count + i] = float(std::cos(angle)) * scale;
                   to[(2 * row + 1) * count + i] = float(std::sin(angle)) * scale;
                 }
               });
  return out;
}

Tensor Device::rope(const Tensor& qkv, const Tensor& angles, int heads, int kv_heads, int head_dim,
                    bool interleaved, const Tensor* query_norm, const Tensor* key_norm, float eps) {
  const int width = qkv.columns, angle_width = angles.width();
  require(width == (heads + 2 * kv_heads) * head_dim && angles.rows == qkv.rows &&
              angle_width <= head_dim,
          "rope: qkv, the angles and the heads do not match");
  require(!query_norm || (key_norm && query_norm->rows == head_dim && key_norm->rows == head_dim),
          "rope: the norms do not match the heads");
  const Rope options{heads,
                     kv_heads,
                     head_dim,
                     angle_width / 2,
                     interleaved,
                     query_norm ? query_norm->floats() : nullptr,
                     query_norm ? key_norm->floats() : nullptr,
                     eps};
  Tensor out = floats(qkv.rows, width);
  for_each_row(
      qkv.rows, width,
      [=, this, qkv = qkv.floats(), angles = angles.floats(), to = out.floats()](size_t row) {
        kernels_.rope(options, qkv + row * width, angles + row * angle_width, to + row * width);
      });
  return out;
}

}  // namespace fd
