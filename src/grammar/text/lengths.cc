#include "grammar/text/lengths.h"

#include "grammar/machine.h"
#include "grammar/text/arrivals.h"

namespace lockstep::grammar::text {

bool countable(const Automaton& automaton, int least, int most) {
  const int states = automaton.states.size();
  // Taking a simple cycle out of a path shortens it by at most `states`, so no gap is wider.
  if (least == 0 || most == kUnbounded || most - least >= states) return true;

  const Arrivals arrivals(automaton);
  std::vector<int> latest(states, kNowhere);  // the longest way found so far
  std::vector<int> ending;                    // the states that have a way of the present length
  for (int state = 0; state < states; ++state) {
    if (!automaton.accepts(state)) continue;
    latest[state] = 0;
    ending.push_back(state);
  }
  Budget budget;
  for (int length = 1; length - states <= most; ++length) {
    std::vector<int> longer;
    bool same = true;
    for (const int state : ending) {
      if (!budget.allows(1 + arrivals.at(state).size())) return false;
      for (const Edge& edge : arrivals.at(state)) {
        const int before = std::exchange(latest[edge.target], length);
        if (before == length) continue;
        if (before != kNowhere && length - before - 1 > most - least) return false;
        same = same && before == length - 1;
        longer.push_back(edge.target);
      }
    }
    if (same) break;  // the set can only shrink from here on
    ending = std::move(longer);
  }
  return true;
}

Automaton of_length(const Automaton& automaton, int least, int most, Budget& budget) {
  return explore(std::pair(automaton.start(), 0), budget, [&](std::pair<int, int> at, auto go) {
    const auto [state, length] = at;
    if (length < most) {
      for (const Edge& edge : automaton.edges(state)) {
        go(edge.first, edge.last, {edge.target, length + 1});
      }
    }
    return length >= least && automaton.accepts(state);
  });
}

}  // namespace lockstep::grammar::text
