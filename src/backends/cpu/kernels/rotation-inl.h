// The input of a rotated matrix: R (x / t), with the R of formats/hadamard.h.
#if defined(LOCKSTEP_CPU_ROTATION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_ROTATION_INL_H
#undef LOCKSTEP_CPU_ROTATION_INL_H
#else
#define LOCKSTEP_CPU_ROTATION_INL_H
#endif

#include <array>

#include "backends/cpu/kernels/vectors-inl.h"
#include "formats/hadamard.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

constexpr std::array<float, hadamard::kSize> factors_of(const hadamard::Signs& signs, float size) {
  std::array<float, hadamard::kSize> factors{};
  for (int i = 0; i < hadamard::kSize; ++i) factors[i] = signs[i] * size;
  return factors;
}

// The butterflies whose pairs lie in one vector.
HWY_INLINE Floats mix_lanes(Floats values) {
  const Ints lanes = hn::Iota(kI32, 0);
  LOCKSTEP_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const Ints bit = hn::Set(kI32, distance);
    const Floats partners =
        hn::TableLookupLanes(values, hn::IndicesFromVec(kF32, hn::Xor(lanes, bit)));
    const auto second = hn::RebindMask(kF32, hn::TestBit(lanes, bit));
    values = hn::Add(partners, hn::IfThenElse(second, hn::Neg(values), values));
  }
  return values;
}

inline void rotate(const float* x, std::span<const float> t, int first, HostOperand& out, int row) {
  static constexpr auto kBefore = factors_of(hadamard::kInputSigns, 1);
  static constexpr auto kAfter = factors_of(hadamard::kOutputSigns, hadamard::kFactor);
  alignas(64) float values[hadamard::kSize];
  for (int i = 0; i < hadamard::kSize; i += kLanes) {
    Floats given = load(x + first + i);
    if (!t.empty()) given = hn::Div(given, load(&t[first + i]));
    store(mix_lanes(hn::Mul(given, load(&kBefore[i]))), values + i);
  }
  for (int distance = kLanes; distance < hadamard::kSize; distance *= 2) {
    for (int start = 0; start < hadamard::kSize; start += 2 * distance) {
      for (int i = start; i < start + distance; i += kLanes) {
        const Floats a = load(values + i);
        const Floats b = load(values + i + distance);
        store(hn::Add(a, b), values + i);
        store(hn::Sub(a, b), values + i + distance);
      }
    }
  }
  for (int i = 0; i < hadamard::kSize; i += kLanes) {
    store(hn::Mul(load(values + i), load(&kAfter[i])), values + i);
  }
  for (int i = 0; i < hadamard::kSize; i += kGroup) {
    quantize_group(values + i, out.group(row, (first + i) / kGroup));
  }
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
