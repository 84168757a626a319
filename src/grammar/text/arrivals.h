// An automaton's edges, found by where they lead.
#pragma once

#include <numeric>
#include <span>
#include <vector>

#include "grammar/text/automaton.h"

namespace lockstep::grammar::text {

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

}  // namespace lockstep::grammar::text
