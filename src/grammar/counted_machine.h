#pragma once

#include <compare>
#include <cstddef>
#include <optional>
#include <vector>

#include "grammar/machine.h"

namespace lockstep::grammar {

// A machine that knows which of its paths can still end with a count within the bounds.
class CountedMachine {
 public:
  struct Position {
    int state = 0;
    int count = 0;  // stops at `least` where there is no `most`

    auto operator<=>(const Position&) const = default;
  };

  explicit CountedMachine(Machine machine);

  const Machine& plain() const { return machine_; }
  const std::vector<Machine::Edge>& edges(int state) const { return machine_.states[state].edges; }
  bool empty() const { return machine_.states.empty() || !can_end({}); }
  bool accepts(Position at) const {
    return machine_.states[at.state].accepts && at.count >= machine_.least;
  }
  // Nothing if no accepted path goes that way.
  std::optional<Position> follow(Position at, const Machine::Edge& edge) const;
  // One position for all of those that the next `bytes` bytes cannot tell from this one.
  Position representative(Position at, int bytes) const;

  size_t bytes_held() const;

 private:
  bool can_end(Position at) const;

  Machine machine_;
  // excess_[n][s]: of the paths from state s to an end that count n or more, the least count less
  // n. Past the last row, those from cycle_ on repeat.
  std::vector<std::vector<int>> excess_;
  int cycle_ = 0;
  int farthest_ = 0;  // the largest finite value of the first row
};

}  // namespace lockstep::grammar
