// The rotated copies of operands, and who makes them.
//
// An op with rotated weights asks its Basis for the copy, which launches a kernel for whatever rows
// the operand's producer has not rotated. It also leaves word with that producer, whose kernels
// rotate from then on ("fused-rotation"). The bits are the same either way.
#pragma once

#include "backends/cuda/projection/matrix.h"
#include "backends/cuda/rotation/rotation.cuh"

namespace lockstep::cuda {

// Whether two matrices can multiply the same copy of an operand.
bool same_basis(const Tensor& a, const Tensor& b);

class Basis {
 public:
  // All layers share two copies, so that a projection can read one while it fills the other.
  enum class Copy { kSublayerInput, kSublayerEnd };
  // Of the rows of prompts.
  enum class Precision { kHalves, kBytes };

  // Null for weights that are not rotated. The context owns it, and has one for equal arguments.
  static const Basis* of(Context& context, const Tensor& weights, Copy copy, Precision precision);

  // The copy of `x`, which lasts until the next that is made in its place.
  OperandView rotate(const OperandView& x, RowCount count) const;

 private:
  friend class RotationPromise;
  struct Memory;
  struct Registry;

  Basis(Context& context, const Tensor& weights, Memory& memory, const uint4* signs,
        Precision precision);

  RotatedRows& claim(const OperandView& x) const;
  Rotation rotation() const;
  void launch(const OperandView& x, const int* live, int first_row, int end_row) const;

  Context& context_;
  Memory& memory_;
  const uint4* signs_;
  Precision precision_;
  int width_;
  float unit_;  // of the copy's values
  DeviceArray<float> factors_;
};

// Part of an op whose kernels can rotate what they produce.
class RotationHint {
 public:
  explicit RotationHint(Context& context)
      : context_(context), admitted_(context.routes().admits(Route::kFusedRotation)) {}

  // After view_to_fill(). The next consumer of `out` that has rotated weights will name its basis.
  const OperandView& watch(const OperandView& out);

 private:
  Context& context_;
  bool admitted_;
  const Basis* basis_ = nullptr;
};

// For the kernel that fills a watched operand. Unless the result is null, the kernel must rotate
// every span of these rows. `input` is any operand that it reads meanwhile.
class RotationPromise {
 public:
  // The rows of Context::step(), in FP16.
  static Rotation of_step(const OperandView& out, const OperandView& input = {});
  // The rows of prompts, in bytes.
  static Rotation of_prompt_bytes(const OperandView& out, const OperandView& input);

 private:
  static const Basis* wanted(const OperandView& out, const OperandView& input);
};

}  // namespace lockstep::cuda
