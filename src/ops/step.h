// The one kind of step: a ragged batch of lanes.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/numbers.h"

namespace lockstep {

inline constexpr int kPageTokens = 64;

// Consecutive tokens of one sequence: a chunk of its prompt, or its last token.
struct Lane {
  int slot = 0;       // where the sequence's recurrent and sampling state lie; unique in a step
  int position = 0;   // of the first row. At 0 the sequence starts, whatever the slot held
  int first_row = 0;  // lanes lie in the step's rows one after another, with no gap
  int rows = 0;       // at least one
  // Position p is cached in page pages[p / kPageTokens]. They cover this step's rows too.
  std::span<const int32_t> pages;
};

// A row whose logits are wanted.
struct Output {
  static constexpr Token kDraw = -1;

  int row = 0;
  int slot = 0;
  int position = 0;     // of the token that the row predicts
  Token token = kDraw;  // or a token to score. A step draws at most once for a slot
};

struct Step {
  std::vector<Token> tokens;  // one a row
  std::vector<Lane> lanes;
  std::vector<Output> outputs;

  int rows() const { return static_cast<int>(tokens.size()); }
};

// The most that a back end is asked to hold.
struct Capacity {
  int rows = 0;     // in a step
  int outputs = 0;  // in a step
  int slots = 0;
  int context = 0;  // positions in a sequence
  int pages = 0;    // in each attention layer's cache
};

}  // namespace lockstep
