#include "engine/cache/ranking.h"

#include <limits>
#include <ranges>

namespace lockstep::cache {
namespace {

bool is_checkpoint(Node& node) { return node.reachable && node.state().any(); }

int64_t saving(const Node& node) {
  if (node.credit > 0 || node.after == 0) {
    return int64_t{node.end - node.shared} * std::max(node.credit, kFirstCredit);
  }
  const int64_t above = node.end - node.before;
  const int64_t below = node.after - node.end;
  return above * below / (above + below);
}

}  // namespace

void rank(Tree& tree, const Node* favourite) {
  for (Node& node : tree.nodes()) {
    Node* parent = node.parent;
    node.reachable = parent == nullptr || (parent->reachable && node.page().any());
    node.after = 0;
    node.page().rank = node.state().rank = kUseless;
    if (parent == nullptr) continue;
    node.before = is_checkpoint(*parent) ? parent->end : parent->before;
    node.shared = parent->stamp > node.stamp ? parent->end : parent->shared;
  }
  for (Node& node : tree.nodes() | std::views::reverse) {
    if (node.parent == nullptr) continue;
    int nearest = node.after;
    if (is_checkpoint(node)) {
      node.state().rank =
          &node == favourite ? std::numeric_limits<int64_t>::max() : node.stamp + saving(node);
      node.page().rank = std::max(node.page().rank, node.state().rank);
      nearest = node.end;
    }
    Node& parent = *node.parent;
    parent.page().rank = std::max(parent.page().rank, node.page().rank);
    if (nearest > 0 && (parent.after == 0 || nearest < parent.after)) parent.after = nearest;
  }
}

}  // namespace lockstep::cache
