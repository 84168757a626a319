#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "ops/step.h"

namespace lockstep::cache {

// The tokens that lead from one key to the next. See tree.h.
inline constexpr int kEdgeTokens = kPageTokens + 1;

// A SHA-256 digest, which names a scope or a prefix within one.
using Key = std::array<uint8_t, 32>;

Key key_of(std::string_view text);
Key key_after(const Key& parent, std::span<const Token> tokens);

std::string hex(const Key& key);
bool is_hex_key(std::string_view text);

}  // namespace lockstep::cache
