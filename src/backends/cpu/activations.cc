#include "backends/cpu/activations.h"

#include <algorithm>

#include "backends/cpu/kernels.h"

namespace lockstep::cpu {

// An odd number of cache lines to a row keeps a column from falling into one set of the cache.
HostRows::HostRows(HugeArena& arena, int rows, int width)
    : width_(width),
      pitch_(round_up(width, kGroup) + 64 / sizeof(float)),
      values_(arena.allocate<float>(rows * pitch_)) {}

void HostRows::write(std::span<const float> values) {
  for (size_t i = 0; i < values.size() / width_; ++i) {
    std::ranges::copy(values.subspan(i * width_, width_), row(i));
  }
}

std::vector<float> HostRows::read(int rows) const {
  std::vector<float> values;
  values.reserve(static_cast<size_t>(rows) * width_);
  for (int i = 0; i < rows; ++i) values.insert(values.end(), row(i), row(i) + width_);
  return values;
}

HostOperand::HostOperand(const Kernels& kernels, HugeArena& arena, int rows, int width)
    : kernels_(kernels),
      groups_(divide_up(width, kGroup)),
      floats_(arena, rows, width),
      quantized_(arena.allocate<QuantizedGroup>(place(round_up(rows, kBand), 0))) {}

void HostOperand::write(std::span<const float> values) {
  floats_.write(values);
  for (size_t row = 0; row < values.size() / floats_.width(); ++row) {
    kernels_.quantize(*this, row, 0, groups_);
  }
}

void HostOperand::copy_row(int row, const HostOperand& source, int source_row) {
  std::copy_n(source.floats_.row(source_row), floats_.width(), floats_.row(row));
  for (int i = 0; i < groups_; ++i) group(row, i) = source.group(source_row, i);
}

}  // namespace lockstep::cpu
