// The sampler's rule for drafts. It is constexpr, for kernels.
#pragma once

#include "base/numbers.h"
#include "ops/tree.h"

namespace lockstep {

// The path of accepted drafts, given the token and the draw of each of a reply's rows.
constexpr RowSet accept_drafts(const Tree& tree, int rows, const Token* tokens,
                               const Token* draws) {
  RowSet accepted = 0;
  for (int row = 1, last = 0; row < rows; ++row) {
    if (tree.parent(row) != last || tokens[row] != draws[last]) continue;
    accepted |= RowSet{1} << row;
    last = row;
  }
  return accepted;
}

// The row at which a path ends: the root, if it is empty.
constexpr int last_row(RowSet path) { return 31 - std::countl_zero(path | 1); }

}  // namespace lockstep
