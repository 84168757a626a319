// Passes over long rows.
#if defined(LOCKSTEP_CPU_LOGITS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_LOGITS_INL_H
#undef LOCKSTEP_CPU_LOGITS_INL_H
#else
#define LOCKSTEP_CPU_LOGITS_INL_H
#endif

#include <algorithm>

#include "backends/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

inline void copy_logits(const float* logits, int count, std::span<float> z) {
  for (size_t i = 0; i < z.size(); i += kLanes) {
    const Floats values = load(logits + i);
    store(hn::IfThenElse(hn::IsNaN(values), splat(-kInfinity), values), &z[i]);
  }
  std::ranges::fill(z.subspan(count), -kInfinity);
}

inline void divide(std::span<float> z, float divisor) {
  for (size_t i = 0; i < z.size(); i += kLanes) store(hn::Div(load(&z[i]), splat(divisor)), &z[i]);
}

inline int argmax(std::span<const float> z) {
  Floats tops = splat(-kInfinity);
  for (size_t i = 0; i < z.size(); i += kLanes) tops = hn::Max(tops, load(&z[i]));
  tops = hn::MaxOfLanes(kF32, tops);
  for (size_t i = 0; i < z.size(); i += kLanes) {
    const intptr_t lane = hn::FindFirstTrue(kF32, hn::Eq(load(&z[i]), tops));
    if (lane >= 0) return static_cast<int>(i + lane);
  }
  return 0;
}

inline double sum_exp(std::span<const float> z, float shift) {
  constexpr size_t kRun = 256;  // in a long FP32 sum, the largest term would swallow the small ones
  double total = 0;
  for (size_t first = 0; first < z.size(); first += kRun) {
    Floats sums = hn::Zero(kF32);
    for (size_t i = first; i < std::min(first + kRun, z.size()); i += kLanes) {
      sums = hn::Add(sums, exponential(hn::Sub(load(&z[i]), splat(shift))));
    }
    total += sum_of(sums);
  }
  return total;
}

inline float sum(std::span<const float> values) {
  Floats total = hn::Zero(kF32);
  for (size_t first = 0; first < values.size(); first += kGroup) {
    prefetch_stream<kGroup * sizeof(float)>(&values[first]);
    Floats group = load(&values[first]);
    LOCKSTEP_UNROLL
    for (int i = kLanes; i < kGroup; i += kLanes) group = hn::Add(group, load(&values[first + i]));
    total = hn::Add(total, group);
  }
  return sum_of(total);
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
