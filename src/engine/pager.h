// Shares the pool of KV pages among the running sequences, and the swap area behind it.
//
// A sequence gets its prompt's pages when it is admitted, and its reply's one by one. Two rules
// hold between any two calls:
//
//   1. For each sequence, the pages of all younger ones, wherever they lie, leave room in the pool
//      and the swap area together for the most that it can come to hold.
//   2. While a sequence has a page swapped out, no younger one has a page in the pool.
//
// The pool holds a whole context. So by the first rule the oldest can always have its next page,
// at worst by swapping out one of the youngest's; and by the second, its own can always come back
// without another's leaving. It never waits, and each sequence in turn becomes the oldest.
//
// A page leaves only to make room for a new one, never for one that comes back, so there can be no
// more swaps than pages of replies.
//
// Drafts live on loans: a free page, under the same rules, which goes back after the step unless
// the sequence has grown into it. So they make no sequence wait or swap.
//
// A page that sequences share counts for each of them, so sharing leaves all of this as it is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "engine/memory_plan.h"
#include "engine/page_pool.h"
#include "engine/pool.h"
#include "engine/sequence.h"
#include "ops/kv_cache.h"

namespace lockstep {

// `running` is always every sequence that holds pages, oldest first.
class Pager {
 public:
  // The cache must outlive this.
  Pager(const MemoryPlan& plan, KvCache& cache);

  // Gives each sequence the pages that its next rows need, or marks it as stalled. None that is
  // younger than a stalled one gets a page.
  void provide(std::span<Sequence> running);
  // After provide(): whether a newcomer can have its prompt's pages. Not if a sequence is stalled,
  // or that would not leave a free page for each that can still grow.
  bool has_room(const Sequence& newcomer, std::span<const Sequence> running) const;
  // Gives a sequence the pages that it lacks. There must be room.
  void fill(Sequence& sequence);
  // The same for a newcomer. If the prefix cache must give up pages for it, the first to be ready
  // are left for the others, which would else wait for the last.
  void fill_beside(Sequence& sequence, int others);
  // After the newcomers: lends a page to each sequence whose own do not cover `reach` more
  // positions, where there is one to spare. provide() takes the loans back.
  void lend(std::span<Sequence> running, int reach);
  // Waits until the prefix cache has copied what lay in the pages that the step writes.
  void make_writable(const Step& step);
  void release(Sequence& sequence);

  PagePool& pool() { return pool_; }
  int pages_used() const { return pool_.lent(); }
  int pages_swapped() const { return swap_.lent(); }
  uint64_t total_swapped_out() const { return total_swapped_out_; }

 private:
  int allowance_after(std::span<const Sequence> older) const;
  bool supply(std::span<Sequence> running, size_t index);
  void swap_out(Sequence& sequence);
  std::span<std::byte> bytes_of(int32_t swap_page) const;

  KvCache& cache_;
  PagePool pool_;
  Pool swap_;
  size_t page_bytes_;
  std::unique_ptr<std::byte[]> swap_area_;  // takes no memory until it is written
  uint64_t total_swapped_out_ = 0;
};

}  // namespace lockstep
