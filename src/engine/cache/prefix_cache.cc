#include "engine/cache/prefix_cache.h"

#include <algorithm>

#include "engine/cache/stops.h"

namespace lockstep::cache {
namespace {

// A request that arrives while a reply is read again waits for at most this many rows.
constexpr int kRereadRows = 2 * kPageTokens;

std::optional<Archive> open_archive(const CacheOptions& options, Tree& tree, Tiers& tiers) {
  if (options.folder.empty()) return std::nullopt;
  return std::optional<Archive>(std::in_place, options, tree, tiers);
}

// The pages up to the deepest checkpoint that has all of them.
size_t usable_pages(const Path& path) {
  size_t usable = 0;
  for (size_t i = 0; i < path.size() && path[i]->page().any(); ++i) {
    if (path[i]->state().any()) usable = i + 1;
  }
  return usable;
}

int deepest_checkpoint_ever(const Path& path) {
  const auto found = std::ranges::find(path.rbegin(), path.rend(), true, &Node::had_state);
  return found == path.rend() ? 0 : (*found)->end;
}

int end_of(const Path& path) { return static_cast<int>(path.size()) * kPageTokens; }
Node& node_at(const Path& path, int position) { return *path[position / kPageTokens - 1]; }

void insert_in_order(std::vector<int>& positions, int position) {
  const auto place = std::ranges::lower_bound(positions, position);
  if (place == positions.end() || *place != position) positions.insert(place, position);
}

int take_first(std::vector<int>& values) {
  const int first = values.front();
  values.erase(values.begin());
  return first;
}

}  // namespace

PrefixCache::PrefixCache(const MemoryPlan& plan, const CacheOptions& options, PagePool& pool,
                         Round& round)
    : tiers_(plan, tree_, pool, round),
      archive_(open_archive(options, tree_, tiers_)),
      loader_(tiers_, archive_ ? &*archive_ : nullptr, pool.size()),
      step_rows_(plan.capacity.rows),
      visits_(plan.capacity.slots),
      clock_(archive_ ? archive_->first_stamp() : 0) {}

PrefixCache::Readiness PrefixCache::prepare(const Sequence& newcomer, std::span<Sequence> running) {
  const Request& request = newcomer.request;
  match_ = tree_.find(key_of(request.cache.scope), request.prompt);
  hit_ = request.score_prompt ? 0 : usable_pages(match_.path);
  if (!request.score_prompt && follow(running)) return Readiness::kFollowing;
  const bool loaded =
      hit_ == 0 || loader_.advance(std::span(match_.path).first(hit_), running.empty());
  return loaded ? Readiness::kReady : Readiness::kLoading;
}

// If a running sequence has yet to reach the place where the newcomer parts from it, and that is
// past the newcomer's hit, it is told to leave a checkpoint there.
bool PrefixCache::follow(std::span<Sequence> running) {
  for (Sequence& leader : running) {
    Visit& visit = visits_[leader.slot];
    const auto parting = std::ranges::mismatch(match_.path, visit.path).in1;
    const int fork = static_cast<int>(parting - match_.path.begin()) * kPageTokens;
    if (fork <= std::max(static_cast<int>(hit_) * kPageTokens, leader.position)) continue;
    insert_in_order(visit.anchors, fork);
    insert_in_order(visit.stops, fork);
    if (leader.awaited_at <= leader.position || fork < leader.awaited_at) leader.awaited_at = fork;
    return true;
  }
  return false;
}

CacheReport PrefixCache::start(Sequence& sequence) {
  const Request& request = sequence.request;
  CacheReport report{.reused = static_cast<int>(hit_) * kPageTokens, .matched = match_.tokens};
  if (!request.score_prompt) report.evicted = deepest_checkpoint_ever(match_.path) - report.reused;

  Visit& visit = visits_[sequence.slot];
  visit.path = tree_.insert(key_of(request.cache.scope), request.prompt, ++clock_);
  if (!visit.path.empty()) ++visit.path.back()->claims;
  if (hit_ > 0) report.tier = loader_.restore(*visit.path[hit_ - 1], sequence.slot);
  tiers_.share(std::span(visit.path).first(hit_), sequence.pages);
  sequence.position = report.reused;

  visit.anchors = anchors_of(request);
  if (sequence.rereading) {
    visit.credit = taken_.credit;
    // If its prompt has not been kept, neither would the reply be.
    if (report.reused + 2 * kPageTokens < taken_.prompt_size) visit.anchors.clear();
  } else {
    note_request(request, report, visit);
  }
  for (const int position : visit.anchors) node_at(visit.path, position).credit = visit.credit;
  visit.stops = plan_stops(request, visit.anchors, sequence.position);
  visit.snapshots.reserve(visit.stops.size());
  visit.cells.reserve(visit.stops.size());
  end_if_reread(sequence);
  tree_.prune();
  return report;
}

// Its anchors replace those that it passes, and include its hit and its fork.
void PrefixCache::note_request(const Request& request, const CacheReport& report, Visit& visit) {
  for (Node* node : visit.path) node->credit = 0;
  visit.credit = 2 * report.matched >= std::ssize(request.prompt) ? kReturningCredit : kFirstCredit;
  for (const int position : {report.reused, end_of(match_.path)}) {
    if (position > 0) insert_in_order(visit.anchors, position);
  }
  // A reply that this prompt follows is in it, or else was dropped from the history.
  std::erase_if(rereads_, [&](const Reread& reread) {
    const int shared = reread.prompt_size - kPageTokens;
    return reread.request.cache.scope == request.cache.scope && shared > 0 &&
           std::ssize(request.prompt) > reread.prompt_size &&
           std::equal(request.prompt.begin(), request.prompt.begin() + shared,
                      reread.request.prompt.begin());
  });

  const auto tier = static_cast<size_t>(report.tier);
  ++(report.reused > 0 ? totals_.hits[tier] : totals_.misses);
  totals_.reused_tokens[tier] += report.reused;
  totals_.evicted_tokens += report.evicted;
}

// A chunk still ends where another sequence waits for it, and so does one of a reply that is read
// again.
void PrefixCache::aim(std::span<Sequence> running) {
  if (std::ranges::none_of(running, &Sequence::reading_prompt)) return;
  int cells = tiers_.ready_cells();
  for (Sequence& sequence : running) {
    Visit& visit = visits_[sequence.slot];
    const int reach = sequence.position + (sequence.rereading ? kRereadRows : step_rows_);
    sequence.pause_at = sequence.rereading ? reach : Sequence::kNoPause;
    visit.passable = 0;
    for (const int stop : visit.stops) {
      if (stop > reach) break;
      if (cells == 0 || sequence.rereading || stop == sequence.awaited_at) {
        sequence.pause_at = stop;
        break;
      }
      --cells;
      ++visit.passable;
    }
  }
}

void PrefixCache::attach(Step& step) {
  bool more_to_come = false;
  for (Lane& lane : step.lanes) {
    if (lane.replying) continue;
    Visit& visit = visits_[lane.slot];
    visit.snapshots.clear();
    for (const int stop : std::span(visit.stops).first(visit.passable)) {
      if (stop > lane.position + lane.rows) break;
      const int32_t cell = visit.cells.emplace_back(tiers_.lend_cell());
      visit.snapshots.push_back(tiers_.snapshot(lane.slot, stop - lane.position, cell));
    }
    lane.snapshots = visit.snapshots;
    more_to_come |= !visit.cells.empty() && visit.stops.size() > visit.cells.size();
  }
  // The next step's cells are emptied during this one.
  while (more_to_come && tiers_.free_cell()) {
  }
}

void PrefixCache::note_chunk(Sequence& sequence, int rows) {
  clock_ += rows;
  if (sequence.rereading) totals_.reread_tokens += rows;
  Visit& visit = visits_[sequence.slot];
  while (!visit.stops.empty() && visit.stops.front() <= sequence.position) {
    const int stop = take_first(visit.stops);
    checkpoint(sequence, stop,
               visit.cells.empty() ? std::nullopt : std::optional(take_first(visit.cells)));
  }
  end_if_reread(sequence);
}

void PrefixCache::checkpoint(Sequence& sequence, int position, std::optional<int32_t> cell) {
  Visit& visit = visits_[sequence.slot];
  const auto read = std::span(visit.path).first(position / kPageTokens);
  Node& node = *read.back();
  if (std::ranges::binary_search(visit.anchors, node.end)) node.credit = visit.credit;
  stamp(visit.path);
  tiers_.keep(read, sequence.pages, sequence.slot, cell);
  if (archive_ && node.credit > 0) archive_->offer(node);
}

void PrefixCache::end_if_reread(Sequence& sequence) const {
  if (sequence.rereading && visits_[sequence.slot].stops.empty()) sequence.finish = Finish::kLength;
}

void PrefixCache::stamp(const Path& path) {
  path.front()->parent->stamp = ++clock_;
  for (Node* node : path) node->stamp = clock_;
}

void PrefixCache::finish(Sequence& sequence, bool intact) {
  Visit& visit = visits_[sequence.slot];
  if (!visit.path.empty()) --visit.path.back()->claims;
  while (!visit.cells.empty()) tiers_.take_back(take_first(visit.cells));
  if (!intact) return;
  if (!sequence.reading_prompt()) return queue_reread(sequence);
  if (sequence.finish != Finish::kCancelled) return;
  if (sequence.rereading) rereads_.push_back({sequence.request, taken_.prompt_size, taken_.credit});
  if (sequence.position > 0 && sequence.position <= std::ssize(sequence.pages) * kPageTokens) {
    insert_in_order(visit.anchors, sequence.position);
    checkpoint(sequence, sequence.position, std::nullopt);
  }
}

void PrefixCache::queue_reread(const Sequence& sequence) {
  const Request& request = sequence.request;
  const int size = sequence.prompt_size() + static_cast<int>(sequence.reply.size());
  if (checkpoint_within(size) == checkpoint_within(sequence.prompt_size())) return;
  if (rereads_.size() == visits_.size()) rereads_.pop_front();
  Reread& reread = rereads_.emplace_back();
  reread.prompt_size = sequence.prompt_size();
  reread.credit = visits_[sequence.slot].credit;
  reread.request.cache.scope = request.cache.scope;
  reread.request.prompt = request.prompt;
  reread.request.prompt.insert(reread.request.prompt.end(), sequence.reply.begin(),
                               sequence.reply.end());
}

Request PrefixCache::take_reread() {
  taken_ = std::move(rereads_.back());
  rereads_.pop_back();
  return std::move(taken_.request);
}

void PrefixCache::write_some(bool idle) {
  if (archive_) archive_->write_some(idle);
}

CacheStats PrefixCache::stats() const {
  CacheStats stats = totals_;
  stats.bytes = {tiers_.device_bytes(), tiers_.host_bytes(), archive_ ? archive_->bytes() : 0};
  return stats;
}

}  // namespace lockstep::cache
