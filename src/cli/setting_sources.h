// Where settings come from, in rising order of precedence. A source passes over the settings of
// other verbs, and fails with a UsageError that names the place of a bad value.
#pragma once

#include <optional>
#include <string>

#include "cli/bench_compare.h"
#include "cli/settings.h"
#include "cli/verbs.h"

namespace lockstep::cli {

inline constexpr char kConfigVariable[] = "LOCKSTEP_CONFIG";

// TOML. Keys at the top are for every verb, and those in a table such as [run] override them.
void apply_config_file(const std::string& path, const Verb& verb, Settings& settings);

void apply_environment(const Verb& verb, Settings& settings);

struct Command {
  const Verb* verb = nullptr;
  Settings settings;
  std::optional<ComparePlan> compare;  // if so, it takes the place of the verb
};

// Applies the other two sources, then the flags. Returns nothing if the flags ask for the help or
// the version, which it prints.
std::optional<Command> read_command(int argument_count, const char* const* arguments);

}  // namespace lockstep::cli
