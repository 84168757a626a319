#pragma once

#include <array>
#include <span>

#include "engine/guide.h"
#include "engine/speculation/guesser.h"
#include "ops/tree.h"

namespace lockstep {

class Forecast;

// A lane's drafts. Row 0 stands for its last token.
struct DraftTree {
  using Path = Few<Token, kMaxDrafts>;

  int rows = 1;
  Tree shape;
  std::array<Token, kMaxTreeRows> tokens{};
  std::array<float, kMaxTreeRows> chances{1};  // that the row is accepted

  int drafts() const { return rows - 1; }
  Path path_to(int row) const;
};

struct TreeLimits {
  int depth = 0;
  int drafts = 0;          // up to kMaxDrafts
  int chain = 0;           // drafts that follow the first guesses, however unlikely they are
  int likeliest = 0;       // further drafts, wherever they hang
  float least_chance = 0;  // of those
  Guide* guide = nullptr;  // whose allows() every draft must pass
  std::span<const Token> stop_tokens;  // are no drafts under a guide
};

// After the chain, rows come in the order of their chances, so the best smaller tree is a prefix.
DraftTree grow_tree(const Forecast& forecast, const TreeLimits& limits);

// The first `drafts` of a grown tree, depth first. Siblings keep their order, so the trunk is the
// chain, or else follows the likeliest children.
DraftTree lay_out(const DraftTree& grown, int drafts);

}  // namespace lockstep
