#include "engine/cache/tiers.h"

#include <algorithm>
#include <ranges>

namespace lockstep::cache {
namespace {

// A shortage frees this share of the pool beyond what is missing, up to so many pages. That saves
// surveys, which walk the whole tree, and the next prompt starts in pages whose copies are done.
constexpr int kSpareShare = 6;
constexpr int kMostSparePages = 128;
// What two steps of a long prompt take, or several turns. Emptying one takes longer than a turn.
constexpr int kSpareCells = 6;

Bytes allocate(size_t bytes) { return std::make_unique_for_overwrite<std::byte[]>(bytes); }

}  // namespace

Tiers::Tiers(const MemoryPlan& plan, Tree& tree, PagePool& pool, Round& round)
    : plan_(plan.cache),
      sizes_{plan.kv_bytes / plan.capacity.pages, plan.cache.checkpoint_bytes},
      tree_(tree),
      pool_(pool),
      round_(round),
      store_(round.make_store(plan.cache.bytes())),
      regions_(plan.capacity.slots) {
  for (int slot = 0; slot < plan.capacity.slots; ++slot) round.list_regions(slot, regions_[slot]);
  for (int32_t index = 0; index < plan_.cells; ++index) free_cells_.push_back({index, {}});
  pool.on_shortage([this](int count) { free_pages(count + spare_pages()); });
}

size_t Tiers::device_bytes() const {
  return pool_.idle() * sizes_[kPage] + (plan_.cells - free_cells_.size()) * sizes_[kState];
}

int Tiers::ready_cells() const {
  const auto busy = std::ranges::find_if_not(free_cells_, is_over, &FreeCell::reader);
  return static_cast<int>(busy - free_cells_.begin());
}

int32_t Tiers::lend_cell() {
  settle(free_cells_.front().reader);
  const int32_t index = free_cells_.front().index;
  free_cells_.pop_front();
  return index;
}

void Tiers::keep(std::span<Node* const> path, std::span<int32_t> pages, int slot,
                 std::optional<int32_t> lent) {
  for (size_t i = 0; i < path.size(); ++i) {
    Copies& page = path[i]->page();
    if (!page.on_device()) {
      drop_from_host({path[i], kPage});
      pool_.keep(page.device = pages[i]);
    } else if (page.device != pages[i]) {
      pool_.give_back(pages[i]);
      pool_.share(pages[i] = page.device);
    }
  }
  Node& node = *path.back();
  node.had_state = true;
  if (node.state().in_memory()) {
    if (lent) take_back(*lent);
    return;
  }
  if (lent) {
    node.state().device = *lent;
  } else {
    node.state().incoming = true;
    try {
      keep_state(node, slot);
    } catch (...) {
      node.state().incoming = false;
      throw;
    }
    node.state().incoming = false;
  }
  if (free_cells_.empty()) free_cell();  // for the next one
}

void Tiers::keep_state(Node& node, int slot) {
  const Item item{&node, kState};
  if (free_cells_.empty()) {
    const std::optional<Item> worst = worst_in_cells();
    if (free_cells_.empty() && worst && *worst < item) demote(*worst);
  }
  if (!free_cells_.empty()) {
    const int32_t index = lend_cell();
    save_slot(slot, cell(index).data());
    node.state().device = index;
  } else if (Bytes bytes = host_room(item)) {
    save_slot(slot, bytes.get());
    node.state().host = std::move(bytes);
    host_used_ += sizes_[kState];
    if (host_used_ + sizes_[kState] > plan_.host_bytes) return;
    touched_ = copiers_[kState].post(
        [size = sizes_[kState]]() -> Bytes { return std::make_unique<std::byte[]>(size); });
  }
}

std::optional<Item> Tiers::worst_in_cells() {
  survey();
  const std::vector<Item> held = ranked(
      tree_, [](const Item& each) { return each.part == kState && each.copies().on_device(); });
  return held.empty() ? std::nullopt : std::optional(held.front());
}

bool Tiers::crowded() const {
  return std::ssize(free_cells_) < std::min(kSpareCells, plan_.cells / 4) && sizes_[kState] > 0 &&
         sizes_[kState] <= plan_.host_bytes;
}

bool Tiers::free_cell() {
  if (!crowded()) return false;
  const std::optional<Item> worst = worst_in_cells();
  if (!worst || !crowded()) return false;
  demote(*worst);
  return true;
}

void Tiers::share(std::span<Node* const> path, std::vector<int32_t>& pages) {
  for (Node* node : path) pool_.share(pages.emplace_back(node->page().device));
}

void Tiers::restore(Node& node, int slot, const std::byte* otherwise) {
  Copies& state = node.state();
  if (state.host) settle(state.copying);
  const std::byte* from = state.on_device() ? cell(state.device).data()
                          : state.host      ? state.host.get()
                                            : otherwise;
  for (const Region region : regions_[slot]) {
    store_->copy(region, {from, region.size()});
    from += region.size();
  }
  if (!state.in_memory()) keep_state(node, slot);
}

void Tiers::free_pages(int count, const Node* favourite) {
  survey(favourite);
  if (count <= pool_.free()) return;
  const std::vector<Item> idle = ranked(tree_, [&](const Item& each) {
    return each.part == kPage && each.copies().on_device() && pool_.is_idle(each.copies().device);
  });
  const auto leaving = std::span(idle).first(std::min<size_t>(count - pool_.free(), idle.size()));
  // The best first, since a page is of no use without those before it.
  for (const Item& item : leaving | std::views::reverse) copy_to_host(item);
  // The last one freed is the first one taken, so pages are needed in the order of their copies.
  for (const Item& item : leaving) drop_from_device(item);
}

int Tiers::spare_pages() const { return std::min(pool_.size() / kSpareShare, kMostSparePages); }

void Tiers::keep_pages_free() {
  if (pool_.free() < spare_pages() / 2 && pool_.idle() > 0) free_pages(spare_pages());
}

void Tiers::trim() {
  if (pool_.idle() > plan_.idle_pages) free_pages(pool_.free() + pool_.idle() - plan_.idle_pages);
}

void Tiers::promote(std::span<Node* const> nodes, std::span<Bytes> contents, const Node& target) {
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!contents[i]) contents[i] = drop_from_host({nodes[i], kPage});
    nodes[i]->page().incoming = true;
  }
  if (pool_.free() < std::ssize(nodes)) free_pages(static_cast<int>(nodes.size()), &target);
  for (size_t i = 0; i < nodes.size(); ++i) {
    Copies& page = nodes[i]->page();
    page.device = pool_.take_to_keep();
    page.incoming = false;
    pool_.await_reader(page.device);
    round_.restore_page(page.device, {contents[i].get(), sizes_[kPage]});
  }
}

Filling Tiers::copy_of(const Item& item) {
  Filling copy(allocate(sizes_[item.part]));
  start_copy(item, copy.bytes.get());
  copy.job = item.copies().copying;
  return copy;
}

void Tiers::survey(const Node* favourite) {
  rank(tree_, favourite);
  on_host_.reset();
  for (Node& node : tree_.nodes()) {
    for (const Part part : {kPage, kState}) {
      if (node.parts[part].rank != kUseless) continue;
      drop_from_device({&node, part});
      drop_from_host({&node, part});
    }
  }
}

void Tiers::demote(const Item& item) {
  copy_to_host(item);
  drop_from_device(item);
}

void Tiers::copy_to_host(const Item& item) {
  Bytes bytes = item.copies().host ? nullptr : host_room(item);
  if (!bytes) return;
  start_copy(item, bytes.get());
  item.copies().host = std::move(bytes);
  host_used_ += sizes_[item.part];
}

// Null if the item is worth less than what would have to go. It reuses a buffer where it can, since
// touching a new one takes longer than filling it.
Bytes Tiers::host_room(const Item& item) {
  const size_t size = sizes_[item.part];
  if (size > plan_.host_bytes) return nullptr;
  if (touched_.valid() && item.part == kState) return touched_.get();
  if (host_used_ + size + sizes_[kState] > plan_.host_bytes) touched_ = {};
  Bytes bytes;
  if (host_used_ + size > plan_.host_bytes) {
    if (!on_host_) {
      on_host_ = ranked(tree_, [](const Item& each) { return each.copies().host != nullptr; });
      std::ranges::reverse(*on_host_);
    }
    auto first = on_host_->end();
    for (size_t used = host_used_; used + size > plan_.host_bytes; used -= sizes_[first->part]) {
      if (first == on_host_->begin() || !(first[-1] < item)) return nullptr;
      --first;
    }
    for (const Item& leaving : std::span(first, on_host_->end())) {
      Bytes freed = drop_from_host(leaving);
      if (leaving.part == item.part) bytes = std::move(freed);
    }
    on_host_->erase(first, on_host_->end());
  }
  return bytes ? std::move(bytes) : allocate(size);
}

void Tiers::drop_from_device(const Item& item) {
  const int32_t place = std::exchange(item.copies().device, Copies::kNone);
  if (place == Copies::kNone) return;
  if (item.part == kPage) {
    pool_.forget(place, item.copies().copying);
  } else {
    free_cells_.push_back({place, item.copies().copying});
  }
}

Bytes Tiers::drop_from_host(const Item& item) {
  Copies& copies = item.copies();
  if (!copies.host) return nullptr;
  settle(copies.copying);
  host_used_ -= sizes_[item.part];
  return std::move(copies.host);
}

// An item's copies all run on one thread, so the last one's end is the end of them all.
void Tiers::start_copy(const Item& item, std::byte* to) {
  Copies& copies = item.copies();
  Worker& copier = copiers_[item.part];
  const std::span target(to, sizes_[item.part]);
  if (!copies.on_device()) {
    copies.copying =
        copier.post([target, from = copies.host.get(), last = copies.copying]() mutable {
          settle(last);
          std::copy_n(from, target.size(), target.data());
        });
  } else if (item.part == kPage) {
    copies.copying =
        copier.post([this, target, page = copies.device] { round_.save_page(page, target); });
  } else {
    copies.copying =
        copier.post([this, target, from = cell(copies.device)] { store_->copy(target, from); });
  }
}

std::span<std::byte> Tiers::cell(int32_t index) const {
  return store_->region().subspan(index * sizes_[kState], sizes_[kState]);
}

void Tiers::save_slot(int slot, std::byte* to) {
  for (const Region region : regions_[slot]) {
    store_->copy({to, region.size()}, region);
    to += region.size();
  }
}

}  // namespace lockstep::cache
