#pragma once

#include <string>
#include <vector>

namespace lockstep::cli {

struct ChildResult {
  int exit_code = 0;
  int signal = 0;  // that ended it, if one did
  std::string output;
  std::string errors;
};

// Runs the file `command[0]`, with no shell and no input, until it ends. It is killed if it prints
// more than 64 MiB, which is an error, or if this program ends first, however that comes about.
ChildResult run_child(const std::vector<std::string>& command);

}  // namespace lockstep::cli
