// How weights lie in memory. A matrix is cut into strips of 32 rows, and a strip into tiles: one
// block of each of its rows. A tile interleaves the rows, so that a vector of any width holds the
// same columns of neighbouring rows, and a product needs no sum across a vector's lanes.
#pragma once

#include <algorithm>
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

template <class Block>
concept Stepped = requires(const Block& block) { block.step(0); };

// One group of unsigned codes for each row. With 8 bits, word j is quad j. With 4 to 6, words 0 to
// 3 hold quad j in their low nibbles and quad j + 4 in their high ones, and the words after them
// hold the remaining bits, quad after quad, from each byte's lowest bit up. With 2, one word holds
// the even quads and the other the odd ones.
template <int kBits>
struct Codes {
  static constexpr int kLowBits = kBits == 8 ? 8 : std::min(kBits, 4);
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

// What is common to a tile's groups of codes:  value = d x scale x (level - zero) - dmin x min.
template <class Block>
struct Header {
  static constexpr int kScales = Block::kValues / Block::kGroup;
  static constexpr bool kHasMins = OneOf<Block, BlockQ4K, BlockQ5K>;

  void put(const Block& block, int row) {
    d[row] = block.d;
    if constexpr (kHasMins) dmin[row] = block.dmin;
#pragma GCC unroll 16
    for (int j = 0; j < kScales; ++j) {
      if constexpr (kScales > 1) scales[j][row] = block.scale(j);
      if constexpr (kHasMins) mins[j][row] = block.min(j);
    }
  }

  // `level` has lost its zero, and belongs to scale j.
  float value(int row, int j, int level) const {
    if constexpr (kScales > 1) level *= scales[j][row];
    float value = f16_to_float(d[row]) * level;
    if constexpr (kHasMins) value -= f16_to_float(dmin[row]) * mins[j][row];
    return value;
  }

  uint16_t d[kStrip];
  [[no_unique_address]] MemberIf<kHasMins, uint16_t[kStrip], 0> dmin;
  [[no_unique_address]] MemberIf<kHasMins, int8_t[kScales][kStrip], 1> mins;
  [[no_unique_address]] MemberIf<(kScales > 1), int8_t[kScales][kStrip], 2> scales;
};

// A scale and its minimum stay in one byte: apart, they would add a fifth to the tile.
template <>
struct Header<BlockQ2K> {
  static constexpr int kScales = BlockQ2K::kValues / BlockQ2K::kGroup;

  void put(const BlockQ2K& block, int row) {
    d[row] = block.d;
    dmin[row] = block.dmin;
    for (int j = 0; j < kScales; ++j) pairs[j][row] = block.groups[j];
  }

  float value(int row, int j, int level) const {
    return f16_to_float(d[row]) * ((pairs[j][row] & 15) * level) -
           f16_to_float(dmin[row]) * (pairs[j][row] >> 4);
  }

  uint16_t d[kStrip];
  uint16_t dmin[kStrip];
  uint8_t pairs[kScales][kStrip];
};

// value = step x level + offset
template <Stepped Block>
struct Header<Block> {
  static constexpr int kScales = Block::kValues / Block::kGroup;
  using Number = std::conditional_t<OneOf<Block, BlockMq4>, BlockF32, BlockF16>;

  void put(const Block& block, int row) {
    for (int j = 0; j < kScales; ++j) {
      if constexpr (OneOf<Block, BlockMq4>) {
        set(row, j, block.a, block.z);
      } else if constexpr (OneOf<Block, BlockMq4V2>) {
        set(row, j, block.halves[j].a, block.halves[j].z);
      } else {
        set(row, j, block.d, block.m);
      }
    }
  }

  void set(int row, int j, decltype(Number::stored) step, decltype(Number::stored) offset) {
    steps[j][row] = step;
    offsets[j][row] = offset;
  }

  float value(int row, int j, int level) const {
    return Number{steps[j][row]}.value(0) * level + Number{offsets[j][row]}.value(0);
  }

  decltype(Number::stored) steps[kScales][kStrip];
  decltype(Number::stored) offsets[kScales][kStrip];
};

// A code stands for a level, which is never negative. The header scales level - kZero.
template <class Block>
struct Tile {
  static constexpr bool kLookup = OneOf<Block, BlockIq4Nl, BlockIq4Xs>;
  static constexpr int kGroups = Block::kValues / kGroup;
  static constexpr int kCodeBits = OneOf<Block, BlockQ8_0>             ? 8
                                   : OneOf<Block, BlockQ6K>            ? 6
                                   : OneOf<Block, BlockQ5K, BlockQ5_1> ? 5
                                   : OneOf<Block, BlockQ2K>            ? 2
                                                                       : 4;
  static constexpr int kLevelBits = kLookup ? 8 : kCodeBits;
  static constexpr int kZero =
      kLookup || OneOf<Block, BlockQ8_0, BlockQ6K> ? 1 << (kLevelBits - 1) : 0;

  static constexpr int level(int code) { return kLookup ? iq4_level(code) + kZero : code; }
  static constexpr std::array<uint8_t, 16> levels() {
    std::array<uint8_t, 16> table{};
    for (int code = 0; code < 16; ++code) table[code] = level(code);
    return table;
  }

  Header<Block> header;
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
