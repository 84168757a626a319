#include "formats/encoder.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "formats/blocks.h"

// Loops over a group have a fixed length and separate running sums, so that the compiler
// vectorises them without changing the order of any sum.

namespace lockstep {
namespace {

constexpr int kGroup = 32;
constexpr int kLanes = 4;
constexpr float kMaxValue = 0x1p22F;
constexpr float kMinScale = 0x1p-40F;  // far below what FP16 holds; its reciprocal is still finite

using Group = std::span<const float, kGroup>;

float reciprocal(float scale) { return std::abs(scale) < kMinScale ? 0 : 1 / scale; }

// The value of the largest magnitude, with its sign.
float extreme(std::span<const float> values) {
  float low = 0, high = 0;
  for (const float value : values) {
    low = std::min(low, value);
    high = std::max(high, value);
  }
  return -low > high ? low : high;
}

// NaN counts as the largest. Magnitudes are ordered as their bits, and a maximum of integers
// vectorises.
float largest_magnitude(Group values) {
  int32_t largest = 0;
  for (const float value : values) {
    largest = std::max(largest, std::bit_cast<int32_t>(value) & INT32_MAX);
  }
  return std::bit_cast<float>(largest);
}

// IQ4's levels are integers, so the nearest changes only at multiples of one half. These tables
// have a cell for each half unit from -128 to 128.
constexpr int kCells = 512;

struct Nearest {
  uint8_t code[kCells];
  float level[kCells];
};

constexpr Nearest kNearest = [] {
  Nearest nearest{};
  int code = 0;
  for (int cell = 0; cell < kCells; ++cell) {
    if (code < 15 && cell - kCells / 2 >= iq4_level(code) + iq4_level(code + 1)) ++code;
    nearest.code[cell] = code;
    nearest.level[cell] = iq4_level(code);
  }
  return nearest;
}();

std::array<int, kGroup> cells_at(Group values, float scale) {
  const float factor = 2 * reciprocal(scale);
  std::array<int, kGroup> cells;
  for (int i = 0; i < kGroup; ++i) {
    const float cell = values[i] * factor + kCells / 2.0F;
    cells[i] = static_cast<int>(std::min(std::max(cell, 0.0F), kCells - 1.0F));
  }
  return cells;
}

struct Fit {
  float scale = 0;
  float explained = 0;  // the values' weighted sum of squares less the error's
};

// Rounds the values to the levels at `scale`, and returns the least-squares scale of those levels.
Fit refit(Group values, Group weights, float scale) {
  const std::array<int, kGroup> cells = cells_at(values, scale);
  float products[kLanes] = {}, squares[kLanes] = {};
  for (int i = 0; i < kGroup; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      const float level = kNearest.level[cells[i + lane]];
      const float weighted = weights[i + lane] * level;
      products[lane] += weighted * values[i + lane];
      squares[lane] += weighted * level;
    }
  }
  const float product = (products[0] + products[1]) + (products[2] + products[3]);
  const float best = product / ((squares[0] + squares[1]) + (squares[2] + squares[3]));
  return {best, best * product};
}

// The error has many local minima in the scale. The search starts from scales that put the extreme
// value near either end of the levels, which are not symmetric, and refines the best start.
float search_scale(Group values) {
  constexpr float kStarts[] = {-137, -130, -123, -116, -109, 123, 116, 109};
  const float largest = extreme(values);
  // Errors in large values count more. That raises the plain error by 2%, yet it brings SmolLM2's
  // output 9% closer to the original in KL divergence.
  const float inverse = reciprocal(largest);
  float weights[kGroup];
  for (int i = 0; i < kGroup; ++i) {
    const float share = values[i] * inverse;
    weights[i] = 0.1F + share * share;
  }
  Fit best;
  for (const float start : kStarts) {
    const Fit fit = refit(values, weights, largest / start);
    if (fit.explained > best.explained) best = fit;
  }
  return refit(values, weights, best.scale).scale;
}

void write_iq4_codes(Group values, float scale, uint8_t* codes) {
  const std::array<int, kGroup> cells = cells_at(values, scale);
  for (int i = 0; i < kGroup / 2; ++i) {
    codes[i] = kNearest.code[cells[i]] | kNearest.code[cells[i + kGroup / 2]] << 4;
  }
}

// In each type the codes are chosen for the scale as it is stored, after its rounding.

void encode_block(Group values, BlockQ8_0& block) {
  block.d = float_to_f16(largest_magnitude(values) / 127);
  const float factor = reciprocal(f16_to_float(block.d));
  int8_t codes[kGroup];
  for (int i = 0; i < kGroup; ++i) {
    const float code = values[i] * factor;
    const int rounded = static_cast<int>(code + std::copysign(0.5F, code));
    codes[i] = static_cast<int8_t>(std::min(std::max(rounded, -127), 127));
  }
  std::memcpy(block.codes, codes, sizeof codes);
}

void encode_block(Group values, BlockIq4Nl& block) {
  block.d = float_to_f16(search_scale(values));
  write_iq4_codes(values, f16_to_float(block.d), block.codes);
}

void encode_block(std::span<const float, BlockIq4Xs::kValues> values, BlockIq4Xs& block) {
  constexpr int kGroups = BlockIq4Xs::kValues / kGroup;
  const auto group = [&](int j) { return values.subspan(j * kGroup).first<kGroup>(); };
  float scales[kGroups];
  for (int j = 0; j < kGroups; ++j) scales[j] = search_scale(group(j));
  // The groups' scales run from -32 to 31, so the largest takes the negative end.
  block.d = float_to_f16(extreme(scales) / -32);
  const float d = f16_to_float(block.d);
  for (int j = 0; j < kGroups; ++j) {
    const int stored = static_cast<int>(std::clamp(scales[j] * reciprocal(d) + 32.5F, 0.0F, 63.0F));
    block.scales_low[j / 2] |= (stored & 15) << 4 * (j % 2);
    block.scales_high |= (stored >> 4) << 2 * j;
    write_iq4_codes(group(j), d * (stored - 32), block.codes + j * kGroup / 2);
  }
}

template <class Block>
void encode_blocks(std::span<const float> values, std::byte* out) {
  for (; !values.empty(); values = values.subspan(Block::kValues), out += sizeof(Block)) {
    Block block{};
    encode_block(values.first<Block::kValues>(), block);
    std::memcpy(out, &block, sizeof block);
  }
}

}  // namespace

bool encode(DType type, std::span<const float> values, std::span<std::byte> blocks) {
  for (size_t i = 0; i < values.size(); i += kGroup) {
    if (!(largest_magnitude(values.subspan(i).first<kGroup>()) <= kMaxValue)) return false;
  }
  if (type == DType::kQ8_0) {
    encode_blocks<BlockQ8_0>(values, blocks.data());
  } else if (type == DType::kIQ4_NL) {
    encode_blocks<BlockIq4Nl>(values, blocks.data());
  } else {
    encode_blocks<BlockIq4Xs>(values, blocks.data());
  }
  return true;
}

}  // namespace lockstep
