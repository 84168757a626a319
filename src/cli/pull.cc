#include "cli/loading.h"
#include "cli/terminal.h"
#include "cli/verbs.h"
#include "hub/hub.h"

namespace lockstep::cli {

Exit pull(const Settings& settings) {
  if (!hub::is_model_name(settings.model)) {
    fail_usage("'{}' is not a model's name; give owner/repo or owner/repo:QUANT", settings.model);
  }
  print("{}\n", download_model(settings, settings.model).string());
  return Exit::kSuccess;
}

}  // namespace lockstep::cli
