#include "grammar/counted_machine.h"

#include <algorithm>
#include <map>
#include <queue>
#include <utility>

#include "grammar/grammar.h"

namespace lockstep::grammar {
namespace {

constexpr int kNever = kUnbounded;
constexpr size_t kMaxTableWork = 1 << 22;  // rows, times states and edges

struct Source {
  int state;
  bool counts;

  bool operator==(const Source&) const = default;
};

using Sources = std::vector<std::vector<Source>>;

// Lowers each state's value to what it reaches over edges that do not count, and, if asked, over
// those that do, at one each.
void spread(std::vector<int>& values, const Sources& sources, bool over_counting) {
  using Entry = std::pair<int, int>;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> queue;
  for (int state = 0; state < std::ssize(values); ++state) {
    if (values[state] != kNever) queue.emplace(values[state], state);
  }
  while (!queue.empty()) {
    const auto [value, state] = queue.top();
    queue.pop();
    if (value != values[state]) continue;
    for (const Source& source : sources[state]) {
      const int reached = value + source.counts;
      if ((source.counts && !over_counting) || reached >= values[source.state]) continue;
      values[source.state] = reached;
      queue.emplace(reached, source.state);
    }
  }
}

std::vector<int> next_row(const std::vector<int>& row, const Sources& sources) {
  std::vector<int> next(row.size(), kNever);
  for (size_t state = 0; state < row.size(); ++state) {
    for (const Source& source : sources[state]) {
      if (source.counts) next[source.state] = std::min(next[source.state], row[state]);
    }
  }
  spread(next, sources, false);
  return next;
}

}  // namespace

CountedMachine::CountedMachine(Machine machine) : machine_(std::move(machine)) {
  const int states = std::ssize(machine_.states);
  Sources sources(states);
  std::vector<int> row(states, kNever);
  size_t row_work = states + 1;
  for (int state = 0; state < states; ++state) {
    if (machine_.states[state].accepts) row[state] = 0;
    for (const Machine::Edge& edge : edges(state)) {
      const Source source{state, edge.counts};
      if (!sources[edge.target].empty() && sources[edge.target].back() == source) continue;
      sources[edge.target].push_back(source);
      ++row_work;
    }
  }
  spread(row, sources, true);
  for (const int distance : row) {
    if (distance != kNever) farthest_ = std::max(farthest_, distance);
  }

  std::map<std::vector<int>, int> seen;
  while (std::ssize(excess_) < machine_.least) {
    const auto [earlier, is_new] = seen.emplace(row, excess_.size());
    if (!is_new) {
      cycle_ = earlier->second;
      return;
    }
    if (excess_.size() * row_work > kMaxTableWork) {
      throw TooComplex("a string's least length is too hard to follow along with its pattern");
    }
    excess_.push_back(std::exchange(row, next_row(row, sources)));
  }
  excess_.push_back(std::move(row));
}

bool CountedMachine::can_end(Position at) const {
  const int missing = std::max(machine_.least - at.count, 0);
  const int rows = std::ssize(excess_);
  const int row = missing < rows ? missing : cycle_ + (missing - cycle_) % (rows - cycle_);
  const int excess = excess_[row][at.state];
  return excess != kNever &&
         (machine_.most == kUnbounded || excess <= machine_.most - at.count - missing);
}

std::optional<CountedMachine::Position> CountedMachine::follow(Position at,
                                                               const Machine::Edge& edge) const {
  const bool counts = edge.counts && (machine_.most != kUnbounded || at.count < machine_.least);
  const Position next{edge.target, at.count + counts};
  return can_end(next) ? std::optional(next) : std::nullopt;
}

CountedMachine::Position CountedMachine::representative(Position at, int bytes) const {
  const bool far_from_most = machine_.most - at.count - farthest_ >= bytes;
  return far_from_most ? Position{at.state, std::min(at.count, machine_.least)} : at;
}

size_t CountedMachine::bytes_held() const {
  size_t bytes = sizeof(*this) + excess_.size() * machine_.states.size() * sizeof(int);
  for (const Machine::State& state : machine_.states) {
    bytes += sizeof(state) + state.edges.capacity() * sizeof(Machine::Edge);
  }
  return bytes;
}

}  // namespace lockstep::grammar
