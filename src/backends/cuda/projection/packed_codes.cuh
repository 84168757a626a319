// How a thread's codes lie in its words, and how they become FP16 operands of the tensor cores.
//
// A code under zero bits is the FP16 subnormal code x 2^-24, so a mask and one FMA make two
// weights. That holds up to bit 10, which is the exponent's lowest and still counts as the next
// power of two. The higher a code is read, the further a row's weights are from being subnormal.
//
// Each kind of codes has:
//   kUnit                  the value that a code of one is read as
//   Scales                 made of the scales and biases of a thread's two rows
//   pack_code(words, i, c)
//   pair(words, s, row, i) weights 2i and 2i + 1 of a thread's row. Calls share their work.
#pragma once

#include "backends/cuda/ptx.cuh"

namespace lockstep::cuda {

class ScaleAndBias {
 public:
  // The low halves belong to a thread's first row, and the high halves to its second.
  __device__ ScaleAndBias(half2 scale, half2 bias)
      : scales_{as_bits(__low2half2(scale)), as_bits(__high2half2(scale))},
        biases_{as_bits(__low2half2(bias)), as_bits(__high2half2(bias))} {}

  // For codes that are read from bit 0, and stand for code - kZero.
  template <int kZero>
  __device__ static ScaleAndBias centred(half2 scale) {
    return {scale, __hmul2_rn(scale, __float2half2_rn(-kZero * 0x1p-24F))};
  }

  __device__ uint32_t apply(uint32_t codes, int row) const {
    uint32_t weights;
    asm("fma.rn.f16x2 %0, %1, %2, %3;"
        : "=r"(weights)
        : "r"(codes), "r"(scales_[row]), "r"(biases_[row]));
    return weights;
  }

 private:
  uint32_t scales_[2], biases_[2];
};

// Bytes 0 and 2, or 1 and 3, each alone in its half.
__device__ inline uint32_t alternate_bytes(uint32_t bytes, int which) {
  return which == 0 ? bytes & 0x00FF00FF : permute(bytes, 0, 0x4341);
}

// The place among four of the code that alternate_bytes() gives as number i.
__device__ inline int alternate_place(int i) { return (i & 1) << 1 | (i >> 1 & 1); }

// Where codes are masked out of a word, code i lies in half i % 2.
__device__ inline uint32_t in_half(int i, int bits, int shift) {
  return static_cast<uint32_t>(bits) << (i % 2 * 16 + shift);
}

// Keeps the compiler from computing a word again for each use that needs only some of its bits.
__device__ inline uint32_t opaque(uint32_t word) {
  asm("" : "+r"(word));
  return word;
}

// A constant that seems to differ between the threads of a one-dimensional block, and so stays in a
// register. The compiler may otherwise copy it from a uniform register before every use.
__device__ inline uint32_t per_thread(uint32_t constant) { return constant + threadIdx.y; }

// A word is a ring of codes, stored so that kPerTurn pairs end at bit 10 of its halves. Turning it
// brings the next ones there.
template <int kBits, int kPerTurn>
struct RingCodes {
  static_assert(kPerTurn == 1 || kPerTurn == 2);
  static constexpr int kWordPairs = 16 / kBits;
  static constexpr int kShift = 11 - kBits * kPerTurn;
  static constexpr float kUnit = 0x1p-24F * (1 << kShift);

  struct Scales {
    __device__ Scales(half2 scale, half2 bias)
        : of_place{{scale, bias},
                   {__hmul2_rn(scale, __float2half2_rn(1.0F / (1 << kBits))), bias}} {}

    ScaleAndBias of_place[2];
  };

  __device__ static void pack_code(uint32_t* words, int i, int code) {
    const uint32_t bits = in_half(i, code, i / 2 % kWordPairs * kBits);
    words[i / 2 / kWordPairs] |= __funnelshift_l(bits, bits, kShift);
  }
  __device__ static uint32_t pair(const uint32_t* words, const Scales& scales, int row, int i) {
    constexpr uint32_t kMask = ((1 << kBits) - 1) * 0x10001 << kShift;
    const uint32_t word = words[i / kWordPairs];
    const int place = i % kPerTurn, turn = (i % kWordPairs - place) * kBits;
    const uint32_t turned = turn == 0 ? word : __funnelshift_r(word, word, turn);
    return scales.of_place[place].apply(turned & kMask << place * kBits, row);
  }
};

// Read as level + 128.
struct Iq4Codes {
  static constexpr float kUnit = 0x1p-24F;
  using Scales = ScaleAndBias;

  __device__ static void pack_code(uint32_t* words, int i, int code) {
    words[i / 8] |= code << 4 * ((i & 4) | alternate_place(i));
  }

  // Four codes become bytes. Every magnitude is below 128, so a selector with its top bit set,
  // which belongs to the table's other half, yields zero.
  __device__ static uint32_t pair(const uint32_t* words, const Scales& scales, int row, int i) {
    const int shift = i / 2 % 2 * 16;
    const uint32_t codes = words[i / 4] >> shift;
    const uint32_t flipped = opaque(words[i / 4] ^ 0x88888888) >> shift;
    const uint32_t bytes = 0x80808080 + permute(per_thread(0x26190D01), 0x71594535, flipped) -
                           permute(per_thread(0x4153687F), 0x0A162331, codes);
    return scales.apply(alternate_bytes(opaque(bytes), i % 2), row);
  }
};

// A word has three pairs. The sixteenth pair is spread over the five words' top bits.
struct FiveBitCodes {
  static constexpr float kUnit = 0x1p-19F;
  using Scales = ScaleAndBias;

  __device__ static void pack_code(uint32_t* words, int i, int code) {
    if (i < 30) {
      words[i / 6] |= in_half(i, code, i / 2 % 3 * 5);
      return;
    }
#pragma unroll
    for (int bit = 0; bit < 5; ++bit) words[bit] |= in_half(i, code >> bit & 1, 15);
  }
  __device__ static uint32_t pair(const uint32_t* words, const Scales& scales, int row, int i) {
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

// Three words have 16 weights: two pairs each, and two more pairs in their top four bits, of which
// the third word holds the high two bits of both.
struct SixBitCodes {
  static constexpr float kUnit = 0x1p-24F;
  using Scales = ScaleAndBias;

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
    return scales.apply(codes, row);
  }
};

// Read as code + 128.
struct ByteCodes {
  static constexpr float kUnit = 0x1p-24F;
  using Scales = ScaleAndBias;

  __device__ static void pack_code(uint32_t* words, int i, int code) {
    words[i / 4] |= (code + 128) << 8 * alternate_place(i);
  }
  __device__ static uint32_t pair(const uint32_t* words, const Scales& scales, int row, int i) {
    return scales.apply(alternate_bytes(words[i / 2], i % 2), row);
  }
};

// Codes with a scale for each 16.
template <class Codes>
struct InSixteens : Codes {
  struct Scales {
    typename Codes::Scales of_sixteen[2];
  };

  __device__ static uint32_t pair(const uint32_t* words, const Scales& scales, int row, int i) {
    return Codes::pair(words, scales.of_sixteen[i / 8], row, i);
  }
};

}  // namespace lockstep::cuda
