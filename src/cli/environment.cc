#include <unistd.h>

#include "cli/setting_sources.h"
#include "cli/setting_table.h"

namespace lockstep::cli {

void apply_environment(const Verb& verb, Settings& settings) {
  constexpr std::string_view kPrefix = "LOCKSTEP_";
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string_view variable = text.substr(0, text.find('='));
    const bool empty = text.size() <= variable.size() + 1;
    if (!variable.starts_with(kPrefix) || variable == kConfigVariable || empty) continue;

    const std::string_view name = variable.substr(kPrefix.size());
    if (const Setting* setting = find_setting(name, verb.bit)) {
      const std::string values[] = {std::string(text.substr(variable.size() + 1))};
      setting->field.assign(settings, values, variable);
    } else if (!find_setting(name, kEveryVerb)) {
      // Not an error: others set such variables too, as Kubernetes does for a service of our name.
      log::warning("{} is not a setting, and is ignored; `lockstep {} --help` lists them", variable,
                   verb.name);
    }
  }
}

}  // namespace lockstep::cli
