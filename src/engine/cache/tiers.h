// The cache's memory, on the device and on the host. What the device gives up goes to the host if
// it outranks enough of what lies there.
//
// Copies out of the device take as long as many steps, so they run beside them, on other threads.
// The books show a copy as done at once: whoever next needs its source or its result waits for it.
#pragma once

#include <cstddef>
#include <deque>
#include <future>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/worker.h"
#include "engine/cache/ranking.h"
#include "engine/memory_plan.h"
#include "engine/page_pool.h"
#include "engine/round.h"

namespace lockstep::cache {

class Tiers {
 public:
  // All of them must outlive this.
  Tiers(const MemoryPlan& plan, Tree& tree, PagePool& pool, Round& round);

  size_t size_of(Part part) const { return sizes_[part]; }
  size_t device_bytes() const;
  size_t host_bytes() const { return host_used_; }

  // How many cells can be lent without a wait.
  int ready_cells() const;
  // A cell for a step to fill, which keep() or take_back() must get next.
  int32_t lend_cell();
  void take_back(int32_t cell) { free_cells_.push_front({cell, {}}); }
  Snapshot snapshot(int slot, int rows, int32_t into) const {
    return {rows, regions_[slot], cell(into).data()};
  }

  // Keeps what a sequence has read, up to the last node of `path`: the state there is in a lent
  // cell, or else in the slot. Where the cache has a page already, the sequence gets that in place
  // of its own.
  void keep(std::span<Node* const> path, std::span<int32_t> pages, int slot,
            std::optional<int32_t> lent);
  // Appends the pages of these nodes, which are on the device, to a sequence's.
  void share(std::span<Node* const> path, std::vector<int32_t>& pages);
  // Gives a slot a checkpoint: the one in memory, or else these bytes, which it then keeps.
  void restore(Node& node, int slot, const std::byte* otherwise);

  // Frees idle pages ahead of need, if a prompt has taken most of the spare ones.
  void keep_pages_free();
  // Keeps the idle pages within their budget.
  void trim();
  // Brings pages to the device, each from the host or else from its contents. What they displace
  // may take their place on the host, and is nothing that `target` needs.
  void promote(std::span<Node* const> nodes, std::span<Bytes> contents, const Node& target);

  // Few cells are free, and there is a host to take a checkpoint.
  bool crowded() const;
  // False if there was no need, or no checkpoint to move.
  bool free_cell();

  // Of something in memory.
  Filling copy_of(const Item& item);
  // Ranks the tree, and drops from memory what is useless.
  void survey(const Node* favourite = nullptr);

 private:
  struct FreeCell {
    int32_t index;
    Pending reader;
  };

  // Frees pages of the pool until so many are free, those that `favourite` needs last.
  void free_pages(int count, const Node* favourite = nullptr);
  int spare_pages() const;
  std::optional<Item> worst_in_cells();
  void keep_state(Node& node, int slot);
  void demote(const Item& item);
  void copy_to_host(const Item& item);
  Bytes host_room(const Item& item);
  void drop_from_device(const Item& item);
  Bytes drop_from_host(const Item& item);
  void start_copy(const Item& item, std::byte* to);
  std::span<std::byte> cell(int32_t index) const;
  void save_slot(int slot, std::byte* to);

  CachePlan plan_;
  std::array<size_t, kParts> sizes_;
  Tree& tree_;
  PagePool& pool_;
  Round& round_;
  std::unique_ptr<Store> store_;
  std::deque<FreeCell> free_cells_;  // the first freed first
  size_t host_used_ = 0;
  // For the next checkpoint that goes straight to the host, while the budget has room for it.
  std::future<Bytes> touched_;
  std::optional<std::vector<Item>> on_host_;  // as of the last survey, the first to go last
  std::vector<std::vector<Region>> regions_;  // for each slot
  std::array<Worker, kParts> copiers_;        // so that no page waits behind a checkpoint
};

}  // namespace lockstep::cache
