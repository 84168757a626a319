#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "cli/settings.h"
#include "cli/verbs.h"

namespace lockstep::cli {

// How a setting's values, which every source gives as text, get into Settings.
struct Field {
  enum class Shape { kSwitch, kOne, kList };
  // Replaces the member. `source` names where the values come from, for a UsageError.
  using Assign =
      std::function<void(Settings&, std::span<const std::string> values, std::string_view source)>;

  Shape shape = Shape::kOne;
  std::string placeholder;
  Assign assign;
};

// "top-k" is the flag --top-k, the variable LOCKSTEP_TOP_K and the key top_k. Two settings may
// share a name if no verb takes both.
struct Setting {
  std::string_view name;
  unsigned verbs = 0;  // VerbBits
  Field field;
  std::string_view help;
};

const std::vector<Setting>& setting_table();

// `name` may be in any letter case, with dashes or underscores. Null if none of `verbs` takes it.
const Setting* find_setting(std::string_view name, unsigned verbs);

}  // namespace lockstep::cli
