#include "grammar/parts.h"

#include <algorithm>
#include <queue>
#include <unordered_map>
#include <utility>

namespace lockstep::grammar {
namespace {

using Kind = Part::Kind;

constexpr int kNone = -1;

using Parents = std::vector<std::vector<int>>;

// A copy of some parts and of all that they reach: first those, in their order, and then the rest.
Grammar extract(const Grammar& draft, int root, std::vector<int> order) {
  std::unordered_map<int, int> places;
  for (const int index : order) places.emplace(index, places.size());
  Grammar copy;
  copy.root = places.at(root);
  for (size_t next = 0; next < order.size(); ++next) {
    const Part& old = draft.parts[order[next]];
    Part& part = copy.parts.emplace_back(old);
    if (old.kind == Kind::kLiteral) {
      part.begin = copy.text.size();
      copy.text.append(draft.text, old.begin, old.end - old.begin);
    } else if (old.kind == Kind::kMachine) {
      part.begin = copy.machines.size();
      copy.machines.push_back(draft.machines[old.begin]);
    } else {
      part.begin = copy.links.size();
      for (const int child : draft.children(old)) {
        const auto [place, is_new] = places.try_emplace(child, order.size());
        if (is_new) order.push_back(child);
        copy.links.push_back(place->second);
      }
    }
    part.end = part.begin + (old.end - old.begin);
  }
  return copy;
}

// Each part's height over the strings that `admits` lets leaves have, or kNone if it has no string.
// Parts are settled lowest first, so a choice takes the first of its options to be settled.
template <class Admits>
std::vector<int> heights(const Grammar& draft, const Parents& parents, Admits admits) {
  using Entry = std::pair<int, int>;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> queue;
  for (int index = 0; index < std::ssize(draft.parts); ++index) {
    const Part& part = draft.parts[index];
    if (part.is_leaf() ? admits(part) : part.kind == Kind::kRepeat && part.least == 0) {
      queue.emplace(0, index);
    }
  }
  std::vector<int> result(draft.parts.size(), kNone);
  while (!queue.empty()) {
    const auto [height, index] = queue.top();
    queue.pop();
    if (result[index] != kNone) continue;
    result[index] = height;
    for (const int parent : parents[index]) {
      if (result[parent] != kNone) continue;
      const Part& part = draft.parts[parent];
      if (part.kind != Kind::kPair) {
        queue.emplace(height + (part.kind == Kind::kRepeat), parent);
        continue;
      }
      const int head = result[draft.links[part.begin]];
      const int tail = result[draft.links[part.begin + 1]];
      if (head != kNone && tail != kNone) queue.emplace(std::max(head + 1, tail), parent);
    }
  }
  return result;
}

// Drops the links to parts that accept nothing, and marks the others.
void prune(Grammar& draft) {
  Parents parents(draft.parts.size());
  for (int index = 0; index < std::ssize(draft.parts); ++index) {
    for (const int child : draft.children(draft.parts[index])) parents[child].push_back(index);
  }
  const std::vector<int> height = heights(draft, parents, [&](const Part& leaf) {
    return leaf.kind == Kind::kLiteral || !draft.machine(leaf).empty();
  });
  const std::vector<int> empty_height = heights(draft, parents, [&](const Part& leaf) {
    if (leaf.kind == Kind::kLiteral) return leaf.begin == leaf.end;
    return !draft.machine(leaf).empty() && draft.machine(leaf).accepts({});
  });
  for (int index = 0; index < std::ssize(draft.parts); ++index) {
    Part& part = draft.parts[index];
    part.height = height[index];
    part.nullable = empty_height[index] != kNone;
    if (part.is_leaf()) continue;
    const auto links = draft.links.begin();
    part.end = std::remove_if(links + part.begin, links + part.end,
                              [&](int child) { return height[child] == kNone; }) -
               links;
    if (part.kind == Kind::kRepeat && part.begin == part.end) part.most = 0;
  }
}

// All parts, each before those that can begin it.
std::vector<int> in_order(const Grammar& draft) {
  const auto beginners = [&](int index) {
    const Part& part = draft.parts[index];
    const std::span<const int> children = draft.children(part);
    const bool head_only = part.kind == Kind::kPair && !draft.parts[children[0]].nullable;
    return head_only ? children.first(1) : children;
  };
  std::vector<int> waiting(draft.parts.size());
  for (int index = 0; index < std::ssize(draft.parts); ++index) {
    for (const int child : beginners(index)) {
      if (draft.parts[index].kind == Kind::kRepeat && draft.parts[child].nullable) {
        fail("a grammar repeats a part that may be empty");
      }
      ++waiting[child];
    }
  }
  std::vector<int> order;
  for (int index = 0; index < std::ssize(draft.parts); ++index) {
    if (waiting[index] == 0) order.push_back(index);
  }
  for (size_t next = 0; next < order.size(); ++next) {
    for (const int child : beginners(order[next])) {
      if (--waiting[child] == 0) order.push_back(child);
    }
  }
  if (order.size() < draft.parts.size()) fail("a rule of a grammar recurs before its first byte");
  return order;
}

}  // namespace

std::shared_ptr<const Grammar> finished(const Grammar& draft, int root) {
  Grammar grammar = extract(draft, root, {root});
  prune(grammar);
  if (grammar.parts[grammar.root].height == kNone) return nullptr;
  grammar = extract(grammar, grammar.root, {grammar.root});
  return std::make_shared<const Grammar>(extract(grammar, grammar.root, in_order(grammar)));
}

size_t bytes_held(const Grammar& grammar) {
  size_t bytes = sizeof(grammar) + grammar.parts.capacity() * sizeof(Part) +
                 grammar.links.capacity() * sizeof(int) + grammar.text.capacity();
  for (const auto& machine : grammar.machines) bytes += machine->bytes_held();
  return bytes;
}

}  // namespace lockstep::grammar
