// Hopcroft's refinement, with ranges for letters: a block parts the others by the set of characters
// that leads each of their states into it.
#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

#include "grammar/text/automaton.h"

namespace lockstep::grammar::text {
namespace {

// An automaton's edges, found by where they lead.
class Arrivals {
 public:
  explicit Arrivals(const Automaton& automaton) : starts_(automaton.states.size() + 1) {
    for (const Automaton::State& state : automaton.states) {
      for (const Edge& edge : state.edges) ++starts_[edge.target];
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    edges_.resize(starts_.back());
    for (int source = 0; source < std::ssize(automaton.states); ++source) {
      for (const Edge& edge : automaton.edges(source)) {
        edges_[--starts_[edge.target]] = {edge.first, edge.last, source};
      }
    }
  }

  // They are turned round: the target of each is the state that it came from.
  std::span<const Edge> at(int state) const {
    return {edges_.begin() + starts_[state], edges_.begin() + starts_[state + 1]};
  }

 private:
  std::vector<int> starts_;
  std::vector<Edge> edges_;
};

// Blocks of states. The smaller part of a block that is split becomes the last block.
class Partition {
 public:
  Partition(std::vector<int> members, size_t states)
      : members_(std::move(members)), place_(states), block_(states, kNowhere) {
    blocks_.push_back({0, 0, static_cast<int>(members_.size())});
    for (int i = 0; i < blocks_[0].end; ++i) {
      place_[members_[i]] = i;
      block_[members_[i]] = 0;
    }
  }

  int size() const { return blocks_.size(); }
  int block_of(int state) const { return block_[state]; }
  std::span<const int> members(int block) const {
    return {members_.begin() + blocks_[block].begin, members_.begin() + blocks_[block].end};
  }

  void mark(int state) {
    Block& block = blocks_[block_[state]];
    if (block.unmarked == block.begin) touched_.push_back(block_[state]);
    const int other = members_[block.unmarked++];
    std::swap(members_[place_[state]], members_[place_[other]]);
    std::swap(place_[state], place_[other]);
  }

  void split_marked() {
    for (const int index : touched_) {
      const auto [begin, middle, end] = blocks_[index];
      Block kept{begin, begin, middle};
      Block parted{middle, middle, end};
      if (middle - begin < end - middle) std::swap(kept, parted);
      blocks_[index] = kept;
      if (middle == end) continue;
      for (int i = parted.begin; i < parted.end; ++i) block_[members_[i]] = size();
      blocks_.push_back(parted);
    }
    touched_.clear();
  }

 private:
  struct Block {
    int begin;
    int unmarked;
    int end;
  };

  std::vector<int> members_;
  std::vector<int> place_;
  std::vector<int> block_;
  std::vector<Block> blocks_;
  std::vector<int> touched_;
};

std::vector<int> live_states(const Automaton& automaton, const Arrivals& arrivals) {
  std::vector<int> live;
  std::vector<bool> seen(automaton.states.size());
  const auto add = [&](int state) {
    if (!seen[state]) live.push_back(state);
    seen[state] = true;
  };
  for (int state = 0; state < std::ssize(seen); ++state) {
    if (automaton.accepts(state)) add(state);
  }
  for (size_t done = 0; done < live.size();) {
    for (const Edge& edge : arrivals.at(live[done++])) add(edge.target);
  }
  return live;
}

void refine(Partition& partition, const Arrivals& arrivals) {
  using Entry = std::span<const Edge>;  // what leads one state into the block
  const auto characters = [](const Edge& edge) { return std::pair(edge.first, edge.last); };
  const auto before = [&](Entry a, Entry b) {
    return std::ranges::lexicographical_compare(a, b, {}, characters, characters);
  };
  std::vector<Edge> arriving;
  std::vector<Edge> joined;
  std::vector<Entry> entries;
  for (int block = 0; block < partition.size(); ++block) {
    arriving.clear();
    joined.clear();
    entries.clear();
    for (const int state : partition.members(block)) {
      arriving.insert(arriving.end(), arrivals.at(state).begin(), arrivals.at(state).end());
    }
    std::ranges::sort(arriving, {}, [](const Edge& e) { return std::pair(e.target, e.first); });
    for (const Edge& edge : arriving) append(joined, edge);
    for (size_t begin = 0, end = 1; begin < joined.size(); ++end) {
      if (end < joined.size() && joined[end].target == joined[begin].target) continue;
      entries.emplace_back(&joined[begin], end - begin);
      begin = end;
    }
    std::ranges::sort(entries, before);
    for (size_t i = 0; i < entries.size(); ++i) {
      partition.mark(entries[i].front().target);
      if (i + 1 == entries.size() || before(entries[i], entries[i + 1])) partition.split_marked();
    }
  }
}

}  // namespace

Automaton minimised(const Automaton& automaton) {
  const Arrivals arrivals(automaton);
  Partition partition(live_states(automaton, arrivals), automaton.states.size());
  if (automaton.states.empty() || partition.block_of(0) == kNowhere) return {};
  for (int state = 0; state < std::ssize(automaton.states); ++state) {
    if (automaton.accepts(state)) partition.mark(state);
  }
  partition.split_marked();
  refine(partition, arrivals);

  Automaton result;
  std::vector<int> order{partition.block_of(0)};
  std::vector<int> numbers(partition.size(), kNowhere);
  numbers[order[0]] = 0;
  while (result.states.size() < order.size()) {
    const int state = partition.members(order[result.states.size()]).front();
    Edges edges;
    for (const Edge& edge : automaton.edges(state)) {
      const int block = partition.block_of(edge.target);
      if (block == kNowhere) continue;
      if (numbers[block] == kNowhere) {
        numbers[block] = order.size();
        order.push_back(block);
      }
      append(edges, {edge.first, edge.last, numbers[block]});
    }
    result.states.push_back({std::move(edges), automaton.accepts(state)});
  }
  return result;
}

}  // namespace lockstep::grammar::text
