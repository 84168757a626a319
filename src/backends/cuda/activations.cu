
#include "backends/cuda/activations.cuh"
#include "backends/cuda/ops.h"
#include "base/numbers.h"

namespace lockstep::cuda {

DeviceRows::DeviceRows(int rows, int width) : width_(width), values_(size_t(rows) * width) {}

void DeviceRows::write(std::span<const float> values) { values_.upload(values); }

std::vector<float> DeviceRows::read(int rows) const {
  return values_.download(size_t(rows) * width_);
}

OperandBytes::OperandBytes(int rows, int width)
    : row_capacity_(round_up(rows, kRowMultiple)),
      codes_(size_t(row_capacity_) * round_up(width, ByteView::kGroup)),
      scales_(codes_.size() / ByteView::kGroup) {}

ByteView OperandBytes::view(const Prompts& prompts) const {
  return {codes_.data(), scales_.data(), prompts.first_row, row_capacity_};
}

ByteView bytes_to_fill(const OperandView& out, const Prompts& prompts) {
  if (!out.bytes || out.history->expected()) return {};
  out.bytes->set_held(prompts);
  return out.bytes->view(prompts);
}

// The tensor-core route reads 128 rows and two groups at a time.
DeviceOperand::DeviceOperand(int rows, int width, bool with_bytes)
    : values_(size_t(round_up(rows, 128)) * round_up(width, 2 * OperandView::kGroup)),
      squares_(size_t(round_up(rows, 128)) * divide_up(width, OperandView::kGroup)),
      bytes_(with_bytes ? std::make_unique<OperandBytes>(rows, width) : nullptr),
      view_{.data = values_.data(),
            .squares = squares_.data(),
            .width = width,
            .row_capacity = round_up(rows, 128),
            .bytes = bytes_.get(),
            .history = &history_} {}

const OperandView& DeviceOperand::view_to_fill(std::optional<float> epsilon) {
  view_.normed = epsilon.has_value();
  view_.epsilon = epsilon.value_or(0);
  if (bytes_) bytes_->set_held({});
  history_ = {};
  return view_;
}

void DeviceOperand::write(std::span<const float> values) {
  std::vector<half> stored = values_.download(values_.size());
  OperandView host = view_to_fill({});
  host.data = stored.data();
  for (size_t i = 0; i < values.size(); ++i) host.store(i / host.width, i % host.width, values[i]);
  values_.upload(stored);
}

std::vector<float> DeviceOperand::read(int rows) const {
  const std::vector<half> stored = values_.download(values_.size());
  std::vector<float> squares = squares_.download(squares_.size());
  OperandView host = view_;
  host.squares = squares.data();
  std::vector<float> values;
  for (int row = 0; row < rows; ++row) {
    const float scale = host.scale(row);
    for (int column = 0; column < host.width; ++column) {
      values.push_back(scale * __half2float(stored[host.offset(row, host.place_of(column))]));
    }
  }
  return values;
}

std::unique_ptr<Rows> make_rows(int rows, int width) {
  return std::make_unique<DeviceRows>(rows, width);
}

std::unique_ptr<Operand> make_operand(const Context& context, int width) {
  return std::make_unique<DeviceOperand>(context.capacity().rows, width,
                                         prompts_take_bytes(context.routes()));
}

}  // namespace lockstep::cuda
