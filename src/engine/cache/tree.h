// The prompts that have been seen, as a tree with an edge for each page.
//
// A node stands for the page that ends at position `end`, and for the checkpoint there. Its edge
// holds the page's tokens and also the one after them: a hit then always leaves a token to read,
// and MTP's last row, which depends on that token, is never taken from another continuation. A
// prompt's remaining tokens form a shorter edge, whose node holds nothing.
#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <vector>

#include "base/worker.h"
#include "engine/cache/entry_file.h"
#include "ops/step.h"

namespace lockstep::cache {

// The last place for a checkpoint that serves whatever shares so many tokens.
constexpr int checkpoint_within(int shared) {
  return shared > 0 ? (shared - 1) / kPageTokens * kPageTokens : 0;
}

// Where a page or a checkpoint lies. Only as it moves is it both on the device and on the host.
struct Copies {
  static constexpr int32_t kNone = -1;

  int32_t device = kNone;  // a page of the pool, or a cell
  Bytes host;
  Pending copying;  // the last copy that reads or fills either of the two
  bool disk = false;
  bool incoming = false;  // it is being kept just now
  int64_t rank = 0;       // see ranking.h

  bool on_device() const { return device != kNone; }
  bool in_memory() const { return on_device() || host != nullptr; }
  bool any() const { return in_memory() || disk || incoming; }
};

struct ByTokens {
  bool operator()(std::span<const Token> one, std::span<const Token> other) const;
};

struct Node {
  Node* parent = nullptr;  // null in the root of a scope
  std::vector<Token> tokens;
  int end = 0;
  Key key{};
  std::map<std::span<const Token>, Node*, ByTokens> children;

  std::array<Copies, kParts> parts;
  bool had_state = false;  // so that a miss can be put down to eviction

  int64_t stamp = 0;  // when a request last came through; never later than its parent's
  int credit = 0;     // if that request expects the next to start here: how strongly
  int claims = 0;     // by those that point to it, so that it is not forgotten

  // The ranking's own.
  bool reachable = false;  // every page up to here is somewhere
  int before = 0;          // the nearest checkpoint above
  int after = 0;           // and below, or zero
  int shared = 0;          // where this branch leaves one that was used later

  Copies& page() { return parts[kPage]; }
  Copies& state() { return parts[kState]; }
  Entry entry(Part part, size_t bytes) const {
    return {{key, part}, parent->key, tokens, end, bytes};
  }
};

// Element i is the node of page i.
using Path = std::vector<Node*>;

Path path_to(Node& node);

struct Match {
  Path path;
  int tokens = 0;  // that the nearest prompt has in common
};

class Tree {
 public:
  Match find(const Key& scope, std::span<const Token> prompt) const;
  // Its nodes get the stamp.
  Path insert(const Key& scope, std::span<const Token> prompt, int64_t stamp);
  Node& root(const Key& scope);
  Node& child(Node& parent, std::span<const Token> tokens);

  // Parents come before their children.
  std::list<Node>& nodes() { return nodes_; }

  // Once there are many nodes that hold nothing and lead nowhere, forgets the older half.
  void prune();

 private:
  std::list<Node> nodes_;
  std::map<Key, Node*> roots_;
  size_t prune_at_ = 0;
};

}  // namespace lockstep::cache
