#include "formats/contents.h"

#include <algorithm>
#include <cstring>

#include "formats/codec.h"

namespace lockstep {

LazyTensor unchanged(const Tensor& tensor) {
  return {tensor, [tensor] { return tensor; }};
}

LazyTensor as_f32(const LazyTensor& tensor, float (*change)(float)) {
  if (tensor.info.type == DType::kF32 && change == nullptr) return tensor;
  const TensorInfo info{DType::kF32, tensor.info.rows, tensor.info.columns};
  const auto read = [=] {
    std::vector<float> values = decode(tensor.read());
    if (change != nullptr) std::ranges::transform(values, values.begin(), change);
    return make_tensor(info, std::move(values));
  };
  return {info, read};
}

Tensor rows_of(const Tensor& tensor, int64_t first, int64_t count) {
  Tensor view = tensor;
  view.rows = count;
  view.bytes = tensor.bytes.subspan(first * tensor.row_bytes(), view.size_bytes());
  return view;
}

LazyTensor strided_rows(const LazyTensor& tensor, int64_t first, int64_t count, int64_t period) {
  TensorInfo info = tensor.info;
  info.rows = info.rows / period * count;
  const auto read = [=] {
    const Tensor from = tensor.read();
    std::vector<std::byte> bytes;
    bytes.reserve(info.size_bytes());
    for (int64_t row = first; row < from.rows; row += period) {
      const auto run = rows_of(from, row, count).bytes;
      bytes.insert(bytes.end(), run.begin(), run.end());
    }
    return make_tensor(info, std::move(bytes));
  };
  return {info, read};
}

LazyTensor stacked(std::vector<LazyTensor> parts) {
  TensorInfo info = parts.front().info;
  info.rows *= std::ssize(parts);
  return {info, [info, parts = std::move(parts)] {
            std::vector<std::byte> bytes;
            bytes.reserve(info.size_bytes());
            for (const LazyTensor& part : parts) {
              const Tensor from = part.read();
              bytes.insert(bytes.end(), from.bytes.begin(), from.bytes.end());
            }
            return make_tensor(info, std::move(bytes));
          }};
}

LazyTensor reordered(const LazyTensor& tensor, Axis axis, int64_t piece,
                     const std::function<int64_t(int64_t)>& source) {
  const TensorInfo info = tensor.info;
  const int64_t pieces = (axis == Axis::kRows ? info.rows : info.columns) / piece;
  const size_t run_bytes = axis == Axis::kRows ? info.size_bytes() : info.row_bytes();
  const size_t piece_bytes = run_bytes / pieces;
  const auto read = [=] {
    const Tensor from = tensor.read();
    std::vector<std::byte> bytes(from.bytes.size());
    for (size_t run = 0; run < bytes.size(); run += run_bytes) {
      for (int64_t i = 0; i < pieces; ++i) {
        std::memcpy(&bytes[run + i * piece_bytes], &from.bytes[run + source(i) * piece_bytes],
                    piece_bytes);
      }
    }
    return make_tensor(info, std::move(bytes));
  };
  return {info, read};
}

}  // namespace lockstep
