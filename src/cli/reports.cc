#include "cli/reports.h"

#include <algorithm>
#include <array>

#include "base/units.h"
#include "cli/terminal.h"

namespace lockstep::cli {

double RunReport::prefill_rate() const {
  return tokens_read > 0 ? tokens_read / prefill_seconds : 0;
}

double RunReport::decode_rate() const {
  return draws.size() > 1 ? static_cast<double>(draws.size() - 1) / decode_seconds : 0;
}

bool VerifyReport::same() const {
  return std::ranges::none_of(
      checks, [](const CheckResult& check) { return check.difference.has_value(); });
}

DrafterSetup::DrafterSetup(const Settings& settings, const ModelFiles& files,
                           const Device& loaded_on, const LoadedEngine& loaded)
    : options(loaded.draft), name(drafts() ? "lookup" : "off"), path(files.drafter_path.string()) {
  if (loaded.engine->drafter() == nullptr) {
    options.lookup = drafts();
    return;
  }
  const DrafterInfo info =
      describe_drafter({*files.checkpoint, files.drafter.get(), settings.kv}, loaded_on);
  name = info.name;
  weight_bytes = info.footprint.weights;
  state_bytes = info.footprint.per_slot * loaded.engine->plan().capacity.slots;
  kv_bytes = info.footprint.per_page * loaded.engine->plan().capacity.pages;
}

std::string DrafterSetup::text() const {
  if (!drafts()) return name;
  std::string line = path.empty() ? name : fmt::format("{} from {}", name, path);
  if (options.lookup && options.kind != DrafterKind::kLookup) line += " with lookup";
  line += options.width == 0 ? ", width auto" : fmt::format(", width {}", options.width);
  if (options.branches > 0) line += fmt::format(", branches {}", options.branches);
  if (weight_bytes > 0) {
    line += fmt::format(", weights {}, state {}, KV {}", format_bytes(weight_bytes),
                        format_bytes(state_bytes), format_bytes(kv_bytes));
  }
  return line;
}

std::string CacheSetup::text() const {
  if (!plan.on) return "off";
  const std::string cells = plan.checkpoint_bytes == 0
                                ? ""
                                : fmt::format("{} checkpoints of {} and ", plan.cells,
                                              format_bytes(plan.checkpoint_bytes));
  const std::string disk =
      options.folder.empty()
          ? "no disk"
          : fmt::format("disk {} in {}", format_bytes(options.disk_bytes), options.folder);
  return fmt::format("device {}up to {} tokens, host {}, {}", cells,
                     int64_t{plan.idle_pages} * kPageTokens, format_bytes(plan.host_bytes), disk);
}

Numerics::Numerics(const Settings& settings, const Device& device)
    : kv(std::ranges::find(kKvNames, settings.kv, &std::pair<std::string_view, KvFormat>::second)
             ->first),
      prefill_activations(cli::prefill_activations(settings, device)),
      attention_sidecar(settings.attention_sidecar) {}

std::string Numerics::text() const {
  return fmt::format("{} KV{}", kv, prefill_activations == 8 ? ", 8-bit prefill" : "");
}

Setup::Setup(const Settings& settings, const ModelFiles& files, const Device& loaded_on,
             const LoadedEngine& loaded)
    : path(files.path.string()),
      file_bytes(files.file_bytes()),
      load_seconds(loaded.load_seconds),
      device(loaded_on.name()),
      used_bytes(loaded_on.used_memory()),
      numerics(settings, loaded_on),
      plan(loaded.engine->plan()),
      drafter(settings, files, loaded_on, loaded),
      cache{plan.cache, loaded.cache} {}

std::vector<std::vector<std::string>> setup_table(const Setup& setup) {
  const MemoryPlan& plan = setup.plan;
  return {{"model", fmt::format("{}, {}, loaded in {:.2f} s", setup.path,
                                format_bytes(setup.file_bytes), setup.load_seconds)},
          {"device", fmt::format("{}, {} in use", setup.device, format_bytes(setup.used_bytes))},
          {"plan", fmt::format("context {}, lanes {}, prefill chunk {}, {}", plan.capacity.context,
                               plan.capacity.slots, plan.capacity.rows, setup.numerics.text())},
          {"memory", fmt::format("{} = weights {} + state {} + KV {} + working {}",
                                 format_bytes(plan.total_bytes()), format_bytes(plan.weight_bytes),
                                 format_bytes(setup.state_bytes()), format_bytes(plan.kv_bytes),
                                 format_bytes(plan.working_bytes))},
          {"drafter", setup.drafter.text()},
          {"cache", setup.cache.text()}};
}

void print_setup(const Setup& setup) { print_table(setup_table(setup), "<<"); }

}  // namespace lockstep::cli
