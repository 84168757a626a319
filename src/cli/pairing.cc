#include "cli/pairing.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>

namespace lockstep::cli {
namespace {

double geometric_mean(const std::vector<double>& values) {
  double sum = 0;
  for (const double value : values) sum += std::log(value);
  return std::exp(sum / static_cast<double>(values.size()));
}

}  // namespace

const char* CaseKey::kind_name() const {
  return std::array{"prefill", "decode", "round", "turn"}[static_cast<size_t>(kind)];
}

std::string CaseKey::text() const {
  return fmt::format("{} {}, depth {}, lanes {}{}", kind_name(), length, depth, lanes,
                     restart ? ", restart" : "");
}

// Half the speed counts as much as twice, and rounding must not decide a tie.
const char* PairedCase::verdict() const {
  const double gain = std::max(ratio, 1 / ratio) - 1;
  if (std::max(sides[0].drift, sides[1].drift) + 1e-9 >= gain) return "inconclusive";
  return ratio > 1 ? "faster" : "slower";
}

std::optional<PairedCase> pair_case(const CaseKey& key, const std::vector<Readings>& a,
                                    const std::vector<Readings>& b) {
  PairedCase paired{key};
  std::set<std::string> digests;
  for (const int index : {0, 1}) {
    PairedCase::Side& side = paired.sides[index];
    for (const Readings& run : index == 0 ? a : b) {
      const auto found = run.find(key);
      if (found == run.end()) return std::nullopt;
      side.figures.push_back(found->second.figure);
      digests.insert(found->second.digest);
      paired.forced |= found->second.forced;
    }
    side.mean = geometric_mean(side.figures);
    side.drift = std::ranges::max(side.figures) / std::ranges::min(side.figures) - 1;
  }
  for (size_t run = 0; run < a.size(); ++run) {
    const double quotient = paired.sides[1].figures[run] / paired.sides[0].figures[run];
    paired.ratios.push_back(key.in_milliseconds() ? 1 / quotient : quotient);
  }
  paired.ratio = geometric_mean(paired.ratios);
  if (!digests.contains("")) paired.same_output = digests.size() == 1;
  return paired;
}

}  // namespace lockstep::cli
