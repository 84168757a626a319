#pragma once

#include <memory>

#include "backends/cpu/memory.h"
#include "backends/cpu/tiles.h"
#include "ops/activations.h"

namespace lockstep::cpu {

struct Kernels;

// A product takes this many rows at a time, so that they stay in a core's own cache.
inline constexpr int kBand = 64;

// Near this number, neighbouring floats differ by one. An integer of up to 22 bits that is added to
// its bits therefore becomes a float with no conversion.
inline constexpr float kBias = 0x1.8p23F;

// value = scale x code. The sums of the codes pay for the offsets of unsigned weights.
struct QuantizedGroup {
  int8_t codes[kGroup];
  float scale;
  float sum;
  float half_sums[2];
  int32_t start;  // the bits of kBias - 128 x sum
};

// Zeros fill each row to a whole group, so that kernels have no remainders.
class HostRows final : public Rows {
 public:
  HostRows(HugeArena& arena, int rows, int width);

  void write(std::span<const float> values) override;
  std::vector<float> read(int rows) const override;

  int width() const { return width_; }
  size_t pitch() const { return pitch_; }
  float* row(int index) { return values_.get() + index * pitch_; }
  const float* row(int index) const { return values_.get() + index * pitch_; }

 private:
  int width_;
  size_t pitch_;
  std::shared_ptr<float[]> values_;
};

// Each value twice: in FP32 for plain weights, and in 8 bits for quantised ones. Whoever writes
// floats() calls Kernels::quantize.
class HostOperand final : public Operand {
 public:
  // From a group to the next of its row. The spare place spreads them over the cache's sets.
  static constexpr size_t kGroupPitch = kBand + 1;

  HostOperand(const Kernels& kernels, HugeArena& arena, int rows, int width);

  void write(std::span<const float> values) override;
  std::vector<float> read(int rows) const override { return floats_.read(rows); }

  int groups() const { return groups_; }
  HostRows& floats() { return floats_; }
  const HostRows& floats() const { return floats_; }

  // The same group of the band's next row follows it.
  QuantizedGroup& group(int row, int index) { return quantized_.get()[place(row, index)]; }
  const QuantizedGroup& group(int row, int index) const {
    return quantized_.get()[place(row, index)];
  }

  void copy_row(int row, const HostOperand& source, int source_row);

 private:
  size_t place(size_t row, size_t index) const {
    return (row / kBand * groups_ + index) * kGroupPitch + row % kBand;
  }

  const Kernels& kernels_;
  int groups_;
  HostRows floats_;
  std::shared_ptr<QuantizedGroup[]> quantized_;
};

inline HostRows& host(Rows& rows) { return static_cast<HostRows&>(rows); }
inline const HostRows& host(const Rows& rows) { return static_cast<const HostRows&>(rows); }
inline HostOperand& host(Operand& x) { return static_cast<HostOperand&>(x); }
inline const HostOperand& host(const Operand& x) { return static_cast<const HostOperand&>(x); }

}  // namespace lockstep::cpu
