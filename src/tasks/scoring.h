// Whether a reply is what its case expects.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tasks/cases.h"

namespace lockstep::tasks {

struct Reply {
  std::string answer;
  std::vector<ToolCall> calls;
  bool cut_off = false;  // by the token limit or the context
};

// In a few words. Empty if the reply is right.
std::string_view find_fault(const Expectation& expected, const Reply& reply);

}  // namespace lockstep::tasks
