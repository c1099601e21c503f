// The general operations, from which a model family builds what the others do not cover.
#include <cstring>
#include <numeric>

#include "device.h"

namespace fd {

namespace {

bool is_float_matrix(const Tensor& x) { return !x.is_int && x.columns > 0; }

// A tensor's values, for a queued stage.
struct Columns {
  float* data;
  int width;
};

}  // namespace

std::vector<Tensor> Device::split_columns(const Tensor& x, const std::vector<int>& widths) {
  require(is_float_matrix(x) && std::accumulate(widths.begin(), widths.end(), 0ll) == x.columns,
          "split_columns: the widths must add up to that of a float32 matrix");
  std::vector<Tensor> out;
  std::vector<Columns> parts;
  for (const int width : widths) {
    require(width > 0, "split_columns: a width must be positive");
    parts.push_back({out.emplace_back(floats(x.rows, width)).floats(), width});
  }
  for_each_row(x.rows, x.columns, [parts, whole = Columns{x.floats(), x.columns}](size_t row) {
    const float* from = whole.data + row * whole.width;
    for (const Columns& part : parts) {
      std::copy_n(from, part.width, part.data + row * part.width);
      from += part.width;
    }
  });
  return out;
}

// It takes int32 too, and so serves `Ops.join_columns`.
Tensor Device::concat_columns(const std::vector<const Tensor*>& tensors) {
  require(!tensors.empty(), "concat_columns: needs a tensor");
  std::vector<Columns> parts;
  int width = 0;
  for (const Tensor* part : tensors) {
    require(part && part->columns > 0 && part->rows == tensors[0]->rows &&
                part->is_int == tensors[0]->is_int,
            "concat_columns: needs matrices of one height and type");
    parts.push_back({part->floats(), part->columns});
    width += part->columns;
  }
  Tensor out(pool_, tensors[0]->rows, width, tensors[0]->is_int);
  for_each_row(out.rows, width, [parts, width, whole = out.floats()](size_t row) {
    float* to = whole + row * width;
    for (const Columns& part : parts) {
      std::memcpy(to, part.data + row * part.width, 4 * part.width);
      to += part.width;
    }
  });
  return out;
}

Tensor Device::activate(const Tensor& x, const Activation& activation) {
  require(is_float_matrix(x), "activate: needs a float32 matrix");
  const int width = x.columns;
  Tensor out = floats(x.rows, width);
  for_each_row(x.rows, width, [=, this, from = x.floats(), to = out.floats()](size_t row) {
    kernels_.activate(activation, from + row * width, to + row * width, width);
  });
  return out;
}

Tensor Device::multiply(const Tensor& x, const Tensor& y) {
  require(is_float_matrix(x) && !y.is_int && x.rows == y.rows && x.columns == y.columns,
          "multiply: needs two float32 matrices of one shape");
  const int width = x.columns;
  Tensor out = floats(x.rows, width);
  for_each_row(x.rows, width,
               [=, this, x = x.floats(), y = y.floats(), to = out.floats()](size_t row) {
                 kernels_.multiply(x + row * width, y + row * width, to + row * width, width);
               });
  return out;
}

// With a gate, the result is multiplied by silu(gate), as `Ops.gated_rms_norm` asks.
Tensor Device::grouped_rms_norm(const Tensor& x, const Tensor* weight, int group_size, float eps,
                                float offset, const Tensor* gate) {
  const int width = x.columns, period = weight ? weight->rows : width;
  require(is_float_matrix(x) && group_size > 0 && width % group_size == 0,
          "grouped_rms_norm: the groups must fill the rows of a float32 matrix");
  require(period == group_size || period == width,
          "grouped_rms_norm: the weight must be as long as a group or as a row");
  require(!gate || (!gate->is_int && gate->rows == x.rows && gate->columns == width),
          "gated_rms_norm: needs two float32 matrices of one shape");
  const float* gains = weight ? weight->floats() : nullptr;
  const float* gates = gate ? gate->floats() : nullptr;
  Tensor out = floats(x.rows, width);
  const int floats_read = gate ? 2 * width : width;
  for_each_row(x.rows, floats_read, [=, this, from = x.floats(), to = out.floats()](size_t row) {
    for (int column = 0; column < width; column += group_size) {
      const size_t at = row * width + column;
      kernels_.offset_rms_norm(from + at, gains ? gains + column % period : nullptr, offset, eps,
                               to + at, group_size);
      if (gates) kernels_.gated_silu(gates + at, to + at, to + at, group_size);
    }
  });
  return out;
}

Tensor Device::linear_per_head(const Tensor& x, const Experts& heads) {
  const int count = heads.each->size(), rows = x.rows;
  require(count > 0 && !x.is_int && x.columns == count * heads[0].inputs,
          "linear_per_head: x does not match the weight's heads and inputs");
  const int inputs = heads[0].inputs, outputs = heads[0].outputs;
  const int band_rows = tiles_in_band(heads[0]) * kernels_.tile_rows;
  const int bands = ceil_div(rows, band_rows), panels = kernels_.panels_of(heads[0]);
  Tensor out = floats(rows, count * outputs);
  if (rows == 0) return out;

  // The product kernel takes whole rows, so each task copies its head's columns in and out.
  stream_.submit(count * bands, [=, this, from = x.floats(), to = out.floats()](int task) {
    const int head = task / bands;
    const Range band = part_of(rows, bands, task % bands);
    std::vector<float> own(size_t(band.size()) * inputs), result(size_t(band.size()) * outputs);
    const auto place = [&](size_t row) { return (band.begin + row) * count + head; };
    for (int row = 0; row < band.size(); ++row)
      std::copy_n(from + place(row) * inputs, inputs, &own[size_t(row) * inputs]);
    run_linear(heads[head], own.data(), result.data(), {0, band.size()}, {0, panels}, kNoKey);
    for (int row = 0; row < band.size(); ++row)
      std::copy_n(&result[size_t(row) * outputs], outputs, to + place(row) * outputs);
  });
  return out;
}

}  // namespace fd
