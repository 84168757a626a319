#include "tasks/tally.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>

namespace lockstep::tasks {

double mcnemar(int lost, int gained) {
  const int tosses = lost + gained;
  // In logarithms, since 2^-tosses is zero past 1,074 tosses.
  double log_chance = -tosses * std::numbers::ln2;
  double tail = 0;
  for (int heads = 0; heads <= std::min(lost, gained); ++heads) {
    tail += std::exp(log_chance);
    log_chance += std::log(static_cast<double>(tosses - heads) / (heads + 1));
  }
  return std::min(1.0, 2 * tail);
}

std::vector<Tally> tally(const std::vector<Pair>& pairs, double level) {
  std::map<std::string_view, Tally> kinds;
  Tally all{.kind = "all"};
  for (const Pair& pair : pairs) {
    for (Tally* sum : {&kinds.try_emplace(pair.kind, Tally{pair.kind}).first->second, &all}) {
      ++sum->cases;
      sum->passed += pair.passed ? 1 : 0;
      sum->lost += pair.reference_passed && !pair.passed ? 1 : 0;
      sum->gained += pair.passed && !pair.reference_passed ? 1 : 0;
    }
  }
  std::vector<Tally> tallies;
  tallies.reserve(kinds.size() + 1);
  for (const auto& [kind, sum] : kinds) tallies.push_back(sum);
  tallies.push_back(all);

  const double tests = kinds.size() == 1 ? 1 : static_cast<double>(tallies.size());
  for (Tally& sum : tallies) {
    sum.p_value = mcnemar(sum.lost, sum.gained);
    sum.significant = sum.lost != sum.gained && sum.p_value <= level / tests;
  }
  return tallies;
}

}  // namespace lockstep::tasks
