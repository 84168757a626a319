#include "grammar/masker.h"

#include <algorithm>
#include <functional>

namespace lockstep::grammar {
namespace {

constexpr int kWideBytes = 20;
constexpr size_t kMaxReachBytes = 4 << 20;
// Items, over the nodes that one mask visits. A whole vocabulary has about half a million nodes.
constexpr size_t kMaxWork = 1 << 24;

void check_work(size_t work) {
  if (work > kMaxWork) throw TooComplex("the next token can be read in too many ways at once");
}

}  // namespace

void Masker::write(int state, TokenMask mask) {
  std::vector<Item> narrow;
  std::vector<Item> wide;
  for (const Item& item : automaton_.items(state)) (is_wide(item) ? wide : narrow).push_back(item);

  std::ranges::fill(mask, 0);
  size_t work = 0;
  if (!narrow.empty()) {
    const int rest = automaton_.state_of(narrow);
    for (const Branches trie : tokens_.tries()) check_work(work += walk(trie, rest, mask));
  }
  for (const Item& item : wide) {
    const Reach& reach = reach_of(item);
    check_work(work += reach.work);
    std::ranges::transform(reach.within, mask, mask.begin(), std::bit_or());
    if (reach.beyond.empty()) continue;
    const int next = automaton_.resume(item.stack);
    check_work(work += automaton_.items(next).size());
    for (const Branches rest : reach.beyond) check_work(work += walk(rest, next, mask));
  }
}

bool Masker::is_wide(const Item& item) const {
  if (item.part == Automaton::kEnd) return false;
  const Part& part = grammar_.parts[item.part];
  if (part.kind != Part::Kind::kMachine) return false;
  int bytes = 0;
  for (const Machine::Edge& edge : grammar_.machine(part).edges(item.at.state)) {
    bytes += edge.last - edge.first + 1;
  }
  return bytes >= kWideBytes;
}

const Masker::Reach& Masker::reach_of(const Item& item) {
  const CountedMachine& machine = grammar_.machine(grammar_.parts[item.part]);
  const Item alone{item.part, machine.representative(item.at, tokens_.longest())};
  if (const auto known = reaches_.find(alone); known != reaches_.end()) return known->second;
  if (bytes_ > kMaxReachBytes) {
    reaches_.clear();
    bytes_ = 0;
  }
  const Reach& reach = reaches_.emplace(alone, find_reach(alone)).first->second;
  bytes_ += sizeof(Item) + sizeof(Reach) + std::span(reach.within).size_bytes() +
            std::span(reach.beyond).size_bytes();
  return reach;
}

Masker::Reach Masker::find_reach(const Item& item) {
  std::vector<Item> items{item};
  const int state = automaton_.state_of(items);
  const std::optional<Cover> cover =
      find_cover(grammar_.machine(grammar_.parts[item.part]), item.at);
  const auto covered =
      cover ? tokens_.words(cover->alphabet, cover->characters) : tokens_.words(0, 0);
  Reach reach{.within = {covered.begin(), covered.end()}, .work = covered.size()};
  const auto add = [&](Branches from) {
    reach.work += walk(from, state, reach.within, &reach.beyond);
  };
  for (int alphabet = 0; alphabet <= kAlphabets; ++alphabet) {
    const Branches trie = tokens_.tries()[alphabet];
    if (!cover || alphabet > cover->alphabet) {
      add(trie);
      continue;
    }
    for (int first = trie.begin; first < trie.end; ++first) {
      if (!cover->except[tokens_.node(first).byte]) continue;
      remove_all({first, first + 1}, reach.within);
      add({first, first + 1});
    }
  }
  return reach;
}

size_t Masker::walk(Branches from, int state, TokenMask mask, std::vector<Branches>* beyond) {
  size_t work = 1;
  todo_.assign(1, {from, state});
  while (!todo_.empty()) {
    const auto [branches, parent] = todo_.back();
    todo_.pop_back();
    const int* const row = automaton_.row(parent);
    for (int index = branches.begin; index < branches.end; ++index) {
      const TokenIndex::TrieNode& node = tokens_.node(index);
      int next = row[node.byte];
      if (next == Automaton::kUnknown) next = automaton_.step(parent, node.byte);
      if (next == Automaton::kDead) continue;
      work += automaton_.items(next).size();
      if (node.token >= 0) add_to_mask(mask, node.token);
      if (node.children.empty()) continue;
      todo_.emplace_back(node.children, next);
      if (beyond && automaton_.accepts(next)) beyond->push_back(node.children);
    }
    check_work(work);
  }
  return work;
}

void Masker::remove_all(Branches from, TokenMask mask) const {
  for (std::vector<Branches> todo{from}; !todo.empty();) {
    const Branches branches = todo.back();
    todo.pop_back();
    for (int index = branches.begin; index < branches.end; ++index) {
      const TokenIndex::TrieNode& node = tokens_.node(index);
      if (node.token >= 0) remove_from_mask(mask, node.token);
      if (!node.children.empty()) todo.push_back(node.children);
    }
  }
}

}  // namespace lockstep::grammar
