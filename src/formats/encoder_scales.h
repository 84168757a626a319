// The scales of whole blocks, as FP16 values and small integers can hold them.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "formats/encoder_search.h"

namespace lockstep::search {

inline constexpr float kMaxHalf = 65504;

// How much more an error counts in a group's largest value. Emphasis raises the plain error by a
// percent or two, yet IQ4's brings SmolLM2's output 9% closer to the original in KL divergence. A
// rotated value is no weight of the model, and Q8_0 clips next to nothing.
template <class Block>
inline constexpr float kEmphasis = 3;
template <>
inline constexpr float kEmphasis<BlockIq4Nl> = 10;
template <>
inline constexpr float kEmphasis<BlockIq4Xs> = 10;
template <>
inline constexpr float kEmphasis<BlockMq4V2> = 0;
template <>
inline constexpr float kEmphasis<BlockQ8_0> = 0;

// What is encoded at once: one block, or as many as fill the lanes.
template <class Block>
struct Batch {
  static constexpr int kValues = std::max(Block::kValues, kLanes* Block::kGroup);
  static constexpr int kBlocks = kValues / Block::kValues;
  static constexpr int kPartValues = kLanes * Block::kGroup;
  static constexpr int kParts = kValues / kPartValues;

  float values[kValues];
  float importance[kValues];
  bool weighted;

  template <class Levels>
  Groups<Block::kGroup, Levels> part(int index) const {
    const int first = index * kPartValues;
    Groups<Block::kGroup, Levels> groups;
    groups.load(values + first, weighted ? importance + first : nullptr, kEmphasis<Block>);
    return groups;
  }
};

inline uint16_t to_half(float value) {
  return float_to_f16(std::clamp(value, -kMaxHalf, kMaxHalf));
}

inline Fit round_to_halves(Fit fit) {
  for (int lane = 0; lane < kLanes; ++lane) {
    fit.step[lane] = f16_to_float(to_half(fit.step[lane]));
    fit.offset[lane] = f16_to_float(to_half(fit.offset[lane]));
  }
  return fit;
}

// The FP16 unit in which the extreme of the fits' steps or offsets counts `count`.
inline uint16_t unit_of(std::span<const Fit> fits, Lanes Fit::* member, float count) {
  float extreme = 0;
  for (const Fit& fit : fits) {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (std::abs((fit.*member)[lane]) > std::abs(extreme)) extreme = (fit.*member)[lane];
    }
  }
  const float unit = std::clamp(extreme / count, -kMaxHalf, kMaxHalf);
  const uint16_t half = float_to_f16(unit);
  // A subnormal may be rounded down by so much that the extreme is out of reach.
  return half + (std::abs(f16_to_float(half)) < 0.998F * std::abs(unit) ? 1 : 0);
}

// A block's codes, and its groups' steps and negated offsets as multiples of `d` and `dmin`.
struct TwoLevels {
  uint16_t d, dmin;
  int scales[16], mins[8];
  uint8_t codes[256];
};

// For types without offsets. The scales are signed, so the largest takes their negative end.
template <class Levels, class Scales, class Block>
TwoLevels fit_scales(const Batch<Block>& batch, std::span<const float> starts) {
  constexpr int kParts = Batch<Block>::kParts;
  Groups<Block::kGroup, Levels> parts[kParts];
  Fit fits[kParts];
  for (int p = 0; p < kParts; ++p) {
    parts[p] = batch.template part<Levels>(p);
    fits[p] = parts[p].search_step(starts);
  }
  TwoLevels out;
  out.d = unit_of(fits, &Fit::step, Scales::kLow);
  const Lanes d = all(f16_to_float(out.d));
  for (int p = 0; p < kParts; ++p) {
    Fit best;
    Lanes scales{};
    for (const float side : {-0.499F, 0.499F}) {
      const Lanes scale = Scales::level(fits[p].step * reciprocal(d) + side);
      scales = best.improve(parts[p].evaluate(d * scale, Lanes{})) ? scale : scales;
    }
    for (int lane = 0; lane < kLanes; ++lane) out.scales[p * kLanes + lane] = scales[lane];
    parts[p].write_codes(best, out.codes + p * batch.kPartValues);
  }
  return out;
}

// For Q4_K and Q5_K, whose offsets cannot be positive.
template <class Levels, class Block>
TwoLevels fit_scales_and_mins(const Batch<Block>& batch, std::span<const float> margins) {
  using Scales = Integers<0, 63>;
  constexpr int kParts = Batch<Block>::kParts;
  Groups<Block::kGroup, Levels> parts[kParts];
  Fit fits[kParts];
  for (int p = 0; p < kParts; ++p) {
    parts[p] = batch.template part<Levels>(p);
    fits[p] = parts[p].search_step_and_offset(margins, 0);
  }
  TwoLevels out;
  out.d = unit_of(fits, &Fit::step, Scales::kHigh);
  out.dmin = unit_of(fits, &Fit::offset, -Scales::kHigh);
  const Lanes d = all(f16_to_float(out.d)), dmin = all(f16_to_float(out.dmin));
  for (int p = 0; p < kParts; ++p) {
    Fit best;
    Lanes scales{}, mins{};
    for (const float nudge : {0.0F, -1.0F, 1.0F}) {
      const Lanes scale = Scales::level(fits[p].step * reciprocal(d) + nudge);
      // The offset makes up for the step's rounding, so that the middle level stays.
      const Lanes offset = fits[p].offset + (fits[p].step - d * scale) * (Levels::kHigh / 2.0F);
      for (const float side : {-0.499F, 0.499F}) {
        const Lanes min = Scales::level(side - offset * reciprocal(dmin));
        const auto better = best.improve(parts[p].evaluate(d * scale, -dmin * min));
        scales = better ? scale : scales;
        mins = better ? min : mins;
      }
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      out.scales[p * kLanes + lane] = scales[lane];
      out.mins[p * kLanes + lane] = mins[lane];
    }
    parts[p].write_codes(best, out.codes + p * batch.kPartValues);
  }
  return out;
}

}  // namespace lockstep::search
