// Each type's packed format: a layout, a kind of codes, and the scales in a unit's header.
//
// To keep its weights out of the subnormal range, each row is packed times a power of two, its
// gain, which brings its largest scale near 2^15; the GEMM's epilogue divides by it. A converted
// weight is the file's x gain x kUnit. Codes and scales are kept exactly, but for MQ4's FP32.
//
// A format has, beside its PackedLayout and its codes:
//   kPacks<Block>          whether it is made from such blocks
//   magnitude(block)       the gain brings the row's largest into [2^14, 2^15)
//   pack_scales
//   scales(header, part)   what a part's weights need of the header
#pragma once

#include <type_traits>

#include "backends/cuda/projection/packed_codes.cuh"
#include "backends/cuda/projection/packed_layout.cuh"
#include "formats/blocks.h"

namespace lockstep::cuda {

template <class... Blocks>
struct From {
  template <class Block>
  static constexpr bool kPacks = (std::is_same_v<Block, Blocks> || ...);
};

// Bytes 2i and 2i + 1 of a word, less kZero.
template <int kZero>
__device__ inline half2 byte_pair(uint32_t word, int i) {
  return __hsub2_rn(as_half2(permute(word, 0x64, i == 0 ? 0x4140 : 0x4342)),
                    __float2half2_rn(1024 + kZero));
}

__device__ inline void put_byte(uint32_t& word, int pair, int row, int value) {
  word |= value << 8 * (2 * pair + row);
}

__device__ inline void put_half(uint32_t& word, int row, float value) {
  word |= __half_as_ushort(__float2half(value)) << 16 * row;
}

struct Iq4XsFormat : From<BlockIq4Xs>, PackedLayout<2, 4, 1, 1>, Iq4Codes {
  __device__ static float magnitude(const BlockIq4Xs& block) {
    return 32 * fabsf(f16_to_float(block.d));
  }
  __device__ static void pack_scales(Header& header, const BlockIq4Xs& block, int first, int part,
                                     int row, float gain) {
    put_byte(header.own[0], part, row, block.scale(first / 32) + 32);
    put_half(header.shared[0], row, f16_to_float(block.d) * gain);
  }
  __device__ static Scales scales(const Header& header, int part) {
    return Scales::centred<128>(
        __hmul2_rn(byte_pair<32>(header.own[0], part), as_half2(header.shared[0])));
  }
};

// The types whose blocks of 32 have an FP16 scale of their own.
template <class Block>
struct HalfScales : From<Block> {
  __device__ static float magnitude(const Block& block) { return fabsf(f16_to_float(block.d)); }
  __device__ static void pack_scales(Header& header, const Block& block, int /*first*/, int part,
                                     int row, float gain) {
    put_half(header.own[part], row, f16_to_float(block.d) * gain);
  }
  __device__ static ScaleAndBias scales(const Header& header, int part) {
    return ScaleAndBias::centred<128>(as_half2(header.own[part]));
  }
};

struct Iq4NlFormat : PackedLayout<2, 4, 2, 0>, HalfScales<BlockIq4Nl>, Iq4Codes {};
struct Q8Format : PackedLayout<2, 8, 2, 0>, HalfScales<BlockQ8_0>, ByteCodes {};

// The types whose scales and minimums are multiples of d and dmin. The minimum's factor kUnit is
// split between its two parts, so that both stay normal numbers: the multiple is read in units of
// 2^-6, and dmin takes the rest.
template <class Block>
__device__ inline void put_factors(Header& header, const Block& block, int row, float gain,
                                   float unit) {
  put_half(header.shared[0], row, f16_to_float(block.d) * gain);
  put_half(header.shared[1], row, f16_to_float(block.dmin) * gain * (-64 * unit));
}

template <class Block, class Codes>
struct SixBitMultiples : From<Block>, Codes {
  __device__ static float magnitude(const Block& block) {
    return fmaxf(64 * fabsf(f16_to_float(block.d)), fabsf(f16_to_float(block.dmin)));
  }
  __device__ static void pack_scales(Header& header, const Block& block, int first, int part,
                                     int row, float gain) {
    put_byte(header.own[0], part, row, block.scale(first / 32));
    put_byte(header.own[1], part, row, block.min(first / 32));
    put_factors(header, block, row, gain, Codes::kUnit);
  }
  __device__ static typename Codes::Scales scales(const Header& header, int part) {
    const half2 minimums = __hsub2_rn(
        as_half2(permute(header.own[1], 0x4C, part == 0 ? 0x4140 : 0x4342)), __float2half2_rn(16));
    return {__hmul2_rn(byte_pair<0>(header.own[0], part), as_half2(header.shared[0])),
            __hmul2_rn(minimums, as_half2(header.shared[1]))};
  }
};

struct Q4KFormat : PackedLayout<2, 4, 2, 2>, SixBitMultiples<BlockQ4K, RingCodes<4, 2>> {};
struct Q5KFormat : PackedLayout<2, 5, 2, 2>, SixBitMultiples<BlockQ5K, FiveBitCodes> {};

// Each row has a half of a part's own word, with a minimum and then a scale for each 16 weights.
struct Q2KFormat : From<BlockQ2K>, PackedLayout<2, 2, 2, 2>, InSixteens<RingCodes<2, 2>> {
  __device__ static float magnitude(const BlockQ2K& block) {
    return fmaxf(16 * fabsf(f16_to_float(block.d)), fabsf(f16_to_float(block.dmin)));
  }
  __device__ static void pack_scales(Header& header, const BlockQ2K& block, int first, int part,
                                     int row, float gain) {
    for (int i = 0; i < 2; ++i) {
      const int group = first / 16 + i;
      header.own[part] |= in_half(row, block.min(group) | block.scale(group) << 4, 8 * i);
    }
    put_factors(header, block, row, gain, kUnit);
  }
  __device__ static Scales scales(const Header& header, int part) {
    return {sixteen(header, header.own[part]), sixteen(header, header.own[part] >> 8)};
  }

 private:
  __device__ static RingCodes::Scales sixteen(const Header& header, uint32_t nibbles) {
    const auto times = [&](uint32_t mask, float base, uint32_t factors) {
      const half2 bases = __float2half2_rn(base);
      return __hmul2_rn(__hsub2_rn(as_half2((nibbles & mask) | as_bits(bases)), bases),
                        as_half2(factors));
    };
    return {times(0x00F000F0, 64, header.shared[0]), times(0x000F000F, 16, header.shared[1])};
  }
};

struct Q6KFormat : From<BlockQ6K>, PackedLayout<2, 6, 2, 1>, InSixteens<SixBitCodes> {
  __device__ static float magnitude(const BlockQ6K& block) {
    return 128 * fabsf(f16_to_float(block.d));
  }
  __device__ static void pack_scales(Header& header, const BlockQ6K& block, int first, int part,
                                     int row, float gain) {
    put_byte(header.own[part], 0, row, block.scale(first / 16) + 128);
    put_byte(header.own[part], 1, row, block.scale(first / 16 + 1) + 128);
    put_half(header.shared[0], row, f16_to_float(block.d) * gain);
  }
  __device__ static Scales scales(const Header& header, int part) {
    const half2 d = as_half2(header.shared[0]);
    return {ScaleAndBias::centred<32>(__hmul2_rn(byte_pair<128>(header.own[part], 0), d)),
            ScaleAndBias::centred<32>(__hmul2_rn(byte_pair<128>(header.own[part], 1), d))};
  }
};

// The types of step x code + offset. The header holds both as the FMA takes them: two words for
// each part, which a quad shares if its 128 columns do.
template <class Codes, bool kShared>
struct StepsAndOffsets : Codes {
  // Nothing multiplies a step, so it may fill FP16's range, short of where it would round to 2^16.
  template <class Block>
  __device__ static float magnitude(const Block& block) {
    float largest = 0;
    for (int group = 0; group < Block::kValues / Block::kGroup; ++group) {
      largest = fmaxf(largest, fabsf(used_step(block, group)) * (0x1p15F / 65504));
      largest = fmaxf(largest, fabsf(block.offset(group)) * Codes::kUnit);
    }
    return largest;
  }
  template <class Block>
  __device__ static void pack_scales(Header& header, const Block& block, int first, int part,
                                     int row, float gain) {
    uint32_t* words = (kShared ? header.shared : header.own) + 2 * part;
    put_half(words[0], row, used_step(block, first / Block::kGroup) * gain);
    put_half(words[1], row, block.offset(first / Block::kGroup) * gain * Codes::kUnit);
  }
  __device__ static typename Codes::Scales scales(const Header& header, int part) {
    const uint32_t* words = (kShared ? header.shared : header.own) + 2 * part;
    return {as_half2(words[0]), as_half2(words[1])};
  }

 private:
  // MQ4 gives a constant group codes of zero and a step of one, which must not set the row's gain.
  template <class Block>
  __device__ static float used_step(const Block& block, int group) {
#pragma unroll 1
    for (int i = 0; i < Block::kGroup; ++i) {
      if (block.code(group * Block::kGroup + i) != 0) return block.step(group);
    }
    return 0;
  }
};

// MQ4 and MQ4V2, at nine instructions for eight weights.
struct Mq4Format : From<BlockMq4, BlockMq4V2>,
                   PackedLayout<2, 4, 0, 4>,
                   StepsAndOffsets<RingCodes<4, 2>, true> {};
// No rotation evens out a row's steps here, so two more instructions buy four more bits of range.
struct Q41Format : From<BlockQ4_1>,
                   PackedLayout<2, 4, 4, 0>,
                   StepsAndOffsets<RingCodes<4, 1>, false> {};
struct Q51Format : From<BlockQ5_1>,
                   PackedLayout<2, 5, 4, 0>,
                   StepsAndOffsets<FiveBitCodes, false> {};

// F32, F16 and BF16 all become FP16. With the row's gain, that loses nothing of a BF16 weight that
// is within 2^31 of its row's largest.
struct HalfFormat : From<BlockF32, BlockF16, BlockBf16>, PackedLayout<4, 8, 0, 0> {
  static constexpr float kUnit = 1;

  struct Scales {};

  template <class Block>
  __device__ static float magnitude(const Block& block) {
    return fabsf(block.value(0));
  }
  __device__ static Scales scales(const Header& /*header*/, int /*part*/) { return {}; }
  __device__ static uint32_t pair(const uint32_t* words, Scales /*scales*/, int /*row*/, int i) {
    // An operand that comes straight from a load makes the compiler serialise wgmma.
    return as_bits(__hadd2_rn(as_half2(words[i]), half2{}));
  }
};

// A format costs each kernel's build the same time, so only some kernels have those of these types.
constexpr bool is_rare(DType type) {
  return type == DType::kQ2_K || type == DType::kQ4_1 || type == DType::kQ5_1;
}

// Calls `visitor` with the format that a type is packed in. Without kRare the type is not rare.
#pragma nv_exec_check_disable
template <bool kRare = true, class Visitor>
__host__ __device__ __forceinline__ decltype(auto) visit_format(DType type, Visitor&& visitor) {
  switch (type) {
    case DType::kIQ4_XS:
      return visitor(Iq4XsFormat{});
    case DType::kIQ4_NL:
      return visitor(Iq4NlFormat{});
    case DType::kMQ4:
    case DType::kMQ4V2:
      return visitor(Mq4Format{});
    case DType::kQ4_K:
      return visitor(Q4KFormat{});
    case DType::kQ5_K:
      return visitor(Q5KFormat{});
    case DType::kQ6_K:
      return visitor(Q6KFormat{});
    case DType::kQ8_0:
      return visitor(Q8Format{});
    case DType::kQ2_K:
      if constexpr (kRare) return visitor(Q2KFormat{});
      break;
    case DType::kQ4_1:
      if constexpr (kRare) return visitor(Q41Format{});
      break;
    case DType::kQ5_1:
      if constexpr (kRare) return visitor(Q51Format{});
      break;
    case DType::kF32:
    case DType::kF16:
    case DType::kBF16:
      break;
  }
  return visitor(HalfFormat{});
}

}  // namespace lockstep::cuda
