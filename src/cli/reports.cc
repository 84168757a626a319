#include "cli/reports.h"

#include "base/units.h"
#include "cli/terminal.h"

namespace lockstep::cli {

double RunReport::prefill_rate() const {
  return tokens_read > 0 ? tokens_read / prefill_seconds : 0;
}

double RunReport::decode_rate() const {
  return draws.size() > 1 ? static_cast<double>(draws.size() - 1) / decode_seconds : 0;
}

Setup::Setup(const Settings& settings, const ModelFiles& files, const Device& loaded_on,
             const LoadedEngine& loaded)
    : path(files.path.string()),
      file_bytes(files.file_bytes()),
      load_seconds(loaded.load_seconds),
      device(loaded_on.name()),
      used_bytes(loaded_on.used_memory()),
      kv(settings.kv == KvFormat::kF16 ? "f16" : "q8"),
      plan(loaded.engine->plan()) {}

std::vector<std::vector<std::string>> setup_table(const Setup& setup) {
  const MemoryPlan& plan = setup.plan;
  return {
      {"model", fmt::format("{}, {}, loaded in {:.2f} s", setup.path,
                            format_bytes(setup.file_bytes), setup.load_seconds)},
      {"device", fmt::format("{}, {} in use", setup.device, format_bytes(setup.used_bytes))},
      {"plan", fmt::format("context {}, lanes {}, prefill chunk {}, {} KV", plan.capacity.context,
                           plan.capacity.slots, plan.capacity.rows, setup.kv)},
      {"memory", fmt::format("{} = weights {} + state {} + KV {} + working {}",
                             format_bytes(plan.total_bytes()), format_bytes(plan.weight_bytes),
                             format_bytes(plan.state_bytes), format_bytes(plan.kv_bytes),
                             format_bytes(plan.working_bytes))}};
}

void print_setup(const Setup& setup) { print_table(setup_table(setup), "<<"); }

}  // namespace lockstep::cli
