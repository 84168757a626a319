#include "engine/cache/tree.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace lockstep::cache {
namespace {

// About a million tokens, in 8 MB.
constexpr size_t kEmptyNodesKept = 16384;

std::span<const Token> edge_at(std::span<const Token> prompt, int position) {
  return prompt.subspan(position, std::min<size_t>(kEdgeTokens, prompt.size() - position));
}

// In their order, an edge's nearest lies next to where it would stand.
int most_in_common(const Node& node, std::span<const Token> edge) {
  const auto common = [&](auto child) {
    return static_cast<int>(std::ranges::mismatch(edge, child->first).in1 - edge.begin());
  };
  const auto next = node.children.lower_bound(edge);
  return std::max({node.parent != nullptr ? 1 : 0, next != node.children.end() ? common(next) : 0,
                   next != node.children.begin() ? common(std::prev(next)) : 0});
}

bool holds_nothing(const Node& node) {
  return node.claims == 0 && std::ranges::none_of(node.parts, &Copies::any);
}

}  // namespace

bool ByTokens::operator()(std::span<const Token> one, std::span<const Token> other) const {
  return std::ranges::lexicographical_compare(one, other);
}

Path path_to(Node& node) {
  Path path(node.end / kPageTokens);
  Node* next = &node;
  for (auto place = path.rbegin(); place != path.rend(); ++place) {
    *place = std::exchange(next, next->parent);
  }
  return path;
}

Match Tree::find(const Key& scope, std::span<const Token> prompt) const {
  Match match;
  const auto root = roots_.find(scope);
  if (root == roots_.end()) return match;
  for (const Node* node = root->second;; node = match.path.back()) {
    const std::span<const Token> edge = edge_at(prompt, node->end);
    const auto child = node->children.find(edge);
    if (edge.size() < kEdgeTokens || child == node->children.end()) {
      match.tokens = node->end + most_in_common(*node, edge);
      return match;
    }
    match.path.push_back(child->second);
  }
}

Path Tree::insert(const Key& scope, std::span<const Token> prompt, int64_t stamp) {
  Path path;
  Node* node = &root(scope);
  node->stamp = stamp;
  while (true) {
    node = &child(*node, edge_at(prompt, node->end));
    node->stamp = stamp;
    if (node->tokens.size() < kEdgeTokens) return path;
    path.push_back(node);
  }
}

Node& Tree::root(const Key& scope) {
  Node*& root = roots_[scope];
  if (root == nullptr) {
    root = &nodes_.emplace_back();
    root->key = scope;
  }
  return *root;
}

Node& Tree::child(Node& parent, std::span<const Token> tokens) {
  if (const auto found = parent.children.find(tokens); found != parent.children.end()) {
    return *found->second;
  }
  Node& node = nodes_.emplace_back();
  node.parent = &parent;
  node.tokens.assign(tokens.begin(), tokens.end());
  node.end = parent.end + kPageTokens;
  node.key = key_after(parent.key, tokens);
  parent.children.emplace(node.tokens, &node);
  return node;
}

void Tree::prune() {
  if (nodes_.size() < prune_at_) return;
  std::vector<int64_t> stamps;
  for (const Node& node : nodes_) {
    if (holds_nothing(node)) stamps.push_back(node.stamp);
  }
  if (stamps.size() > kEmptyNodesKept) {
    const auto newest_to_go = stamps.end() - kEmptyNodesKept - 1;
    std::ranges::nth_element(stamps, newest_to_go);
    for (auto place = nodes_.end(); place != nodes_.begin();) {
      const Node& node = *--place;
      if (!node.children.empty() || !holds_nothing(node) || node.stamp > *newest_to_go) continue;
      if (node.parent != nullptr) {
        node.parent->children.erase(node.tokens);
      } else {
        roots_.erase(node.key);
      }
      place = nodes_.erase(place);
    }
  }
  prune_at_ = nodes_.size() + kEmptyNodesKept;
}

}  // namespace lockstep::cache
