// A set of tokens: token t is bit t % 32 of word t / 32. Bits past the last token are zero.
#pragma once

#include <cstdint>
#include <span>

#include "base/numbers.h"

namespace lockstep {

using TokenMask = std::span<uint32_t>;

constexpr int mask_words(int tokens) { return divide_up(tokens, 32); }

constexpr bool in_mask(const uint32_t* mask, Token token) {
  return (mask[token >> 5] >> (token & 31) & 1) != 0;
}

constexpr void add_to_mask(TokenMask mask, Token token) { mask[token >> 5] |= 1U << (token & 31); }

constexpr void remove_from_mask(TokenMask mask, Token token) {
  mask[token >> 5] &= ~(1U << (token & 31));
}

}  // namespace lockstep
