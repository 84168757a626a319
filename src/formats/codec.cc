#include "formats/codec.h"

#include "formats/blocks.h"
#include "formats/hadamard.h"

namespace lockstep {

void decode(DType type, std::span<const std::byte> blocks, std::span<float> values) {
  visit_block(type, [&]<class Block>(const Block*) {
    const auto* block = reinterpret_cast<const Block*>(blocks.data());
    for (size_t first = 0; first < values.size(); first += Block::kValues, ++block) {
      for (int i = 0; i < Block::kValues; ++i) values[first + i] = block->value(i);
    }
  });
}

std::vector<float> decode(const Tensor& tensor) {
  std::vector<float> values(tensor.rows * tensor.columns);
  decode(tensor.type, tensor.bytes, values);
  if (!traits(tensor.type).rotated) return values;
  for (size_t first = 0; first < values.size(); first += hadamard::kSize) {
    hadamard::rotate_back(std::span(values).subspan(first).first<hadamard::kSize>());
  }
  if (!tensor.column_scales.empty()) {
    for (size_t i = 0; i < values.size(); ++i)
      values[i] /= tensor.column_scales[i % tensor.columns];
  }
  return values;
}

}  // namespace lockstep
