// The projections' tests check this route against FP64. Here it meets the route of Hopper cards.
#include <algorithm>
#include <array>
#include <numeric>

#include "support/targets.h"
#include "support/values.h"

namespace lockstep::testing {
namespace {

// The last count takes two bands of batches. With the wide input, 70 rows take two launches.
constexpr std::array kRowCounts{1, 9, 17, 33, 70, 130, 530};
constexpr int kWidth = 256, kHidden = 2560, kSide = 131;
constexpr Capacity kCapacity{.rows = 576, .outputs = 1, .slots = 1, .context = 576, .pages = 9};

// A sublayer's end, a feed-forward layer, and a projection of two types.
struct Layers {
  Tensor out, gate, up, down;
  std::array<Tensor, 2> side;
  Norm norm;
  std::vector<float> bias, input;
};

Layers random_layers(Random& random, DType type) {
  return {random_tensor(random, type, kWidth, kWidth),
          random_tensor(random, type, kHidden, kWidth),
          random_tensor(random, type, kHidden, kWidth),
          random_tensor(random, type, kWidth, kHidden),
          {random_tensor(random, type, kSide, kWidth),
           random_tensor(random, DType::kQ8_0, kSide, kWidth)},
          {normal_values(random, kWidth, 0.3F, 1), 1e-2F},
          normal_values(random, size_t{2} * kSide),
          normal_values(random, size_t{kWidth} * kRowCounts.back())};
}

// The residual and the projection, for each count of rows.
std::vector<std::vector<float>> results_of(Backend& backend, const Layers& layers) {
  const auto out = backend.make_residual_projection(layers.out, layers.norm);
  const auto gate = backend.make_gated_projection(layers.gate, layers.up);
  const auto down = backend.make_residual_projection(layers.down, layers.norm);
  const auto side = backend.make_projection(layers.side, layers.bias);
  const auto x = backend.make_operand(kWidth);
  const auto normed = backend.make_operand(kWidth);
  const auto hidden = backend.make_operand(kHidden);
  const auto residual = backend.make_rows(kCapacity.rows, kWidth);
  const auto product = backend.make_rows(kCapacity.rows, 2 * kSide);
  const auto program = backend.make_program([&](const Step& step) {
    out->run(step, *x, *residual, *normed);
    gate->run(step, *normed, *hidden);
    down->run(step, *hidden, *residual, *normed);
    side->run(step, *normed, *product);
  });

  std::array<int32_t, kCapacity.pages> pages{};
  std::iota(pages.begin(), pages.end(), 0);
  x->write(layers.input);
  std::vector<std::vector<float>> results;
  for (const int rows : kRowCounts) {
    residual->write(layers.input);
    program->run({.tokens = std::vector<Token>(rows), .lanes = {{.rows = rows, .pages = pages}}});
    results.push_back(residual->read(rows));
    results.push_back(product->read(rows));
  }
  return results;
}

class WarpGemmTest : public DeviceTest {
 protected:
  Random random_{7};
};

TEST_P(WarpGemmTest, GivesTheBitsOfTheTensorGemm) {
  if (std::ranges::none_of(device().routes(), [](const RouteInfo& route) {
        return route.name == "tensor-gemm" && route.usable;
      })) {
    GTEST_SKIP() << "this card has only one of the two routes";
  }
  const auto other = open_device({.routes_off = {"tensor-gemm"}});
  const auto tensor = device().open(kCapacity);
  const auto warp = other->open(kCapacity);
  for (const TypeTraits& type : kTypes) {
    const Layers layers = random_layers(random_, type.type);
    ASSERT_EQ(warp->make_projection(layers.side, {})->route(), "warp-gemm");
    const auto expected = results_of(*tensor, layers);
    const auto got = results_of(*warp, layers);
    for (size_t i = 0; i < got.size(); ++i) {
      ASSERT_TRUE(same_bits(got[i], expected[i]))
          << type.name << ", " << kRowCounts[i / 2] << " rows, result " << i % 2;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, WarpGemmTest, ::testing::Values(Target{.name = "cuda", .cuda = true}),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace lockstep::testing
