// Products with weight matrices, and what follows them.
#if defined(LOCKSTEP_CPU_PROJECTION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef LOCKSTEP_CPU_PROJECTION_INL_H
#undef LOCKSTEP_CPU_PROJECTION_INL_H
#else
#define LOCKSTEP_CPU_PROJECTION_INL_H
#endif

#include <algorithm>

#include "backends/cpu/kernels/byte_dot-inl.h"
#include "backends/cpu/kernels/float_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

// Scale j of kLanes rows, in the form  value = scale x level - offset.
template <class Block>
HWY_INLINE void load_header(const Header<Block>& header, unsigned j, int row, Floats& scale,
                            Floats& offset) {
  scale = load_f16(header.d + row);
  if constexpr (Header<Block>::kScales > 1) scale = hn::Mul(scale, load(header.scales[j] + row));
  if constexpr (Header<Block>::kHasMins) {
    offset = hn::Mul(load_f16(header.dmin + row), load(header.mins[j] + row));
  } else {
    // With 8 bits the dot products bring kBias in place of the zero. The product is exact.
    offset = hn::Mul(scale, splat(Tile<Block>::kLevelBits == 8 ? kBias : Tile<Block>::kZero));
  }
}

HWY_INLINE void load_header(const Header<BlockQ2K>& header, unsigned j, int row, Floats& scale,
                            Floats& offset) {
  const Ints pairs =
      hn::PromoteTo(kI32, hn::LoadU(hn::CappedTag<uint8_t, kLanes>(), header.pairs[j] + row));
  scale = hn::Mul(load_f16(header.d + row), hn::ConvertTo(kF32, hn::And(pairs, hn::Set(kI32, 15))));
  offset = hn::Mul(load_f16(header.dmin + row), hn::ConvertTo(kF32, hn::ShiftRight<4>(pairs)));
}

template <Stepped Block>
HWY_INLINE void load_header(const Header<Block>& header, unsigned j, int row, Floats& scale,
                            Floats& offset) {
  if constexpr (OneOf<Block, BlockMq4>) {
    scale = load(header.steps[j] + row);
    offset = hn::Neg(load(header.offsets[j] + row));
  } else {
    scale = load_f16(header.steps[j] + row);
    offset = hn::Neg(load_f16(header.offsets[j] + row));
  }
}

// One group of kLanes rows of a tile, unpacked once for all the rows of a step.
template <template <int, int> class Dot, class Block>
class UnpackedGroup {
 public:
  HWY_INLINE UnpackedGroup(const Tile<Block>& tile, unsigned group, int row) {
    LOCKSTEP_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      auto& dot = dots_[quad / kPartQuads];
      const Words values = codes(tile.groups[group], quad, row);
      if constexpr (Layout::kLookup) {
        dot.set(quad % kPartQuads, level_table(), values);
      } else {
        dot.set(quad % kPartQuads, values);
      }
    }
    LOCKSTEP_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const unsigned j = (group * kGroup + part * kGroup / kParts) / Block::kGroup;
      load_header(tile.header, j, row, scales_[part], offsets_[part]);
    }
  }

  // Adds the products with kRows groups to as many rows of sums.
  template <int kRows>
  HWY_INLINE void add_products(const QuantizedGroup* x, float* sums) const {
    Ints dots[kParts][kRows];
    LOCKSTEP_UNROLL
    for (int part = 0; part < kParts; ++part) dots_[part].apply(x, part * kPartQuads, dots[part]);
    LOCKSTEP_UNROLL
    for (int row = 0; row < kRows; ++row) {
      Floats product = first_product(dots[0][row], x[row]);
      if constexpr (kParts == 2) {
        product = hn::MulAdd(scales_[1], hn::ConvertTo(kF32, dots[1][row]), product);
        product = hn::NegMulAdd(offsets_[1], splat(x[row].half_sums[1]), product);
      }
      float* sum = sums + row * kStrip;
      store(hn::MulAdd(product, splat(x[row].scale), load(sum)), sum);
    }
  }

 private:
  using Layout = Tile<Block>;
  static constexpr int kParts = divide_up(kGroup, Block::kGroup);  // each with a scale of its own
  static constexpr int kPartQuads = kQuads / kParts;

  HWY_INLINE Floats first_product(Ints dots, const QuantizedGroup& x) const {
    if constexpr (Layout::kLevelBits < 8) {
      return hn::NegMulAdd(offsets_[0], splat(kParts == 1 ? x.sum : x.half_sums[0]),
                           hn::Mul(scales_[0], hn::ConvertTo(kF32, dots)));
    } else if constexpr (HWY_NATIVE_FMA) {
      return hn::MulSub(scales_[0], hn::BitCast(kF32, dots), offsets_[0]);
    } else {
      return hn::Mul(scales_[0], hn::Sub(hn::BitCast(kF32, dots), splat(kBias)));
    }
  }

  // Codes::get for kLanes rows.
  template <int kBits>
  static HWY_INLINE Words codes(const Codes<kBits>& group, int quad, int row) {
    const Words word = hn::Load(kU32, group.words[group.low_word(quad)] + row);
    const Words low = hn::And(hn::ShiftRightSame(word, group.low_shift(quad)),
                              hn::Set(kU32, Codes<kBits>::kLowMask));
    if constexpr (Codes<kBits>::kHighBits == 0) return low;
    const Words high = hn::Load(kU32, group.words[group.high_word(quad)] + row);
    const int shift = 4 - group.high_shift(quad);
    const Words moved =
        shift >= 0 ? hn::ShiftLeftSame(high, shift) : hn::ShiftRightSame(high, -shift);
    return hn::Or(low, hn::And(moved, hn::Set(kU32, Codes<kBits>::kHighMask << 4)));
  }

  static HWY_INLINE Words level_table() {
    alignas(16) static constexpr auto kLevels = Layout::levels();
    return hn::BitCast(kU32, hn::LoadDup128(kU8, kLevels.data()));
  }

  Dot<Layout::kLevelBits, kPartQuads> dots_[kParts];
  Floats scales_[kParts];
  Floats offsets_[kParts];
};

// The weights stay in registers and the sums in the first cache, so that one loop serves any number
// of rows. With a constant `count` of one, the loop goes, and unpacking mingles with multiplying.
template <template <int, int> class Dot, class Block, class Count>
HWY_NOINLINE void add_groups(const Tile<Block>* tiles, const HostOperand& x, int first_row,
                             Count count, StripSums& sums) {
  constexpr unsigned kGroups = Tile<Block>::kGroups;
  constexpr size_t kShare = sizeof *tiles / kGroups / (kStrip / kLanes);
  constexpr int kRows = HWY_TARGET == HWY_AVX3 ? 4 : 2;
  const char* reading = reinterpret_cast<const char*>(tiles);
  const QuantizedGroup* inputs = &x.group(first_row, 0);
  const unsigned groups = x.groups();
  for (unsigned group = 0; group < groups; ++group, inputs += HostOperand::kGroupPitch) {
    for (int column = 0; column < kStrip; column += kLanes, reading += kShare) {
      prefetch_stream<kShare>(reading);
      const UnpackedGroup<Dot, Block> weights(tiles[group / kGroups], group % kGroups, column);
      int row = 0;
      for (; row + kRows <= count; row += kRows)
        weights.template add_products<kRows>(inputs + row, sums.rows[row] + column);
      for (; row < count; ++row)
        weights.template add_products<1>(inputs + row, sums.rows[row] + column);
    }
  }
}

template <template <int, int> class Dot, class Block>
void add_strip(const Tile<Block>* tiles, const HostOperand& x, RowRange rows, StripSums& sums) {
  if (rows.count == 1) {
    add_groups<Dot>(tiles, x, rows.first, std::integral_constant<int, 1>(), sums);
  } else {
    add_groups<Dot>(tiles, x, rows.first, rows.count, sums);
  }
}

template <template <int, int> class Dot, Plain Block>
void add_strip(const Tile<Block>* tiles, const HostOperand& x, RowRange rows, StripSums& sums) {
  const HostRows& floats = x.floats();
  add_product({floats.row(rows.first), floats.pitch(), sums.rows[0], kStrip, floats.width()},
              PlainSource<Block>{tiles}, rows.count);
}

template <template <int, int> class Dot>
void multiply(const Matrix& weights, int strip, const HostOperand& x, RowRange rows,
              StripSums& sums) {
  std::memset(sums.rows, 0, rows.count * sizeof sums.rows[0]);
  visit_block(weights.type(), [&]<class Block>(const Block*) {
    add_strip<Dot>(weights.tiles<Block>(strip), x, rows, sums);
  });
}

inline void add(const float* a, const float* b, int count, float* out) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(hn::Add(load(a + i), load(b + i)), out + i);
  for (; i < count; ++i) out[i] = a[i] + b[i];
}

inline void gate(const StripSums& gate, const StripSums& up, int strip, RowRange rows,
                 HostOperand& out) {
  static_assert(kStrip == kGroup);
  for (int row = 0; row < rows.count; ++row) {
    float* values = out.floats().row(rows.first + row) + strip * kStrip;
    for (int i = 0; i < kStrip; i += kLanes) {
      const Floats g = load(gate.rows[row] + i);
      store(hn::Mul(gated(g, g), load(up.rows[row] + i)), values + i);
    }
  }
  // In a loop of their own, more rows' chains of dependent steps overlap.
  for (int row = rows.first; row < rows.first + rows.count; ++row) quantize(out, row, strip, 1);
}

inline void normalize(const HostRows& in, int row, const Norm& norm, HostOperand& out) {
  apply_norm(in.row(row), in.width(), norm, out.floats().row(row));
  quantize(out, row, 0, out.groups());
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
