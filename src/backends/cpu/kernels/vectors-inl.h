// The vector types, and the small steps that several kernels share.
#if defined(LOCKSTEP_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_VECTORS_INL_H
#undef LOCKSTEP_CPU_VECTORS_INL_H
#else
#define LOCKSTEP_CPU_VECTORS_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "backends/cpu/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Arrays of vectors stay in registers only if the loops over them are unrolled.
#define LOCKSTEP_UNROLL _Pragma("GCC unroll 32")

constexpr hn::ScalableTag<float> kF32;
constexpr hn::ScalableTag<int32_t> kI32;
constexpr hn::ScalableTag<uint32_t> kU32;
constexpr hn::ScalableTag<int16_t> kI16;
constexpr hn::ScalableTag<uint8_t> kU8;
using Floats = hn::Vec<hn::ScalableTag<float>>;
using Ints = hn::Vec<hn::ScalableTag<int32_t>>;
using Words = hn::Vec<hn::ScalableTag<uint32_t>>;
using Shorts = hn::Vec<hn::ScalableTag<int16_t>>;

constexpr int kLanes = hn::MaxLanes(kF32);
static_assert(kLanes >= 4 && kLanes <= kStrip / 2);

constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Floats splat(float value) { return hn::Set(kF32, value); }
HWY_INLINE Floats load(const float* from) { return hn::LoadU(kF32, from); }
HWY_INLINE void store(Floats values, float* to) { hn::StoreU(values, kF32, to); }

HWY_INLINE Floats load(const int8_t* from) {
  return hn::ConvertTo(kF32, hn::PromoteTo(kI32, hn::LoadU(hn::CappedTag<int8_t, kLanes>(), from)));
}

HWY_INLINE Floats load_f16(const uint16_t* from) {
  const auto bits = hn::LoadU(hn::CappedTag<uint16_t, kLanes>(), from);
  return hn::PromoteTo(kF32, hn::BitCast(hn::CappedTag<hwy::float16_t, kLanes>(), bits));
}

HWY_INLINE float sum_of(Floats values) { return hn::GetLane(hn::SumOfLanes(kF32, values)); }
HWY_INLINE float max_of(Floats values) { return hn::GetLane(hn::MaxOfLanes(kF32, values)); }

// Zero where the result would be subnormal, on which some processors are slow.
HWY_INLINE Floats exponential(Floats x) {
  // e^x = 2^n e^r, with |r| at most ln(2) / 2. The first part of ln(2) multiplies n exactly.
  const Floats capped = hn::Min(x, splat(80));
  const Floats biased = hn::MulAdd(capped, splat(std::numbers::log2e_v<float>), splat(kBias));
  const Floats n = hn::Sub(biased, splat(kBias));
  constexpr double kFirstPart = 0x1.62ep-1;
  const Floats r = hn::NegMulAdd(n, splat(std::numbers::ln2 - kFirstPart),
                                 hn::NegMulAdd(n, splat(kFirstPart), capped));
  constexpr float kFactorials[] = {1, 1, 2, 6, 24, 120, 720, 5040};
  Floats series = splat(1 / kFactorials[7]);
  LOCKSTEP_UNROLL
  for (int i = 6; i >= 0; --i) series = hn::MulAdd(series, r, splat(1 / kFactorials[i]));
  const Ints bits =
      hn::Add(hn::BitCast(kI32, series), hn::ShiftLeft<23>(hn::BitCast(kI32, biased)));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-80)), hn::BitCast(kF32, bits));
}

// x sigmoid(gate); with x for the gate, silu(x).
HWY_INLINE Floats gated(Floats x, Floats gate) {
  return hn::Div(x, hn::Add(splat(1), exponential(hn::Neg(gate))));
}

// Into the second cache, which can await more lines than the first.
template <size_t kBytes>
HWY_INLINE void prefetch_far(const void* start) {
  LOCKSTEP_UNROLL
  for (size_t i = 0; i < kBytes; i += 64)
    __builtin_prefetch(static_cast<const char*>(start) + i, 0, 2);
}

// For a kernel that reads kBytes of a stream now. The processor's own prefetcher stops at the end
// of each small page, and does not run far enough ahead.
template <size_t kBytes>
HWY_INLINE void prefetch_after(const void* now) {
  constexpr size_t kDistance = 2048;
  LOCKSTEP_UNROLL
  for (size_t i = 0; i < kBytes; i += 64)
    hwy::Prefetch(static_cast<const char*>(now) + kDistance + i);
}

// The same for a long stream from memory, which gives its full rate only in two stages.
template <size_t kBytes>
HWY_INLINE void prefetch_stream(const void* now) {
  constexpr size_t kDistance = 8192;
  prefetch_far<kBytes>(static_cast<const char*>(now) + kDistance);
  prefetch_after<kBytes>(now);
}

// Counts below are multiples of kGroup.

HWY_INLINE float dot(const float* a, const float* b, int count) {
  Floats sums = hn::Zero(kF32);
  for (int i = 0; i < count; i += kLanes) sums = hn::MulAdd(load(a + i), load(b + i), sums);
  return sum_of(sums);
}

HWY_INLINE void scale(float* values, int count, float factor) {
  for (int i = 0; i < count; i += kLanes)
    store(hn::Mul(load(values + i), splat(factor)), values + i);
}

HWY_INLINE float largest_magnitude(const float* group) {
  Floats largest = hn::Zero(kF32);
  LOCKSTEP_UNROLL
  for (int i = 0; i < kGroup; i += kLanes) largest = hn::Max(largest, hn::Abs(load(group + i)));
  return max_of(largest);
}

HWY_INLINE void store_codes(Ints codes, int8_t* to) {
  const hn::CappedTag<int8_t, kLanes> bytes;
  hn::StoreU(hn::DemoteTo(bytes, codes), bytes, to);
}

// Zeros follow the `width` values of `in`, up to the gain's size.
inline void apply_norm(const float* in, int width, const Norm& norm, float* out) {
  const int count = static_cast<int>(norm.gain.size());
  const Floats factor = splat(1 / std::sqrt(dot(in, in, count) / width + norm.epsilon));
  for (int i = 0; i < count; i += kLanes) {
    store(hn::Mul(hn::Mul(load(in + i), factor), load(&norm.gain[i])), out + i);
  }
}

inline void add_gated(const float* x, const float* gates, int count, float weight, float* sums) {
  for (int i = 0; i < count; i += kLanes) {
    store(hn::MulAdd(gated(load(x + i), load(gates + i)), splat(weight), load(sums + i)), sums + i);
  }
}

HWY_INLINE void quantize_group(const float* values, QuantizedGroup& group) {
  const float largest = largest_magnitude(values);
  const Floats factor = splat(largest > 1e-30F ? 127 / largest : 0);
  Ints halves[2] = {hn::Zero(kI32), hn::Zero(kI32)};
  LOCKSTEP_UNROLL
  for (int i = 0; i < kGroup; i += kLanes) {
    const Ints codes = hn::NearestInt(hn::Mul(load(values + i), factor));
    store_codes(codes, group.codes + i);
    halves[2 * i / kGroup] = hn::Add(halves[2 * i / kGroup], codes);
  }
  group.scale = largest / 127;
  group.half_sums[0] = sum_of(hn::ConvertTo(kF32, halves[0]));
  group.half_sums[1] = sum_of(hn::ConvertTo(kF32, halves[1]));
  group.sum = group.half_sums[0] + group.half_sums[1];
  group.start = std::bit_cast<int32_t>(kBias - 128 * group.sum);
}

inline void quantize(HostOperand& x, int row, int first_group, int groups) {
  for (int i = first_group; i < first_group + groups; ++i) {
    quantize_group(x.floats().row(row) + i * kGroup, x.group(row, i));
  }
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
