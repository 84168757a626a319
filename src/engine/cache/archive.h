// The cache's disk tier. It gets a copy of each checkpoint where a next request is expected, with
// the pages before it, so that a conversation survives a restart.
#pragma once

#include <deque>
#include <future>
#include <map>
#include <optional>

#include "engine/cache/disk.h"
#include "engine/cache/tiers.h"
#include "engine/options.h"

namespace lockstep::cache {

class Archive {
 public:
  // Enters what the folder holds in the tree. The tree and the tiers must outlive this.
  Archive(const CacheOptions& options, Tree& tree, Tiers& tiers);

  size_t bytes() const { return used_; }
  // Later than the stamps that it gave out.
  int64_t first_stamp() const { return first_stamp_; }

  // The node's checkpoint is to be written, if it is still an anchor when its turn comes.
  void offer(Node& node);
  bool has_offers() const { return !offers_.empty(); }
  // Hands some entries to the disk's thread. With `idle` it waits a little if that is behind.
  void write_some(bool idle);

  // Starts to read an entry, unless that has begun.
  void request(const Item& item);
  bool arrived(const Item& item, bool wait);
  // What has arrived. Null if the file was no good, which is then forgotten.
  Bytes take(const Item& item);
  void forget_requests() { reads_.clear(); }
  // Removes its file, if it has one.
  void erase(const Item& item);

 private:
  void enter_found();
  bool make_room(Node& node);
  void note_deletions(Node& node);
  void note_failures();
  void pop_offer();
  Entry entry_of(const Item& item) const;
  size_t cost_of(Part part) const { return Disk::cost(tiers_.size_of(part)); }

  Tree& tree_;
  Tiers& tiers_;
  size_t budget_;
  size_t used_ = 0;
  int64_t first_stamp_ = 0;
  Disk disk_;
  std::deque<Node*> offers_;
  bool first_has_room_ = false;
  std::map<EntryName, std::future<Bytes>> reads_;
};

}  // namespace lockstep::cache
