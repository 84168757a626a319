// A deterministic automaton over bytes: the form in which strings and numbers enter a grammar.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

namespace lockstep::grammar {

inline constexpr int kUnbounded = std::numeric_limits<int>::max();

// State 0 is the start, and every state can reach one that accepts. With no states it accepts
// nothing.
struct Machine {
  struct Edge {
    uint8_t first = 0;
    uint8_t last = 0;
    bool counts = false;  // it begins a character
    int target = 0;
  };
  struct State {
    std::vector<Edge> edges;  // in order, and apart
    bool accepts = false;
  };

  std::vector<State> states;
  // The counting edges of an accepted path. With a `least` above zero, every state that accepts
  // must be able to go on for any further count, so that no path is left too short.
  int least = 0;
  int most = kUnbounded;
};

}  // namespace lockstep::grammar
