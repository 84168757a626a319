#include "grammar/text/automaton.h"

#include "grammar/grammar.h"

namespace lockstep::grammar::text {
namespace {

constexpr size_t kMostSteps = 600'000;

// `rule` says from the verdicts of the two whether a string belongs. It must refuse what both do.
Automaton product(const Automaton& a, const Automaton& b, Budget& budget,
                  bool (*rule)(bool, bool)) {
  return explore(std::pair(a.start(), b.start()), budget, [&](std::pair<int, int> at, auto go) {
    overlay(a.edges(at.first), b.edges(at.second), [&](int first, int last, int x, int y) {
      const bool in_a = x != kNowhere;
      const bool in_b = y != kNowhere;
      if ((in_a && in_b) || rule(in_a, in_b)) {
        go(first, last, {x, y});
      } else {
        budget.spend(1);
      }
    });
    return rule(a.accepts(at.first), b.accepts(at.second));
  });
}

}  // namespace

void append(Edges& edges, Edge edge) {
  if (!edges.empty() && edges.back().last + 1 == edge.first && edges.back().target == edge.target) {
    edges.back().last = edge.last;
  } else {
    edges.push_back(edge);
  }
}

const Edges& Automaton::edges(int state) const {
  static const Edges none;
  return state == kNowhere ? none : states[state].edges;
}

int Automaton::next(int state, int character) const {
  const Edges& all = edges(state);
  const auto edge = std::ranges::lower_bound(all, character, {}, &Edge::last);
  return edge != all.end() && edge->first <= character ? edge->target : kNowhere;
}

void Budget::spend(size_t steps) {
  spent_ += steps;
  if (spent_ > kMostSteps) throw TooComplex("its automaton would be too large");
  if (total_ != nullptr) *total_ += steps;
}

const Automaton& everything() {
  static const Automaton all{{{{{0, 0xD7FF, 0}, {0xE000, kLastCharacter, 0}}, true}}};
  return all;
}

Automaton both(const Automaton& a, const Automaton& b, Budget& budget) {
  return product(a, b, budget, [](bool x, bool y) { return x && y; });
}

Automaton either(const Automaton& a, const Automaton& b, Budget& budget) {
  return product(a, b, budget, [](bool x, bool y) { return x || y; });
}

Automaton without(const Automaton& a, const Automaton& b, Budget& budget) {
  return product(a, b, budget, [](bool x, bool y) { return x && !y; });
}

}  // namespace lockstep::grammar::text
