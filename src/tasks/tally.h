// Two sides' scores on the same cases, and whether chance explains their difference.
#pragma once

#include <string_view>
#include <vector>

namespace lockstep::tasks {

struct Pair {
  std::string_view kind;
  bool passed = false;
  bool reference_passed = false;
};

struct Tally {
  int reference_passed() const { return passed + lost - gained; }

  std::string_view kind;  // or "all"
  int cases = 0;
  int passed = 0;
  int lost = 0;    // only the reference passed
  int gained = 0;  // only the model passed
  double p_value = 1;
  bool significant = false;
};

// McNemar's exact test, two-sided: the chance of a split this uneven among fair coin tosses.
double mcnemar(int lost, int gained);

// One for each kind that has cases, then one of all. A gain in one kind must not hide a loss in
// another, so each is tested, and the tests that differ share `level` equally (Bonferroni).
std::vector<Tally> tally(const std::vector<Pair>& pairs, double level);

}  // namespace lockstep::tasks
