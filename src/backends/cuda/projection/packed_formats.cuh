// Each type's packed codes and scales, and their conversion to FP16 operands of the tensor cores.
//
// A code under zero bits is the FP16 subnormal code x 2^-24, so a mask and one FMA make two
// weights. To keep the results out of the subnormal range, each row is packed times a power of
// two, its gain, which brings its largest scale near 2^15; the GEMM's epilogue divides by it.
// Codes and scales are kept exactly.
//
// A format has, beside its PackedLayout:
//   kUnit                  a converted weight is the file's x gain x kUnit
//   magnitude(block)       bounds everything that the gain multiplies
//   pack_code, pack_scales
//   scales(header, part)   what a part's weights need of the header
//   pair(words, s, row, i) weights 2i and 2i + 1 of a thread's row. Calls share their work.
#pragma once

#include "backends/cuda/projection/packed_layout.cuh"
#include "formats/blocks.h"

namespace lockstep::cuda {

// The low half belongs to a thread's first row, and the high half to its second.
struct ScaleAndBias {
  half2 scale, bias;

  // The weights of two codes that lie `kShift` bits higher than the scale expects.
  template <int kShift = 0>
  __device__ uint32_t apply(uint32_t codes, int row) const {
    const half2 lowered = kShift == 0 ? scale : scale * __float2half2_rn(1.0F / (1 << kShift));
    return as_bits(row == 0 ? __hfma2(as_half2(codes), __low2half2(lowered), __low2half2(bias))
                            : __hfma2(as_half2(codes), __high2half2(lowered), __high2half2(bias)));
  }

  // For codes that stand for code - kZero.
  template <int kZero>
  __device__ static ScaleAndBias centred(half2 scale) {
    return {scale, __hmul2_rn(scale, __float2half2_rn(-kZero * 0x1p-24F))};
  }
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

// Bytes 0 and 2, or 1 and 3, each alone in its half.
__device__ inline uint32_t alternate_bytes(uint32_t bytes, int which) {
  return which == 0 ? bytes & 0x00FF00FF : permute(bytes, 0, 0x4341);
}

// The place among four of the code that alternate_bytes() gives as number i.
__device__ inline int alternate_place(int i) { return (i & 1) << 1 | (i >> 1 & 1); }

// Keeps the compiler from computing a word again for each use that needs only some of its bits.
__device__ inline uint32_t opaque(uint32_t word) {
  asm("" : "+r"(word));
  return word;
}

// A constant that seems to differ between the threads of a one-dimensional block, and so stays in a
// register. The compiler may otherwise copy it from a uniform register before every use.
__device__ inline uint32_t per_thread(uint32_t constant) { return constant + threadIdx.y; }

struct Iq4Codes {
  __device__ static void pack_code(uint32_t* words, int i, int code) {
    words[i / 8] |= code << 4 * ((i & 4) | alternate_place(i));
  }

  // Four codes become bytes of level + 128. Every magnitude is below 128, so a selector with its
  // top bit set, which belongs to the table's other half, yields zero.
  __device__ static uint32_t pair(const uint32_t* words, const ScaleAndBias& scales, int row,
                                  int i) {
    const int shift = i / 2 % 2 * 16;
    const uint32_t codes = words[i / 4] >> shift;
    const uint32_t flipped = opaque(words[i / 4] ^ 0x88888888) >> shift;
    const uint32_t bytes = 0x80808080 + permute(per_thread(0x26190D01), 0x71594535, flipped) -
                           permute(per_thread(0x4153687F), 0x0A162331, codes);
    return scales.apply(alternate_bytes(opaque(bytes), i % 2), row);
  }
};

struct Iq4XsFormat : PackedLayout<2, 4, 1, 1>, Iq4Codes {
  using Block = BlockIq4Xs;
  static constexpr float kUnit = 0x1p-24F;

  __device__ static float magnitude(const Block& block) {
    return 32 * fabsf(f16_to_float(block.d));
  }
  __device__ static void pack_scales(Header& header, const Block& block, int first, int part,
                                     int row, float gain) {
    put_byte(header.own[0], part, row, block.scale(first / 32) + 32);
    put_half(header.shared[0], row, f16_to_float(block.d) * gain);
  }
  __device__ static ScaleAndBias scales(const Header& header, int part) {
    return ScaleAndBias::centred<128>(
        __hmul2_rn(byte_pair<32>(header.own[0], part), as_half2(header.shared[0])));
  }
};

// The types whose blocks of 32 have an FP16 scale of their own.
template <class BlockType>
struct HalfScales {
  using Block = BlockType;
  static constexpr float kUnit = 0x1p-24F;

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

struct Q8Format : PackedLayout<2, 8, 2, 0>, HalfScales<BlockQ8_0> {
  __device__ static void pack_code(uint32_t* words, int i, int code) {
    words[i / 4] |= (code + 128) << 8 * alternate_place(i);
  }
  __device__ static uint32_t pair(const uint32_t* words, const ScaleAndBias& scales, int row,
                                  int i) {
    return scales.apply(alternate_bytes(words[i / 2], i % 2), row);
  }
};

// Q4_K and Q5_K, whose codes are read kShift bits up: a weight's range is then as wide as with
// codes of eight bits. The minimum's factor kUnit is split between its two parts, so that both stay
// normal numbers: the 6-bit multiple is read in units of 2^-6, and dmin takes the rest.
template <class BlockType, int kShift>
struct ScalesWithMinimums {
  using Block = BlockType;
  static constexpr float kUnit = 0x1p-24F * (1 << kShift);

  __device__ static float magnitude(const Block& block) {
    return fmaxf(64 * fabsf(f16_to_float(block.d)), fabsf(f16_to_float(block.dmin)));
  }
  __device__ static void pack_scales(Header& header, const Block& block, int first, int part,
                                     int row, float gain) {
    put_byte(header.own[0], part, row, block.scale(first / 32));
    put_byte(header.own[1], part, row, block.min(first / 32));
    put_half(header.shared[0], row, f16_to_float(block.d) * gain);
    put_half(header.shared[1], row, f16_to_float(block.dmin) * gain * (-64 * kUnit));
  }
  __device__ static ScaleAndBias scales(const Header& header, int part) {
    const half2 minimums = __hsub2_rn(
        as_half2(permute(header.own[1], 0x4C, part == 0 ? 0x4140 : 0x4342)), __float2half2_rn(16));
    return {__hmul2_rn(byte_pair<0>(header.own[0], part), as_half2(header.shared[0])),
            __hmul2_rn(minimums, as_half2(header.shared[1]))};
  }
};

// In the linear formats, code i lies in half i % 2 of its word.
__device__ inline uint32_t in_half(int i, int bits, int shift) {
  return static_cast<uint32_t>(bits) << (i % 2 * 16 + shift);
}

struct Q4KFormat : PackedLayout<2, 4, 2, 2>, ScalesWithMinimums<BlockQ4K, 3> {
  __device__ static void pack_code(uint32_t* words, int i, int code) {
    words[i / 8] |= in_half(i, code, i / 2 % 4 * 4);
  }
  __device__ static uint32_t pair(const uint32_t* words, const ScaleAndBias& scales, int row,
                                  int i) {
    // Bit 10 is the exponent's lowest, and still counts as the next power of two.
    const uint32_t codes = i / 2 % 2 == 0 ? words[i / 4] << 3 : words[i / 4] >> 5;
    return i % 2 == 0 ? scales.apply(codes & 0x00780078, row)
                      : scales.apply<4>(codes & 0x07800780, row);
  }
};

// A word has three pairs. The sixteenth pair is spread over the five words' top bits.
struct Q5KFormat : PackedLayout<2, 5, 2, 2>, ScalesWithMinimums<BlockQ5K, 5> {
  __device__ static void pack_code(uint32_t* words, int i, int code) {
    if (i < 30) {
      words[i / 6] |= in_half(i, code, i / 2 % 3 * 5);
      return;
    }
#pragma unroll
    for (int bit = 0; bit < 5; ++bit) words[bit] |= in_half(i, code >> bit & 1, 15);
  }
  __device__ static uint32_t pair(const uint32_t* words, const ScaleAndBias& scales, int row,
                                  int i) {
    if (i == 15) {
      // The shift that the third pair needs already puts a word's top bits at bit 10.
      uint32_t codes = 0;
#pragma unroll
      for (int bit = 4; bit >= 0; --bit) codes = 2 * codes + (words[bit] >> 5 & 0x04000400);
      return scales.apply(codes >> 5, row);
    }
    const uint32_t word = words[i / 3];
    return scales.apply((i % 3 == 0 ? word << 5 : word >> 5 * (i % 3 - 1)) & 0x03E003E0, row);
  }
};

// Three words have the 16 weights of one scale: two pairs each, and two more pairs in their top
// four bits, of which the third word holds the high two bits of both.
struct Q6KFormat : PackedLayout<2, 6, 2, 1> {
  using Block = BlockQ6K;
  static constexpr float kUnit = 0x1p-24F;

  struct Scales {
    ScaleAndBias of_sixteen[2];
  };

  __device__ static float magnitude(const Block& block) {
    return 128 * fabsf(f16_to_float(block.d));
  }
  __device__ static void pack_scales(Header& header, const Block& block, int first, int part,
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
  __device__ static void pack_code(uint32_t* words, int i, int code) {
    uint32_t* three = words + i / 16 * 3;
    const int j = i / 2 % 8;
    if (j < 6) {
      three[j / 2] |= in_half(i, code, j % 2 * 6);
    } else {
      three[j - 6] |= in_half(i, code & 15, 12);
      three[2] |= in_half(i, code >> 4, 12 + 2 * (j - 6));
    }
  }
  __device__ static uint32_t pair(const uint32_t* words, const Scales& scales, int row, int i) {
    const uint32_t* three = words + i / 8 * 3;
    const int j = i % 8;
    const uint32_t codes =
        j < 6 ? three[j / 2] >> (j % 2 * 6) & 0x003F003F
              : (three[j - 6] >> 12 & 0x000F000F) | (three[2] >> (8 + 2 * (j - 6)) & 0x00300030);
    return scales.of_sixteen[i / 8].apply(codes, row);
  }
};

// F32, F16 and BF16 all become FP16. With the row's gain, that loses nothing of a BF16 weight that
// is within 2^31 of its row's largest.
struct HalfFormat : PackedLayout<4, 8, 0, 0> {
  static constexpr float kUnit = 1;

  struct Scales {};

  __device__ static Scales scales(const Header& /*header*/, int /*part*/) { return {}; }
  __device__ static uint32_t pair(const uint32_t* words, Scales /*scales*/, int /*row*/, int i) {
    // An operand that comes straight from a load makes the compiler serialise wgmma.
    return as_bits(__hadd2_rn(as_half2(words[i]), half2{}));
  }
};

// Calls `visitor` with the format that a type is packed in.
#pragma nv_exec_check_disable
template <class Visitor>
__host__ __device__ __forceinline__ decltype(auto) visit_format(DType type, Visitor&& visitor) {
  switch (type) {
    case DType::kIQ4_XS:
      return visitor(Iq4XsFormat{});
    case DType::kIQ4_NL:
      return visitor(Iq4NlFormat{});
    case DType::kQ4_K:
      return visitor(Q4KFormat{});
    case DType::kQ5_K:
      return visitor(Q5KFormat{});
    case DType::kQ6_K:
      return visitor(Q6KFormat{});
    case DType::kQ8_0:
      return visitor(Q8Format{});
    case DType::kF32:
    case DType::kF16:
    case DType::kBF16:
      break;
  }
  return visitor(HalfFormat{});
}

}  // namespace lockstep::cuda
