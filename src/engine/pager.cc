#include "engine/pager.h"

#include <algorithm>
#include <new>
#include <ranges>

#include "base/error.h"
#include "base/units.h"

namespace lockstep {
namespace {

int pages_needed(const Sequence& sequence, int reach = 0) {
  return divide_up(std::max(sequence.prompt_size(), sequence.position + 1) + reach, kPageTokens);
}

int pages_missing(const Sequence& sequence) {
  return pages_needed(sequence) - static_cast<int>(sequence.pages.size());
}

// A prompt's pages are taken before it is read, and until then there is nothing to copy.
bool last_page_written(const Sequence& sequence) {
  return (std::ssize(sequence.pages) - 1) * kPageTokens < sequence.position;
}

std::unique_ptr<std::byte[]> reserve_untouched(size_t bytes) {
  try {
    return std::make_unique_for_overwrite<std::byte[]>(bytes);
  } catch (const std::bad_alloc&) {
    fail("cannot reserve {} of host memory for swapped pages; lower --swap-memory",
         format_bytes(bytes));
  }
}

}  // namespace

Pager::Pager(const MemoryPlan& plan, KvCache& cache)
    : cache_(cache),
      pool_(plan.capacity.pages),
      swap_(plan.swap_pages),
      page_bytes_(plan.kv_bytes / plan.capacity.pages),
      swap_area_(reserve_untouched(plan.swap_bytes)) {}

void Pager::provide(std::span<Sequence> running) {
  for (Sequence& sequence : running) {
    if (pages_missing(sequence) >= 0) continue;
    pool_.give_back(sequence.pages.back());
    sequence.pages.pop_back();
  }
  bool older_stalled = false;
  for (size_t i = 0; i < running.size(); ++i) {
    running[i].stalled = pages_missing(running[i]) > 0 && (older_stalled || !supply(running, i));
    older_stalled = older_stalled || running[i].stalled;
  }
}

bool Pager::has_room(const Sequence& newcomer, std::span<const Sequence> running) const {
  if (std::ranges::any_of(running, &Sequence::stalled)) return false;
  const auto growing = std::ranges::count_if(
      running, [](const Sequence& each) { return each.pages_held() < each.most_pages; });
  const int needed = pages_needed(newcomer);
  return needed + growing <= pool_.available() && needed <= allowance_after(running);
}

void Pager::lend(std::span<Sequence> running, int reach) {
  for (size_t i = 0; i < running.size() && !running[i].stalled && !pool_.empty(); ++i) {
    Sequence& sequence = running[i];
    if (pages_needed(sequence, reach) > sequence.pages_held() &&
        allowance_after(running.first(i)) > 0) {
      sequence.pages.push_back(pool_.take());
    }
  }
}

void Pager::make_writable(const Step& step) {
  for (const Lane& lane : step.lanes) {
    for (const int32_t page : lane.pages.subspan(lane.position / kPageTokens)) {
      pool_.await_reader(page);
    }
  }
}

void Pager::release(Sequence& sequence) {
  for (const int32_t page : sequence.pages) pool_.give_back(page);
  for (const int32_t page : sequence.swapped) swap_.give_back(page);
  sequence.pages.clear();
  sequence.swapped.clear();
}

// The new pages that the first rule allows a sequence which is younger than just these.
int Pager::allowance_after(std::span<const Sequence> older) const {
  int room = pool_.available() + swap_.available();
  int allowance = room;
  for (const Sequence& sequence : older) {
    room += sequence.pages_held();
    allowance = std::min(allowance, room - sequence.most_pages);
  }
  return allowance;
}

bool Pager::supply(std::span<Sequence> running, size_t index) {
  Sequence& sequence = running[index];
  const int fresh = pages_needed(sequence) - sequence.pages_held();
  if (fresh > allowance_after(running.first(index))) return false;
  if (pages_missing(sequence) > pool_.available()) {
    // If there is a victim, then by the second rule one new page is all that is missing.
    const auto youngest_first = running.subspan(index + 1) | std::views::reverse;
    const auto victim = std::ranges::find_if(
        youngest_first, [](const Sequence& each) { return !each.pages.empty(); });
    if (victim == youngest_first.end()) return false;
    swap_out(*victim);
  }
  fill(sequence);
  return true;
}

void Pager::swap_out(Sequence& sequence) {
  sequence.swapped.push_back(swap_.take());
  if (last_page_written(sequence)) {
    cache_.save_page(sequence.pages.back(), bytes_of(sequence.swapped.back()));
  }
  pool_.give_back(sequence.pages.back());
  sequence.pages.pop_back();
  ++total_swapped_out_;
}

void Pager::fill(Sequence& sequence) {
  while (pages_missing(sequence) > 0) {
    sequence.pages.push_back(pool_.take(pages_missing(sequence)));
    if (sequence.swapped.empty()) continue;
    if (last_page_written(sequence)) {
      pool_.await_reader(sequence.pages.back());
      cache_.restore_page(sequence.pages.back(), bytes_of(sequence.swapped.back()));
    }
    swap_.give_back(sequence.swapped.back());
    sequence.swapped.pop_back();
  }
}

void Pager::fill_beside(Sequence& sequence, int others) {
  const int missing = pages_missing(sequence);
  const int left = missing > pool_.free() ? std::min(others, pool_.available() - missing) : 0;
  std::vector<int32_t> first(left);
  for (int i = 0; i < left; ++i) first[i] = pool_.take(missing + left - i);
  fill(sequence);
  for (const int32_t page : first | std::views::reverse) pool_.give_back(page);
}

std::span<std::byte> Pager::bytes_of(int32_t swap_page) const {
  return {swap_area_.get() + swap_page * page_bytes_, page_bytes_};
}

}  // namespace lockstep
