// Replies, compared bit for bit.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ops/sampler.h"

namespace lockstep::cli {

using Draws = std::vector<Draw>;

struct Difference {
  int request = 0;
  int position = 0;   // in the reply, from zero
  std::string field;  // such as "token" or "log-probability"
  std::string expected;
  std::string actual;
};

// In the first request that differs. Both have a reply for each request.
std::optional<Difference> first_difference(std::span<const Draws> expected,
                                           std::span<const Draws> actual);

}  // namespace lockstep::cli
