// The FP32 matrix product behind plain weights and both halves of attention.
#if defined(LOCKSTEP_CPU_FLOAT_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_FLOAT_PRODUCT_INL_H
#undef LOCKSTEP_CPU_FLOAT_PRODUCT_INL_H
#else
#define LOCKSTEP_CPU_FLOAT_PRODUCT_INL_H
#endif

#include <algorithm>

#include "backends/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

// sums[r][c] += x[r][k] b[k][c], for k in order and c below kStrip.
struct FloatProduct {
  const float* x;
  size_t x_pitch;
  float* sums;
  size_t sums_pitch;
  int depth;
};

// The columns of b from c on, and those half a strip further. A Source's pair(k, c) gives them.
struct Pair {
  Floats low;
  Floats high;
};

constexpr int kHalfStrip = kStrip / 2;

// The sums of kRows rows and kPairs pairs stay in registers.
template <int kRows, int kPairs, class Source>
HWY_INLINE void add_patch(const FloatProduct& product, const Source& b, int column) {
  const float* x = product.x;
  const size_t pitch = product.x_pitch;
  Floats sums[kRows * kPairs][2];
  LOCKSTEP_UNROLL
  for (int i = 0; i < kRows * kPairs; ++i) {
    const float* from =
        product.sums + i / kPairs * product.sums_pitch + column + i % kPairs * kLanes;
    sums[i][0] = load(from);
    sums[i][1] = load(from + kHalfStrip);
  }
  for (size_t k = 0; k < static_cast<size_t>(product.depth); ++k) {
    b.prefetch(k);
    LOCKSTEP_UNROLL
    for (int p = 0; p < kPairs; ++p) {
      const Pair pair = b.pair(k, column + p * kLanes);
      LOCKSTEP_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats value = splat(x[r * pitch + k]);
        sums[r * kPairs + p][0] = hn::MulAdd(value, pair.low, sums[r * kPairs + p][0]);
        sums[r * kPairs + p][1] = hn::MulAdd(value, pair.high, sums[r * kPairs + p][1]);
      }
    }
  }
  LOCKSTEP_UNROLL
  for (int i = 0; i < kRows * kPairs; ++i) {
    float* to = product.sums + i / kPairs * product.sums_pitch + column + i % kPairs * kLanes;
    store(sums[i][0], to);
    store(sums[i][1], to + kHalfStrip);
  }
}

// Takes kRows rows at a time, and leaves the remainder to the next smaller patch.
template <class Source, int kRows = 6>
HWY_NOINLINE void add_product(FloatProduct product, const Source b, int rows) {
  // Few rows need more columns, to have enough independent sums.
  constexpr int kPairs = kRows <= 2 && kLanes < kHalfStrip ? 2 : 1;
  for (; rows >= kRows; rows -= kRows) {
    for (int column = 0; column < kHalfStrip; column += kPairs * kLanes) {
      add_patch<kRows, kPairs>(product, b, column);
    }
    product.x += kRows * product.x_pitch;
    product.sums += kRows * product.sums_pitch;
  }
  if constexpr (kRows > 1) {
    if (rows > 0) add_product<Source, kRows - 1>(product, b, rows);
  }
}

template <Plain Block>
struct PlainSource {
  HWY_INLINE void prefetch(size_t k) const { prefetch_after<sizeof *tiles>(tiles + k); }

  HWY_INLINE Pair pair(size_t k, int column) const {
    const auto* values = tiles[k].values;
    if constexpr (OneOf<Block, BlockBf16>) {
      const Words both =
          hn::BitCast(kU32, hn::LoadU(hn::ScalableTag<uint16_t>(), values + 2 * column));
      return {hn::BitCast(kF32, hn::ShiftLeft<16>(both)),
              hn::BitCast(kF32, hn::And(both, hn::Set(kU32, 0xFFFF0000)))};
    } else if constexpr (OneOf<Block, BlockF16>) {
      return {load_f16(values + column), load_f16(values + column + kHalfStrip)};
    } else {
      return {load(values + column), load(values + column + kHalfStrip)};
    }
  }

  const Tile<Block>* tiles;
};

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
