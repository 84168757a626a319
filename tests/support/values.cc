#include "support/values.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "formats/blocks.h"

namespace lockstep::testing {
namespace {

template <class Block>
void fill(Block& block, Random& random, float deviation) {
  const float normal = std::normal_distribution<float>(0, deviation)(random);
  if constexpr (std::is_same_v<Block, BlockF32>) {
    block.stored = normal;
  } else if constexpr (std::is_same_v<Block, BlockF16>) {
    block.stored = float_to_f16(normal);
  } else if constexpr (std::is_same_v<Block, BlockBf16>) {
    block.stored = float_to_bf16(normal);
  } else {
    std::ranges::generate(std::as_writable_bytes(std::span(&block, 1)),
                          [&] { return static_cast<std::byte>(random()); });
    const auto set_scale = [&](float d) {
      block.d = float_to_f16(d);
      if constexpr (requires { block.dmin; }) block.dmin = float_to_f16(8 * d);
    };
    set_scale(1);
    float squares = 0;
    for (int i = 0; i < Block::kValues; ++i) squares += block.value(i) * block.value(i);
    set_scale(normal / std::sqrt(squares / Block::kValues));
  }
}

}  // namespace

std::vector<float> normal_values(Random& random, size_t count, float deviation, float mean) {
  std::normal_distribution<float> normal(mean, deviation);
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return normal(random); });
  return values;
}

Tensor random_tensor(Random& random, DType type, int rows, int columns) {
  const TensorInfo info{type, rows, columns};
  auto bytes = std::make_shared<std::vector<std::byte>>(info.size_bytes());
  visit_block(type, [&]<class Block>(const Block*) {
    for (Block& block :
         std::span(reinterpret_cast<Block*>(bytes->data()), bytes->size() / sizeof(Block))) {
      fill(block, random, 1 / std::sqrt(static_cast<float>(columns)));
    }
  });
  return {info, *bytes, bytes};
}

double relative_error(std::span<const float> got, std::span<const double> expected) {
  constexpr double kFailed = std::numeric_limits<double>::infinity();
  if (got.size() != expected.size()) return kFailed;
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    error += (got[i] - expected[i]) * (got[i] - expected[i]);
    norm += expected[i] * expected[i];
  }
  if (std::isnan(error)) return kFailed;
  return error == 0 ? 0 : std::sqrt(error / norm);
}

bool same_bits(std::span<const float> a, std::span<const float> b) {
  return std::ranges::equal(std::as_bytes(a), std::as_bytes(b));
}

}  // namespace lockstep::testing
