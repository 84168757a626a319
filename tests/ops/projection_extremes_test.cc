// Random weights and inputs cancel. These do not, and overflow any integer sum that is too narrow.
#include <numeric>

#include "formats/codec.h"
#include "formats/hadamard.h"
#include "ops/projection_reference.h"
#include "support/targets.h"
#include "support/values.h"

namespace lockstep::testing {
namespace {

constexpr int kSize = 256;

// Row i has the byte i for all its codes and scales.
std::vector<std::byte> repeated_bytes(const TensorInfo& info) {
  std::vector<std::byte> bytes(info.size_bytes());
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>(i / info.row_bytes());
  change_numbers(info.type, bytes, [](float) { return 0x1p-10F; });
  return bytes;
}

// A row that gives the blocks of `weights` the same input in every column.
std::vector<float> equal_inputs(const Tensor& weights, float input) {
  std::vector<float> x(kSize, input);
  if (traits(weights.type).rotated) hadamard::rotate_back(std::span(x).first<kSize>());
  for (size_t i = 0; i < weights.column_scales.size(); ++i) x[i] *= weights.column_scales[i];
  return x;
}

class ProjectionExtremesTest : public DeviceTest {};

TEST_P(ProjectionExtremesTest, EqualCodesMeetEqualInputs) {
  constexpr float kInputs[] = {1, -1, 2};
  const auto backend =
      device().open({.rows = 64, .outputs = 1, .slots = 1, .context = 64, .pages = 1});
  constexpr int32_t kPages[] = {0};
  const Step step{.tokens = {0, 0, 0}, .lanes = {{.rows = 3, .pages = kPages}}};
  const auto x = backend->make_operand(kSize);
  const auto y = backend->make_rows(64, kSize);

  for (const TypeTraits& type : kTypes) {
    if (type.block_values == 1) continue;
    const TensorInfo info{type.type, kSize, kSize};
    const std::vector<std::byte> bytes = repeated_bytes(info);
    const Tensor weights = with_usual_scales({info, bytes});
    const std::vector<float> values = decode(weights);
    std::vector<float> inputs;
    std::vector<double> expected;
    for (const float input : kInputs) {
      const std::vector<float> in = equal_inputs(weights, input);
      inputs.insert(inputs.end(), in.begin(), in.end());
      for (auto row = values.begin(); row != values.end(); row += kSize) {
        expected.push_back(std::inner_product(in.begin(), in.end(), row, 0.0));
      }
    }

    x->write(inputs);
    const auto projection = backend->make_projection({&weights, 1}, {});
    backend->make_program([&](const Step& now) { projection->run(now, *x, *y); })->run(step);
    EXPECT_LT(relative_error(y->read(step.rows()), expected), 2e-3) << type.name;
  }
}

LOCKSTEP_ON_EVERY_TARGET(ProjectionExtremesTest);

}  // namespace
}  // namespace lockstep::testing
