#include "formats/encoder.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/error.h"
#include "formats/blocks.h"
#include "formats/encoder_scales.h"

// In each type the codes are chosen for the scales as they are stored, after their rounding.

namespace lockstep {
namespace {

using search::Batch;
using search::Fit;
using search::Integers;
using search::kLanes;
using search::Lanes;
using search::to_half;
using search::TwoLevels;

constexpr float kAnyOffset = std::numeric_limits<float>::max();

// Where the searches start. IQ4's levels are not symmetric, so both ends are tried.
constexpr float kQ8Starts[] = {127.4, 126.7, 126,   125.3, 124.6, 123.9,
                               123.2, 122.5, 121.8, 121.1, 120.4, 119.7};
constexpr float kQ6Starts[] = {-32.8, -32.4, -32, -31.6, -31.2, -30.8, -30.4, -30,   -29.6, -29.2,
                               -28.8, -28.4, -28, -27.5, -27,   -26.5, -26,   -25.5, -25,   -24.5};
constexpr float kIq4Starts[] = {-137, -130, -123, -116, -109, 123, 116, 109};
constexpr float kIq4WeightedStarts[] = {-149, -142, -136, -131, -127, -123, -119,
                                        -115, -111, -106, -101, -96,  132,  126,
                                        121,  117,  113,  109,  104,  99,   94};
constexpr float kMargins[] = {-0.5, -0.2, 0, 0.3, 0.7};
constexpr float kRotatedMargins[] = {-0.1, 0.2, 0.5, 0.9, 1.4};

std::span<const float> iq4_starts(bool weighted) {
  return weighted ? std::span<const float>(kIq4WeightedStarts) : kIq4Starts;
}

// NaN counts as the largest. Magnitudes are ordered as their bits, and a maximum of integers
// vectorises in a loop of fixed length.
float largest_magnitude(std::span<const float> values) {
  constexpr int kRun = 32;
  int32_t largest = 0;
  for (size_t first = 0; first < values.size(); first += kRun) {
    for (const float value : values.subspan(first).first<kRun>()) {
      largest = std::max(largest, std::bit_cast<int32_t>(value) & INT32_MAX);
    }
  }
  return std::bit_cast<float>(largest);
}

// Writes nibbles in the order in which nibble() reads them.
template <int Count>
void pack_nibbles(const uint8_t* codes, uint8_t* bytes) {
  uint8_t packed[Count];
  for (int i = 0; i < Count; ++i) packed[i] = (codes[i] & 15) | codes[i + Count] << 4;
  std::memcpy(bytes, packed, Count);
}

// Without importance the step is the plain one, which keeps loading quick.
void encode_batch(const Batch<BlockQ8_0>& batch, BlockQ8_0* blocks) {
  constexpr int kValues = BlockQ8_0::kValues;
  const Lanes searched =
      batch.weighted ? batch.part<Integers<-127, 127>>(0).search_step(kQ8Starts).step : Lanes{};
  for (int j = 0; j < kLanes; ++j) {
    const std::span values(batch.values + j * kValues, kValues);
    blocks[j].d = to_half(batch.weighted ? std::abs(searched[j]) : largest_magnitude(values) / 127);
    const float step = f16_to_float(blocks[j].d), factor = step == 0 ? 0 : 1 / step;
    int8_t codes[kValues];
    for (int i = 0; i < kValues; ++i) {
      const float code = values[i] * factor;
      const int rounded = static_cast<int>(code + std::copysign(0.5F, code));
      codes[i] = static_cast<int8_t>(std::min(std::max(rounded, -127), 127));
    }
    std::memcpy(blocks[j].codes, codes, sizeof codes);
  }
}

void encode_batch(const Batch<BlockIq4Nl>& batch, BlockIq4Nl* blocks) {
  const auto groups = batch.part<search::Iq4Levels>(0);
  const Fit fit = round_to_halves(groups.search_step(iq4_starts(batch.weighted)));
  uint8_t codes[kLanes * 32];
  groups.write_codes(fit, codes);
  for (int j = 0; j < kLanes; ++j) {
    blocks[j].d = to_half(fit.step[j]);
    pack_nibbles<16>(codes + 32 * j, blocks[j].codes);
  }
}

void encode_batch(const Batch<BlockQ5_1>& batch, BlockQ5_1* blocks) {
  const auto groups = batch.part<Integers<0, 31>>(0);
  const Fit fit = round_to_halves(groups.search_step_and_offset(kMargins, kAnyOffset));
  uint8_t codes[kLanes * 32];
  groups.write_codes(fit, codes);
  for (int j = 0; j < kLanes; ++j) {
    blocks[j].d = to_half(fit.step[j]);
    blocks[j].m = to_half(fit.offset[j]);
    pack_nibbles<16>(codes + 32 * j, blocks[j].codes);
    for (int i = 0; i < 32; ++i) blocks[j].high[i / 8] |= (codes[32 * j + i] >> 4) << i % 8;
  }
}

void encode_batch(const Batch<BlockMq4V2>& batch, BlockMq4V2* blocks) {
  const auto groups = batch.part<Integers<0, 15>>(0);
  const Fit fit = round_to_halves(groups.search_step_and_offset(kRotatedMargins, kAnyOffset));
  uint8_t codes[kLanes * 128];
  groups.write_codes(fit, codes);
  for (int j = 0; j < kLanes; ++j) {
    blocks[j / 2].halves[j % 2] = {to_half(fit.step[j]), to_half(fit.offset[j])};
  }
  for (int i = 0; i < kLanes * 64; ++i) {
    blocks[i / 128].codes[i % 128] = codes[2 * i] | codes[2 * i + 1] << 4;
  }
}

void encode_batch(const Batch<BlockIq4Xs>& batch, BlockIq4Xs* block) {
  const TwoLevels fit =
      fit_scales<search::Iq4Levels, Integers<-32, 31>>(batch, iq4_starts(batch.weighted));
  block->d = fit.d;
  for (int j = 0; j < 8; ++j) {
    const int stored = fit.scales[j] + 32;
    block->scales_low[j / 2] |= (stored & 15) << 4 * (j % 2);
    block->scales_high |= (stored >> 4) << 2 * j;
    pack_nibbles<16>(fit.codes + 32 * j, block->codes + 16 * j);
  }
}

void encode_batch(const Batch<BlockQ6K>& batch, BlockQ6K* block) {
  const TwoLevels fit = fit_scales<Integers<-32, 31>, Integers<-128, 127>>(batch, kQ6Starts);
  block->d = fit.d;
  std::ranges::copy(fit.scales, block->scales);
  for (int j = 0; j < 2; ++j) pack_nibbles<64>(fit.codes + 128 * j, block->codes + 64 * j);
  for (int i = 0; i < 256; ++i) {
    block->high[i / 128 * 32 + i % 32] |= (fit.codes[i] >> 4) << 2 * (i / 32 % 4);
  }
}

template <class Block>
  requires std::same_as<Block, BlockQ4K> || std::same_as<Block, BlockQ5K>
void encode_batch(const Batch<Block>& batch, Block* block) {
  constexpr bool kFiveBits = std::same_as<Block, BlockQ5K>;
  const TwoLevels fit = fit_scales_and_mins<Integers<0, kFiveBits ? 31 : 15>>(batch, kMargins);
  block->d = fit.d;
  block->dmin = fit.dmin;
  for (int j = 0; j < 4; ++j) {
    block->groups.bytes[j] = fit.scales[j] | (fit.scales[j + 4] >> 4) << 6;
    block->groups.bytes[j + 4] = fit.mins[j] | (fit.mins[j + 4] >> 4) << 6;
    block->groups.bytes[j + 8] = (fit.scales[j + 4] & 15) | (fit.mins[j + 4] & 15) << 4;
    pack_nibbles<32>(fit.codes + 64 * j, block->codes + 32 * j);
  }
  if constexpr (kFiveBits) {
    for (int i = 0; i < 256; ++i) block->high[i % 32] |= (fit.codes[i] >> 4) << i / 32;
  }
}

// Only the ratios within a group matter. The floor keeps a value of no importance near its own.
template <int Size>
void normalise_importance(const float* importance, float* out) {
  float largest = std::numeric_limits<float>::min();
  for (int i = 0; i < Size; ++i) largest = std::max(largest, importance[i]);
  for (int i = 0; i < Size; ++i) out[i] = importance[i] / largest + 0x1p-20F;
}

template <class Block>
bool encode_blocks(std::span<const float> values, std::span<const float> importance, std::byte* out,
                   float limit) {
  if (!(largest_magnitude(values) <= limit)) return false;
  Batch<Block> batch{.weighted = !importance.empty()};
  for (size_t first = 0; first < values.size(); first += batch.kValues) {
    // Lanes past the end keep the values before them, and their blocks are dropped.
    const size_t count = std::min<size_t>(batch.kValues, values.size() - first);
    for (size_t i = 0; i < count; i += Block::kGroup) {
      std::memcpy(batch.values + i, &values[first + i], Block::kGroup * sizeof(float));
      if (!batch.weighted) continue;
      normalise_importance<Block::kGroup>(&importance[first + i], batch.importance + i);
    }
    Block blocks[Batch<Block>::kBlocks] = {};
    encode_batch(batch, blocks);
    std::memcpy(out + first / Block::kValues * sizeof(Block), blocks,
                count / Block::kValues * sizeof(Block));
  }
  return true;
}

}  // namespace

bool encode(DType type, std::span<const float> values, std::span<std::byte> blocks,
            std::span<const float> importance) {
  switch (type) {
    case DType::kQ8_0:
      return encode_blocks<BlockQ8_0>(values, importance, blocks.data(), 0x1p22F);
    case DType::kQ6_K:
      return encode_blocks<BlockQ6K>(values, importance, blocks.data(), 0x1p22F);
    case DType::kIQ4_NL:
      return encode_blocks<BlockIq4Nl>(values, importance, blocks.data(), 0x1p22F);
    case DType::kIQ4_XS:
      return encode_blocks<BlockIq4Xs>(values, importance, blocks.data(), 0x1p22F);
    case DType::kQ4_K:
      return encode_blocks<BlockQ4K>(values, importance, blocks.data(), 0x1p21F);
    case DType::kQ5_K:
      return encode_blocks<BlockQ5K>(values, importance, blocks.data(), 0x1p21F);
    case DType::kQ5_1:
      return encode_blocks<BlockQ5_1>(values, importance, blocks.data(), 0x1p15F);
    case DType::kMQ4V2:
      return encode_blocks<BlockMq4V2>(values, importance, blocks.data(), 0x1p15F);
    default:
      fail("Lockstep reads {} but cannot write it", traits(type).name);
  }
}

}  // namespace lockstep
