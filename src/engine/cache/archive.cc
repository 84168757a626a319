#include "engine/cache/archive.h"

#include <algorithm>
#include <set>

namespace lockstep::cache {
namespace {

constexpr size_t kMostBacklog = size_t{256} << 20;
constexpr size_t kSlice = size_t{32} << 20;
// An idle engine waits this long for the disk before it looks for requests again.
constexpr std::chrono::milliseconds kPatience{2};

// What the disk lacks of a checkpoint, in the order of writing.
std::vector<Item> unwritten(Node& node) {
  std::vector<Item> items;
  for (Node* each : path_to(node)) {
    if (!each->page().disk) items.push_back({each, kPage});
  }
  if (!node.state().disk) items.push_back({&node, kState});
  return items;
}

}  // namespace

Archive::Archive(const CacheOptions& options, Tree& tree, Tiers& tiers)
    : tree_(tree),
      tiers_(tiers),
      budget_(options.disk_bytes),
      disk_(options.folder, options.identity, options.disk_bytes) {
  enter_found();
  tiers_.survey();
  for (const Item& item : ranked(tree_, [](const Item& each) { return each.copies().disk; })) {
    if (used_ > budget_ || item.copies().rank == kUseless) erase(item);
  }
  disk_.make_room(used_);
}

// Each checkpoint counts as used when it was written, and as having cost its pages then.
void Archive::enter_found() {
  const std::vector<Entry> entries = disk_.take_found();
  std::multimap<int, const Entry*> by_end;
  for (const Entry& entry : entries) by_end.emplace(entry.end, &entry);
  std::map<Key, Node*> nodes;
  for (const auto& [end, entry] : by_end) {
    const auto known = nodes.find(entry->parent);
    Node* parent = end == kPageTokens     ? &tree_.root(entry->parent)
                   : known != nodes.end() ? known->second
                                          : nullptr;
    if (parent == nullptr || parent->end + kPageTokens != end ||
        entry->bytes != tiers_.size_of(entry->name.part)) {
      disk_.remove(entry->name);
      continue;
    }
    Node& node = tree_.child(*parent, entry->tokens);
    nodes[node.key] = &node;
    node.parts[entry->name.part].disk = true;
    used_ += cost_of(entry->name.part);
  }
  for (const Entry& entry : entries) {
    first_stamp_ += entry.name.part == kPage ? kPageTokens : 1;
    const auto known = nodes.find(entry.name.key);
    if (known == nodes.end() || !known->second->state().disk || entry.name.part != kState) continue;
    known->second->had_state = true;
    for (Node* node = known->second; node != nullptr; node = node->parent) {
      node->stamp = first_stamp_;
    }
  }
}

void Archive::offer(Node& node) {
  if (std::ranges::count(offers_, &node) > 0) return;
  ++node.claims;
  offers_.push_back(&node);
}

void Archive::write_some(bool idle) {
  note_failures();
  if (offers_.empty() || !disk_.await_backlog(kMostBacklog, idle ? kPatience : 0 * kPatience)) {
    return;
  }
  Node& node = *offers_.front();
  if (!first_has_room_ && (node.credit == 0 || !make_room(node))) return pop_offer();
  first_has_room_ = true;
  size_t copied = 0;
  for (const Item& item : unwritten(node)) {
    if (!item.copies().in_memory()) break;
    if (copied > kSlice) return;
    disk_.write(entry_of(item), tiers_.copy_of(item));
    item.copies().disk = true;
    used_ += cost_of(item.part);
    copied += cost_of(item.part);
  }
  pop_offer();
}

bool Archive::make_room(Node& node) {
  note_deletions(node);
  tiers_.survey();
  const Item wanted{&node, kState};
  if (wanted.copies().rank == kUseless) return false;
  size_t needed = 0;
  for (const Item& item : unwritten(node)) needed += cost_of(item.part);
  const std::vector<Item> held = ranked(tree_, [](const Item& each) { return each.copies().disk; });
  auto last = held.begin();
  for (size_t used = used_; used + needed > budget_; used -= cost_of(last++->part)) {
    if (last == held.end() || !(*last < wanted)) return false;
  }
  while (last != held.end() && last->copies().rank == kUseless) ++last;
  for (const Item& item : std::span(held.begin(), last)) erase(item);
  disk_.make_room(used_ + needed);
  return true;
}

void Archive::erase(const Item& item) {
  if (!std::exchange(item.copies().disk, false)) return;
  used_ -= cost_of(item.part);
  disk_.remove({item.node->key, item.part});
}

// A user may delete files at any time. Whoever does so takes the oldest, and so a path's first.
void Archive::note_deletions(Node& node) {
  const auto deleted = [&](const Item& item) {
    return item.copies().disk && disk_.lacks({item.node->key, item.part});
  };
  if (!deleted({path_to(node).front(), kPage})) return;
  for (const Item& item : ranked(tree_, deleted)) erase(item);
}

// The rest of the checkpoint that was being written would be of no use.
void Archive::note_failures() {
  const std::vector<EntryName> failures = disk_.take_failures();
  if (failures.empty()) return;
  const std::set<EntryName> failed(failures.begin(), failures.end());
  for (Node& node : tree_.nodes()) {
    for (const Part part : {kPage, kState}) {
      if (node.parts[part].disk && failed.contains({node.key, part})) erase({&node, part});
    }
  }
  if (first_has_room_) pop_offer();
}

void Archive::pop_offer() {
  --offers_.front()->claims;
  offers_.pop_front();
  first_has_room_ = false;
}

void Archive::request(const Item& item) {
  std::future<Bytes>& read = reads_[{item.node->key, item.part}];
  if (!read.valid()) read = disk_.read(entry_of(item));
}

bool Archive::arrived(const Item& item, bool wait) {
  request(item);
  return reads_.at({item.node->key, item.part}).wait_for(wait ? kPatience : 0 * kPatience) ==
         std::future_status::ready;
}

Bytes Archive::take(const Item& item) {
  Bytes bytes = reads_.extract({item.node->key, item.part}).mapped().get();
  if (!bytes) {
    erase(item);
    first_has_room_ = false;
  }
  return bytes;
}

Entry Archive::entry_of(const Item& item) const {
  return item.node->entry(item.part, tiers_.size_of(item.part));
}

}  // namespace lockstep::cache
