#include "engine/speculation/draft_tree.h"

#include <algorithm>
#include <exception>

#include "engine/speculation/forecast.h"

namespace lockstep {
namespace {

// A draft that could join a tree.
struct Bud {
  Token token = 0;
  int parent = 0;
  float chance = 0;
};

// If the guide fails here, it will fail again should the reply come this way.
bool may_follow(const TreeLimits& limits, std::span<const Token> path, Token token) {
  if (limits.guide == nullptr) return true;
  try {
    return std::ranges::count(limits.stop_tokens, token) == 0 && limits.guide->allows(path, token);
  } catch (const std::exception&) {
    return false;
  }
}

int add_row(DraftTree& tree, const Bud& bud) {
  tree.shape.set_parent(tree.rows, bud.parent);
  tree.tokens[tree.rows] = bud.token;
  tree.chances[tree.rows] = bud.chance;
  return tree.rows++;
}

void add_children(const DraftTree& grown, int drafts, int row, int new_row, DraftTree& laid) {
  for (int child = row + 1; child <= drafts; ++child) {
    if (grown.shape.parent(child) != row) continue;
    const int new_child = add_row(laid, {grown.tokens[child], new_row, grown.chances[child]});
    add_children(grown, drafts, child, new_child, laid);
  }
}

}  // namespace

DraftTree::Path DraftTree::path_to(int row) const {
  Path path;
  for (; row > 0; row = shape.parent(row)) path.push_back(tokens[row]);
  std::ranges::reverse(path);
  return path;
}

DraftTree grow_tree(const Forecast& forecast, const TreeLimits& limits) {
  constexpr float kTaken = -1;
  DraftTree tree;
  Few<Bud, kMaxTreeRows*(kMaxGuesses + 1)> buds;
  // Adds the buds of the newest row, and returns the first of them.
  const auto sprout = [&] {
    Bud* first = buds.end();
    const int row = tree.rows - 1;
    if (tree.drafts() >= limits.drafts || tree.shape.depth(row) >= limits.depth) return first;
    const DraftTree::Path path = tree.path_to(row);
    for (const Follower& follower : forecast.after(path)) {
      if (!may_follow(limits, path, follower.token)) continue;
      buds.push_back({follower.token, row, tree.chances[row] * follower.chance});
    }
    return first;
  };
  const auto take = [&](Bud* bud) {
    add_row(tree, *bud);
    bud->chance = kTaken;
    return sprout();
  };

  for (Bud* next = sprout(); next != buds.end() && tree.drafts() < limits.chain;) next = take(next);
  const int most = std::min(limits.drafts, tree.drafts() + limits.likeliest);
  while (tree.drafts() < most && !buds.empty()) {
    Bud* best = std::ranges::max_element(buds, {}, &Bud::chance);
    if (best->chance < limits.least_chance) break;
    take(best);
  }
  return tree;
}

DraftTree lay_out(const DraftTree& grown, int drafts) {
  DraftTree laid;
  add_children(grown, drafts, 0, 0, laid);
  return laid;
}

}  // namespace lockstep
