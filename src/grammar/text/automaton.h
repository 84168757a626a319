// Deterministic automata over code points, and the ways to make one from others.
#pragma once

#include <algorithm>
#include <compare>
#include <cstddef>
#include <map>
#include <utility>
#include <vector>

namespace lockstep::grammar::text {

inline constexpr int kLastCharacter = 0x10FFFF;
inline constexpr int kNowhere = -1;

struct Edge {
  int first = 0;
  int last = 0;
  int target = 0;

  auto operator<=>(const Edge&) const = default;
};

using Edges = std::vector<Edge>;  // in order, and apart

// Adds an edge after the others, joined to the last one if it continues it.
void append(Edges& edges, Edge edge);

// State 0 is the start. What the functions here return is minimal: every state can reach one that
// accepts, and so an automaton that accepts nothing has no states.
struct Automaton {
  struct State {
    Edges edges;  // none for a surrogate
    bool accepts = false;
  };

  int start() const { return states.empty() ? kNowhere : 0; }
  bool accepts(int state) const { return state != kNowhere && states[state].accepts; }
  const Edges& edges(int state) const;
  int next(int state, int character) const;

  std::vector<State> states;
};

// Bounds the work of one job. A step is some tens of nanoseconds.
class Budget {
 public:
  // The steps are also added to `total`, unless it is null.
  explicit Budget(size_t* total = nullptr) : total_(total) {}

  void spend(size_t steps);  // fails with TooComplex

 private:
  size_t spent_ = 0;
  size_t* total_;
};

Automaton minimised(const Automaton& automaton);

// The automaton of the keys that `start` leads to. `expand(key, go)` says whether a key accepts,
// and calls `go(first, last, next_key)` for each of its edges, in order.
template <class Key, class Expand>
Automaton explore(Key start, Budget& budget, Expand expand) {
  std::map<Key, int> numbers;
  std::vector<const Key*> keys{&numbers.emplace(std::move(start), 0).first->first};
  Automaton found;
  while (found.states.size() < keys.size()) {
    budget.spend(8);
    Edges edges;
    const auto go = [&](int first, int last, const Key& key) {
      budget.spend(2);
      if (first >= 0xD800 && last <= 0xDFFF) return;
      const auto [entry, fresh] = numbers.try_emplace(key, keys.size());
      if (fresh) keys.push_back(&entry->first);
      if (first < 0xD800) append(edges, {first, std::min(last, 0xD7FF), entry->second});
      if (last > 0xDFFF) append(edges, {std::max(first, 0xE000), last, entry->second});
    };
    const bool accepts = expand(*keys[found.states.size()], go);
    found.states.push_back({std::move(edges), accepts});
  }
  return minimised(found);
}

// Calls `visit(first, last, target_in_a, target_in_b)` for each stretch of characters that the two
// lists treat alike. One of the targets may be kNowhere.
template <class Visit>
void overlay(const Edges& a, const Edges& b, Visit visit) {
  static constexpr Edge kPast{kLastCharacter + 1, kLastCharacter + 1, kNowhere};
  size_t i = 0;
  size_t j = 0;
  for (int first = 0; i < a.size() || j < b.size();) {
    const Edge& x = i < a.size() ? a[i] : kPast;
    const Edge& y = j < b.size() ? b[j] : kPast;
    first = std::max(first, std::min(x.first, y.first));
    const bool in_x = x.first <= first;
    const bool in_y = y.first <= first;
    const int last = std::min(in_x ? x.last : x.first - 1, in_y ? y.last : y.first - 1);
    visit(first, last, in_x ? x.target : kNowhere, in_y ? y.target : kNowhere);
    i += x.last == last;
    j += y.last == last;
    first = last + 1;
  }
}

const Automaton& everything();
Automaton both(const Automaton& a, const Automaton& b, Budget& budget);
Automaton either(const Automaton& a, const Automaton& b, Budget& budget);
Automaton without(const Automaton& a, const Automaton& b, Budget& budget);

}  // namespace lockstep::grammar::text
