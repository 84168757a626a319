// `bench --compare`: two settings or two builds, each run as a `bench --json` of its own.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "cli/verbs.h"

namespace lockstep::cli {

// It comes from flags alone: the runs read the same file and environment as we do.
struct ComparePlan {
  struct Side {
    std::string program;  // empty for this one
    std::string model;
    std::vector<std::string> flags;
  };

  std::array<Side, 2> sides;  // A and B
  int blocks = 1;             // of A, B, B, A
};

Exit bench_compare(const Settings& settings, const ComparePlan& plan);

}  // namespace lockstep::cli
