// What the runs of two sides say about each case.
#pragma once

#include <array>
#include <compare>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::cli {

struct CaseKey {
  enum class Kind { kPrefill, kDecode, kRound, kTurn };

  Kind kind = Kind::kDecode;
  int length = 0;
  int depth = 0;
  int lanes = 1;
  bool restart = false;

  const char* kind_name() const;
  // If not, its figure is in tokens a second.
  bool in_milliseconds() const { return kind >= Kind::kRound; }
  const char* unit() const { return in_milliseconds() ? "ms" : "tok/s"; }
  std::string text() const;
  std::strong_ordering operator<=>(const CaseKey&) const = default;
};

struct Reading {
  double figure = 0;   // above zero
  std::string digest;  // empty if there is none
  bool forced = false;
};

// Of one process.
using Readings = std::map<CaseKey, Reading>;

struct PairedCase {
  struct Side {
    std::vector<double> figures;
    double mean = 0;   // geometric
    double drift = 0;  // the largest figure over the smallest, less 1
  };

  CaseKey key;
  std::array<Side, 2> sides;
  // B's speed over A's: in each pair of neighbouring runs, and the geometric mean of those.
  std::vector<double> ratios;
  double ratio = 0;
  bool forced = false;              // on either side
  std::optional<bool> same_output;  // in all runs; absent if one has no digest

  // Of B: "faster", "slower" or "inconclusive".
  const char* verdict() const;
};

// The sides have as many runs, in order. Nothing if a run lacks the case.
std::optional<PairedCase> pair_case(const CaseKey& key, const std::vector<Readings>& a,
                                    const std::vector<Readings>& b);

}  // namespace lockstep::cli
