#pragma once

#include <algorithm>
#include <functional>
#include <memory>

#include "engine/request.h"

namespace lockstep::testing {

// Forbids an eighth of the tokens at three places of four. Which, depends on the whole reply.
class ScrambledGuide : public Guide {
 public:
  bool restricts(std::span<const Token> path) override { return state_after(path) % 4 != 0; }
  bool allows(std::span<const Token> path, Token token) override {
    return passes(state_after(path), token);
  }
  void write_mask(std::span<const Token> path, TokenMask mask) override {
    const uint64_t state = state_after(path);
    std::ranges::fill(mask, 0);
    for (Token token = 0; token < 32 * std::ssize(mask); ++token) {
      if (passes(state, token)) add_to_mask(mask, token);
    }
  }
  void append(Token token) override { state_ = state_after({&token, 1}); }

 private:
  static bool passes(uint64_t state, Token token) {
    return state % 4 == 0 || (state / 4 + token) % 8 != 0;
  }

  uint64_t state_after(std::span<const Token> path) const {
    uint64_t state = state_;
    for (const Token token : path) state = scramble(state + token);
    return state;
  }

  uint64_t state_ = 1;
};

inline std::function<std::unique_ptr<Guide>()> scrambled_guides() {
  return [] { return std::make_unique<ScrambledGuide>(); };
}

}  // namespace lockstep::testing
