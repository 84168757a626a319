#include "support/values.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "formats/blocks.h"

namespace lockstep::testing {
namespace {

void set_plain(BlockF32& block, float value) { block.stored = value; }
void set_plain(BlockF16& block, float value) { block.stored = float_to_f16(value); }
void set_plain(BlockBf16& block, float value) { block.stored = float_to_bf16(value); }

// Sets each scale or step to of_scale(its value), and each factor of the minimums or offset to
// of_offset(its value).
template <class Block>
void change_header(Block& block, const auto& of_scale, const auto& of_offset) {
  const auto changed = [](uint16_t bits, const auto& change) {
    return float_to_f16(change(f16_to_float(bits)));
  };
  if constexpr (requires { block.d; }) block.d = changed(block.d, of_scale);
  if constexpr (requires { block.dmin; }) block.dmin = changed(block.dmin, of_offset);
  if constexpr (requires { block.m; }) block.m = changed(block.m, of_offset);
  if constexpr (std::is_same_v<Block, BlockMq4>) {
    block.a = of_scale(float{block.a});
    block.z = of_offset(float{block.z});
  }
  if constexpr (std::is_same_v<Block, BlockMq4V2>) {
    for (auto& half : block.halves) {
      half.a = changed(half.a, of_scale);
      half.z = changed(half.z, of_offset);
    }
  }
}

template <class Block>
std::span<Block> blocks_in(std::span<std::byte> bytes) {
  return {reinterpret_cast<Block*>(bytes.data()), bytes.size() / sizeof(Block)};
}

template <class Block>
void fill(Block& block, Random& random, float deviation) {
  const float normal = std::normal_distribution<float>(0, deviation)(random);
  if constexpr (Block::kValues == 1) {
    set_plain(block, normal);
  } else {
    std::ranges::generate(std::as_writable_bytes(std::span(&block, 1)),
                          [&] { return static_cast<std::byte>(random()); });
    if constexpr (requires { block.step(0); }) {
      // The values are roughly centred, and no two spans have the same step or zero.
      constexpr float kLevels = std::is_same_v<Block, BlockQ5_1> ? 32 : 16;
      std::uniform_real_distribution<float> near_one(0.75F, 1.25F);
      change_header(
          block, [&](float) { return near_one(random); },
          [&](float) { return -kLevels / 2 * near_one(random); });
    } else {
      constexpr float kMinimum = std::is_same_v<Block, BlockQ2K> ? 1.5F : 8;
      change_header(block, [](float) { return 1.0F; }, [&](float) { return kMinimum; });
    }
    float squares = 0;
    for (int i = 0; i < Block::kValues; ++i) squares += block.value(i) * block.value(i);
    const float factor = normal / std::sqrt(squares / Block::kValues);
    const auto scaled = [&](float number) { return number * factor; };
    change_header(block, scaled, scaled);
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
    for (Block& block : blocks_in<Block>(*bytes)) {
      fill(block, random, 1 / std::sqrt(static_cast<float>(columns)));
    }
  });
  return {info, *bytes, bytes};
}

std::vector<float> random_column_scales(Random& random, int columns) {
  std::uniform_real_distribution<float> exponent(-2, 2);
  std::vector<float> scales(columns);
  for (float& scale : scales) scale = f16_to_float(float_to_f16(std::exp2(exponent(random))));
  return scales;
}

void change_numbers(DType type, std::span<std::byte> blocks,
                    const std::function<float(float)>& change) {
  visit_block(type, [&]<class Block>(const Block*) {
    for (Block& block : blocks_in<Block>(blocks)) {
      if constexpr (Block::kValues == 1) {
        set_plain(block, change(block.value(0)));
      } else {
        change_header(block, change, change);
      }
    }
  });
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
