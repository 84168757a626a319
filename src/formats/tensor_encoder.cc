#include "formats/tensor_encoder.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>

#include "base/error.h"
#include "base/numbers.h"
#include "formats/codec.h"
#include "formats/contents.h"
#include "formats/encoder.h"
#include "formats/hadamard.h"
#include "formats/model_file.h"

namespace lockstep {
namespace {

// The mean squares over the median of those that are not zero, within bounds: a column that the
// calibration text left silent may speak in another text.
std::vector<float> column_importance(std::span<const float> mean_squares) {
  std::vector<float> importance(mean_squares.begin(), mean_squares.end());
  std::vector<float> live = importance;
  std::erase(live, 0.0F);
  if (live.empty()) return std::vector(importance.size(), 1.0F);
  const auto median = live.begin() + std::ssize(live) / 2;
  std::ranges::nth_element(live, median);
  for (float& value : importance) value = std::clamp(value / *median, 0x1p-8F, 0x1p20F);
  return importance;
}

// AWQ's t. The rotation spreads an error whose variance goes with the sum of t^2 over all columns,
// and the output feels it by the sum of importance / t^2. That product is least where t^4 is the
// importance, which is AWQ's exponent of one half.
std::vector<float> awq_scales(std::vector<float> importance) {
  // A float's bits are nearly its logarithm, and unlike log() they are the same everywhere. This
  // brings the geometric mean of t within 2% of one.
  int64_t bits = 0;
  for (const float value : importance) bits += std::bit_cast<int32_t>(value);
  const auto mean = std::bit_cast<float>(static_cast<int32_t>(bits / std::ssize(importance)));
  for (float& value : importance) {
    value = f16_to_float(float_to_f16(std::sqrt(std::sqrt(value / mean))));
  }
  return importance;
}

void scale_and_rotate(std::span<float> row, std::span<const float> column_scales) {
  for (size_t i = 0; i < column_scales.size(); ++i) row[i] *= column_scales[i];
  for (size_t first = 0; first < row.size(); first += hadamard::kSize) {
    hadamard::rotate(row.subspan(first).first<hadamard::kSize>());
  }
}

void check_arguments(std::string_view name, const TensorInfo& from, DType type,
                     std::span<const float> mean_squares) {
  if (traits(from.type).block_values > 1) {
    fail("tensor {} is quantised already, as {}", quote(name), traits(from.type).name);
  }
  // A type without an encoder fails here, and not on a thread of the pool.
  static_cast<void>(encode(type, {}, {}));
  if (from.columns % traits(type).block_values != 0) {
    fail("tensor {} has {} columns, and {} needs a multiple of {}", quote(name), from.columns,
         traits(type).name, traits(type).block_values);
  }
  if (!mean_squares.empty() && std::ssize(mean_squares) != from.columns) {
    fail("tensor {} has {} columns, but the calibration measured {}", quote(name), from.columns,
         mean_squares.size());
  }
  if (!std::ranges::all_of(mean_squares, [](float x) { return x >= 0 && std::isfinite(x); })) {
    fail("the calibration of tensor {} holds NaN, infinite or negative values", quote(name));
  }
}

}  // namespace

Tensor encode_tensor(std::string_view name, const Tensor& from, DType type,
                     std::span<const float> mean_squares, ThreadPool& pool) {
  check_arguments(name, from, type, mean_squares);
  const bool rotated = traits(type).rotated;
  std::vector<float> importance, column_scales;
  if (rotated && !mean_squares.empty()) {
    column_scales = awq_scales(column_importance(mean_squares));
  } else {
    importance = column_importance(mean_squares);
  }

  const TensorInfo to{type, from.rows, from.columns};
  std::vector<std::byte> bytes(to.size_bytes());
  std::vector<float> rows(pool.size() * to.columns);
  std::atomic<bool> encodable = true;
  pool.for_each(to.rows, [&](int64_t index, int thread) {
    if (!encodable) return;
    const std::span row = std::span(rows).subspan(thread * to.columns, to.columns);
    decode(from.type, from.row(index), row);
    if (rotated) scale_and_rotate(row, column_scales);
    const std::span blocks = std::span(bytes).subspan(index * to.row_bytes(), to.row_bytes());
    if (!encode(type, row, blocks, importance)) encodable = false;
  });
  if (!encodable) {
    fail("tensor {} holds NaN or huge values, so it cannot be quantised", quote(name));
  }
  Tensor tensor = make_tensor(to, std::move(bytes));
  tensor.column_scales = std::move(column_scales);
  return tensor;
}

}  // namespace lockstep
