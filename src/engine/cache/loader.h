#pragma once

#include <span>

#include "engine/cache/archive.h"
#include "engine/cache/tiers.h"
#include "engine/request.h"

namespace lockstep::cache {

// Brings what a hit needs to the device, a part at a time, so that other lanes go on meanwhile. It
// holds nothing of the tree, so the hit may change or be given up between two calls.
class Loader {
 public:
  // `archive` may be null. They must outlive this.
  Loader(Tiers& tiers, Archive* archive, int pool_pages);

  // For the checkpoint at the end of a path. True once restore() may follow. The pool must be able
  // to hold the path. With `idle` it waits a little for the disk.
  bool advance(std::span<Node* const> path, bool idle);
  // Says which was the slowest tier that served.
  CacheTier restore(Node& node, int slot);

 private:
  void start(const Node& target);
  bool load_state(Node& node, bool idle);
  bool load_pages(std::span<Node* const> path, bool idle);

  Tiers& tiers_;
  Archive* archive_;
  size_t slice_pages_;
  Key target_{};
  CacheTier slowest_ = CacheTier::kDevice;
  Bytes state_;  // from the disk
};

}  // namespace lockstep::cache
