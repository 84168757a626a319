// How weights lie in memory. A matrix is cut into strips of 32 rows, and a strip into tiles: one
// block of each of its rows. A tile interleaves the rows, so that a vector of any width holds the
// same columns of neighbouring rows, and a product needs no sum across a vector's lanes.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "formats/blocks.h"

namespace lockstep::cpu {

inline constexpr int kStrip = 32;          // rows of a matrix
inline constexpr int kGroup = 32;          // columns that share a scale of the activations
inline constexpr int kQuads = kGroup / 4;  // a quad is four codes, one in each byte of a word

template <class Block, class... Others>
concept OneOf = (std::is_same_v<Block, Others> || ...);

template <class Block>
concept Plain = Block::kValues == 1;

// One group of unsigned codes for each row. With 8 bits, word j is quad j. With fewer, words 0 to 3
// hold quad j in their low nibbles and quad j + 4 in their high ones, and the words after them hold
// the remaining bits, quad after quad, from each byte's lowest bit up.
template <int kBits>
struct Codes {
  static constexpr int kLowBits = kBits == 8 ? 8 : 4;
  static constexpr int kHighBits = kBits - kLowBits;
  static constexpr uint32_t kLowMask = 0x01010101U * ((1 << kLowBits) - 1);
  static constexpr uint32_t kHighMask = 0x01010101U * ((1 << kHighBits) - 1);

  static constexpr int low_word(int quad) { return quad % kLowBits; }
  static constexpr int low_shift(int quad) { return quad / kLowBits * kLowBits; }
  static constexpr int high_word(int quad) { return kLowBits + quad * kHighBits / 8; }
  static constexpr int high_shift(int quad) { return quad * kHighBits % 8; }

  // The row's words must start as zeros.
  void put(int row, int quad, uint32_t codes) {
    words[low_word(quad)][row] |= (codes & kLowMask) << low_shift(quad);
    if constexpr (kHighBits > 0) {
      words[high_word(quad)][row] |= (codes >> kLowBits & kHighMask) << high_shift(quad);
    }
  }

  uint32_t get(int row, int quad) const {
    uint32_t codes = words[low_word(quad)][row] >> low_shift(quad) & kLowMask;
    if constexpr (kHighBits > 0) {
      codes |= (words[high_word(quad)][row] >> high_shift(quad) & kHighMask) << kLowBits;
    }
    return codes;
  }

  uint32_t words[kBits][kStrip];
};

// A member that takes no room in the tiles of a type that lacks it.
template <int kTag>
struct Absent {};
template <bool kPresent, class T, int kTag>
using MemberIf = std::conditional_t<kPresent, T, Absent<kTag>>;

// value = d x scale x (level - kZero) - dmin x min, with levels that are never negative.
template <class Block>
struct Tile {
  static constexpr bool kLookup = OneOf<Block, BlockIq4Nl, BlockIq4Xs>;
  static constexpr bool kHasMins = OneOf<Block, BlockQ4K, BlockQ5K>;
  static constexpr int kGroups = Block::kValues / kGroup;
  static constexpr int kScales = Block::kValues / Block::kGroup;
  static constexpr int kCodeBits = OneOf<Block, BlockQ8_0>  ? 8
                                   : OneOf<Block, BlockQ6K> ? 6
                                   : OneOf<Block, BlockQ5K> ? 5
                                                            : 4;
  static constexpr int kLevelBits = kLookup ? 8 : kCodeBits;
  static constexpr int kZero = kHasMins ? 0 : 1 << (kLevelBits - 1);

  static constexpr int level(int code) { return kLookup ? iq4_level(code) + kZero : code; }
  static constexpr std::array<uint8_t, 16> levels() {
    std::array<uint8_t, 16> table{};
    for (int code = 0; code < 16; ++code) table[code] = level(code);
    return table;
  }

  uint16_t d[kStrip];
  [[no_unique_address]] MemberIf<kHasMins, uint16_t[kStrip], 0> dmin;
  [[no_unique_address]] MemberIf<kHasMins, int8_t[kScales][kStrip], 1> mins;
  [[no_unique_address]] MemberIf<(kScales > 1), int8_t[kScales][kStrip], 2> scales;
  Codes<kCodeBits> groups[kGroups];
};

// One column. BF16 pairs row i with row i + 16 in a word, which a shift and a mask take apart.
template <Plain Block>
struct Tile<Block> {
  static constexpr int place(int row) {
    return OneOf<Block, BlockBf16> ? row % (kStrip / 2) * 2 + row / (kStrip / 2) : row;
  }

  decltype(Block::stored) values[kStrip];
};

}  // namespace lockstep::cpu
