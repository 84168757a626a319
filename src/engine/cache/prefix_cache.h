// Lets a sequence start from a checkpoint of an earlier prompt, and keeps checkpoints of its own.
//
// It holds only what reading a prompt gives, so a hit has the bits of a cold run. A reply's rows
// may have another arithmetic; so once the engine is idle, a reply is read again as a prompt.
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "engine/cache/loader.h"
#include "engine/sequence.h"
#include "engine/stats.h"

namespace lockstep::cache {

class PrefixCache {
 public:
  // The pool and the round must outlive this.
  PrefixCache(const MemoryPlan& plan, const CacheOptions& options, PagePool& pool, Round& round);

  enum class Readiness {
    kReady,      // start() must come next
    kFollowing,  // a running sequence is reading what it needs; others may pass it
    kLoading,    // its hit is on the way to the device; others wait behind it
  };

  // For a sequence that the pager has room for.
  Readiness prepare(const Sequence& newcomer, std::span<Sequence> running);
  // Moves a sequence that has its slot past what it need not read, and gives it those pages.
  CacheReport start(Sequence& sequence);

  // Before a step is scheduled: says where each prompt's chunk must end. It may run past a
  // checkpoint for which a cell is ready.
  void aim(std::span<Sequence> running);
  // And after: gives the chunks their snapshots.
  void attach(Step& step);
  // Beside a step that reads a prompt, unless a hit is on its way.
  void keep_pages_free() { tiers_.keep_pages_free(); }
  // After a step has read so many more tokens of its prompt.
  void note_chunk(Sequence& sequence, int rows);
  // Before its pages and slot go back. With `intact`, the slot holds the state at its position.
  void finish(Sequence& sequence, bool intact);
  // After they have.
  void trim() { tiers_.trim(); }

  // A reply to read again, as a request for no tokens.
  bool has_rereads() const { return !rereads_.empty(); }
  Request take_reread();

  bool has_writes() const { return archive_ && archive_->has_offers(); }
  void write_some(bool idle);

  // Moves a checkpoint to the host while there is time, so that the next need not wait for that.
  bool untidy() const { return tiers_.crowded(); }
  void tidy() { tiers_.free_cell(); }

  CacheStats stats() const;

 private:
  // What belongs to the sequence in a slot.
  struct Visit {
    Path path;
    std::vector<int> anchors;
    std::vector<int> stops;  // that lie ahead, ascending
    int credit = 0;
    // Of the step at hand, for the first stops.
    size_t passable = 0;
    std::vector<Snapshot> snapshots;
    std::vector<int32_t> cells;  // that they fill
  };

  struct Reread {
    Request request;
    int prompt_size = 0;  // without the reply
    int credit = 0;
  };

  bool follow(std::span<Sequence> running);
  void note_request(const Request& request, const CacheReport& report, Visit& visit);
  void checkpoint(Sequence& sequence, int position, std::optional<int32_t> cell);
  void end_if_reread(Sequence& sequence) const;
  void stamp(const Path& path);
  void queue_reread(const Sequence& sequence);

  Tree tree_;
  Tiers tiers_;
  std::optional<Archive> archive_;
  Loader loader_;
  int step_rows_;
  std::vector<Visit> visits_;
  std::deque<Reread> rereads_;  // the newest last
  Reread taken_;                // without its request
  int64_t clock_ = 0;
  CacheStats totals_;

  // Of the last prepare().
  Match match_;
  size_t hit_ = 0;  // pages
};

}  // namespace lockstep::cache
