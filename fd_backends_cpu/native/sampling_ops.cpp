// The sampling operations, one task per row.
#include "device.h"

namespace fd {
namespace {

void check_sparse(const SparseRows& sparse, int rows, int width) {
  if (sparse.offsets.empty()) return;
  require(sparse.offsets.size() == size_t(rows) + 1 && sparse.offsets.front() == 0 &&
              std::is_sorted(sparse.offsets.begin(), sparse.offsets.end()) &&
              size_t(sparse.offsets.back()) == sparse.ids.size() &&
              sparse.ids.size() == sparse.values.size(),
          "edit_logits: the offsets do not match the rows and entries");
  for (int id : sparse.ids)
    require(id >= 0 && id < width, "edit_logits: a token id is out of range");
}

SparseRow row_of(const SparseRows& sparse, int row) {
  if (sparse.offsets.empty()) return {};
  const int first = sparse.offsets[row];
  return {sparse.ids.data() + first, sparse.values.data() + first, sparse.offsets[row + 1] - first};
}

// The entry for `row` in a table that has `width` values for each of `rows`, or null.
template <class T>
const T* entry_for(int row, const std::vector<int32_t>& rows, const std::vector<T>& table,
                   size_t width) {
  const auto found = std::lower_bound(rows.begin(), rows.end(), row);
  return found != rows.end() && *found == row ? table.data() + (found - rows.begin()) * width
                                              : nullptr;
}

}  // namespace

Tensor Device::edit_logits(const Tensor& logits, LogitEdits edits) {
  const size_t rows = logits.rows, width = logits.width(), words = ceil_div(width, 32);
  check_sparse(edits.history, rows, width);
  check_sparse(edits.bias, rows, width);
  require(edits.history.offsets.empty() ||
              (edits.repetition.size() == rows && edits.presence.size() == rows &&
               edits.frequency.size() == rows),
          "edit_logits: needs one of each penalty per row");
  require(edits.masks.size() == edits.masked_rows.size() * words &&
              edits.replacements.size() == edits.replaced_rows.size() * width,
          "edit_logits: a mask or a replacement does not match the logits' width");
  Tensor out = floats(rows, width);
  stream_.submit(
      rows, [=, this, e = std::move(edits), from = logits.floats(), to = out.floats()](int row) {
        const float* replacement = entry_for(row, e.replaced_rows, e.replacements, width);
        std::copy_n(replacement ? replacement : from + row * width, width, to + row * width);
        Edits own{.history = row_of(e.history, row),
                  .bias = row_of(e.bias, row),
                  .repetition = 1,
                  .presence = 0,
                  .frequency = 0,
                  .mask = entry_for(row, e.masked_rows, e.masks, words)};
        if (own.history.size) {
          own.repetition = e.repetition[row];
          own.presence = e.presence[row];
          own.frequency = e.frequency[row];
        }
        kernels_.edit(own, to + row * width, width);
      });
  return out;
}

std::pair<Tensor, std::optional<Tensor>> Device::draw(const Tensor& logits, int vocab_limit,
                                                      Host<float> temperatures, Host<float> min_p,
                                                      Host<int32_t> top_k, Host<float> top_p,
                                                      Host<float> uniforms, bool keep_processed) {
  const size_t rows = logits.rows, width = logits.width();
  for (size_t size :
       {temperatures.size(), min_p.size(), top_k.size(), top_p.size(), uniforms.size()})
    require(size == rows, "draw: needs one of each setting per row");
  std::vector<Draw> settings(rows);
  for (size_t r = 0; r < rows; ++r) {
    require(vocab_limit > 0 && min_p[r] >= 0 && min_p[r] <= 1,
            "draw: min_p or vocab_limit is out of range");
    settings[r] = {vocab_limit, temperatures[r], min_p[r], top_k[r], top_p[r], uniforms[r]};
  }
  Tensor ids = ints(rows, Tensor::kVector);
  std::optional<Tensor> processed;
  if (keep_processed) processed.emplace(floats(rows, width));
  stream_.submit(rows, [=, this, settings = std::move(settings), from = logits.floats(),
                        ids = ids.ints(), to = processed ? processed->floats() : nullptr](int row) {
    ids[row] =
        kernels_.draw(settings[row], from + row * width, width, to ? to + row * width : nullptr);
  });
  return {std::move(ids), std::move(processed)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> Device::logprobs(const Tensor& logits,
                                                                    const Tensor& ids,
                                                                    Host<float> temperatures,
                                                                    Host<bool> normalize,
                                                                    Host<int32_t> top_k) {
  const size_t rows = logits.rows;
  for (size_t size : {size_t(ids.rows), temperatures.size(), normalize.size(), top_k.size()})
    require(size == rows, "logprobs: needs one id and one of each setting per row");
  const int width = logits.width();
  int max_k = 0;
  for (int k : top_k) max_k = std::max(max_k, k);
  require(max_k <= width, "logprobs: top_k exceeds the logits' width");

  Tensor logprob = floats(rows, Tensor::kVector), entropy = floats(rows, Tensor::kVector);
  Tensor rank = ints(rows, Tensor::kVector), top_ids = ints(rows, max_k), top = floats(rows, max_k);
  std::vector<Score> scores(rows);
  for (size_t r = 0; r < rows; ++r)
    scores[r] = {0,
                 top_k[r],
                 temperatures[r],
                 normalize[r],
                 logprob.floats() + r,
                 rank.ints() + r,
                 top_ids.ints() + r * max_k,
                 top.floats() + r * max_k,
                 entropy.floats() + r};
  stream_.submit(rows, [=, this, scores = std::move(scores), from = logits.floats(),
                        ids = ids.ints()](int row) {
    Score score = scores[row];
    // What nobody asked for is zeroed, so that no stale memory reaches the host.
    *score.logprob = *score.entropy = *score.rank = 0;
    std::fill_n(score.top_ids, max_k, 0);
    std::fill_n(score.top_logprobs, max_k, 0.f);
    score.token = ids[row];
    if (score.top_k >= 0 && score.token >= 0 && score.token < width)
      kernels_.score(score, from + size_t(row) * width, width);
  });
  return {std::move(logprob), std::move(rank), std::move(top_ids), std::move(top),
          std::move(entropy)};
}

}  // namespace fd
