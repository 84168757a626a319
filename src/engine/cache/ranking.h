// What the cache gives up first: the lowest rank.
//
// Time is counted in the prompt tokens that the engine reads. A checkpoint's rank is the time of
// its last use plus the tokens that it stands to save, so it outlives newer entries until the
// traffic since has cost about as much as its own loss would.
//
//   - One where a next request is expected saves its whole branch, from where that leaves any
//     branch that was used later. It counts several times if its conversation has come back before.
//   - Any other serves only an edit, and is worth less the nearer its neighbours lie. So a long
//     prompt's checkpoints thin out evenly.
//
// A page has the rank of the best checkpoint that needs it. Of equal ranks the deeper goes first.
#pragma once

#include <algorithm>
#include <cstdint>
#include <tuple>
#include <vector>

#include "engine/cache/tree.h"

namespace lockstep::cache {

// Values of Node::credit.
inline constexpr int kFirstCredit = 1;
inline constexpr int kReturningCredit = 4;

// Of a page that no checkpoint needs, and of a checkpoint that lacks a page.
inline constexpr int64_t kUseless = -1;

// Sets the rank of every page and checkpoint. That of `favourite`, if any, is the highest.
void rank(Tree& tree, const Node* favourite = nullptr);

struct Item {
  Node* node = nullptr;
  Part part = kPage;

  Copies& copies() const { return node->parts[part]; }
  // Whether this one goes first.
  bool operator<(const Item& other) const {
    return std::tuple(copies().rank, -node->end, -part) <
           std::tuple(other.copies().rank, -other.node->end, -other.part);
  }
};

// Those that pass a test, in the order in which they go.
std::vector<Item> ranked(Tree& tree, const auto& wanted) {
  std::vector<Item> items;
  for (Node& node : tree.nodes()) {
    for (const Part part : {kPage, kState}) {
      if (wanted(Item{&node, part})) items.push_back({&node, part});
    }
  }
  std::sort(items.begin(), items.end());
  return items;
}

}  // namespace lockstep::cache
