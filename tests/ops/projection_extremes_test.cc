// Random weights and inputs cancel. These do not, and overflow any integer sum that is too narrow.
#include <numeric>

#include "formats/blocks.h"
#include "formats/codec.h"
#include "support/targets.h"
#include "support/values.h"

namespace lockstep::testing {
namespace {

constexpr int kSize = 256;

// Row i has the byte i for all its codes and scales.
std::vector<std::byte> repeated_bytes(const TensorInfo& info) {
  std::vector<std::byte> bytes(info.size_bytes());
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>(i / info.row_bytes());
  visit_block(info.type, [&]<class Block>(const Block*) {
    for (Block& block :
         std::span(reinterpret_cast<Block*>(bytes.data()), bytes.size() / sizeof(Block))) {
      if constexpr (requires { block.d; }) block.d = float_to_f16(0x1p-10F);
      if constexpr (requires { block.dmin; }) block.dmin = float_to_f16(0x1p-10F);
    }
  });
  return bytes;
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
  std::vector<float> inputs;
  for (const float input : kInputs) inputs.insert(inputs.end(), kSize, input);
  x->write(inputs);

  for (const TypeTraits& type : kTypes) {
    if (type.block_values == 1) continue;
    const TensorInfo info{type.type, kSize, kSize};
    const std::vector<std::byte> bytes = repeated_bytes(info);
    const Tensor weights{info, bytes};
    const auto projection = backend->make_projection({&weights, 1}, {});
    backend->make_program([&](const Step& now) { projection->run(now, *x, *y); })->run(step);

    const std::vector<float> values = decode(weights);
    std::vector<double> expected;
    for (const float input : kInputs) {
      for (auto row = values.begin(); row != values.end(); row += kSize) {
        expected.push_back(input * std::accumulate(row, row + kSize, 0.0));
      }
    }
    EXPECT_LT(relative_error(y->read(step.rows()), expected), 2e-3) << type.name;
  }
}

LOCKSTEP_ON_EVERY_TARGET(ProjectionExtremesTest);

}  // namespace
}  // namespace lockstep::testing
