#include "engine/memory_plan.h"

#include <algorithm>
#include <ranges>
#include <string>

#include "base/error.h"
#include "base/units.h"
#include "models/model.h"

namespace lockstep {
namespace {

constexpr int kMaxStepRows = 8192;
// A shorter context is of so little use that it must be asked for.
constexpr int kLeastDefaultContext = 512;

void check_options(const EngineOptions& options, const ModelConfig& config) {
  if (options.lanes < 1 || options.lanes > kMaxLanes) {
    fail("lanes is {}, but must be from 1 to {}", options.lanes, kMaxLanes);
  }
  if (options.context < 0) fail("the context is {}, but must be positive", options.context);
  if (options.context > config.context) {
    fail("a context of {} tokens is longer than the {} that this model was made for",
         options.context, config.context);
  }
  const int rows = options.step_rows;
  if (rows < 0 || rows > kMaxStepRows || rows % kPageTokens != 0) {
    fail("step rows is {}, but must be a multiple of {}, up to {}", rows, kPageTokens,
         kMaxStepRows);
  }
  if (options.tokens < 0 || options.tokens > config.vocabulary) {
    fail("the tokenizer has {} tokens, but the model's token table has {} rows", options.tokens,
         config.vocabulary);
  }
}

class Planner {
 public:
  Planner(const Device& device, const Footprint& model, const EngineOptions& options)
      : device_(device), model_(model), options_(options), free_(device.free_memory()) {}

  MemoryPlan plan(int context) const {
    // A page of a prompt, even one that is scored, always fits beside the other lanes' tokens.
    const int busiest = kPageTokens + options_.lanes - 1;
    const int rows = options_.step_rows > 0 ? options_.step_rows : device_.preferred_rows();
    const Capacity capacity{.rows = std::max(rows, round_up(busiest, kPageTokens)),
                            .outputs = busiest,
                            .slots = options_.lanes,
                            .context = context,
                            .pages = options_.lanes * divide_up(context, kPageTokens)};
    // The sampler keeps as much for a slot as an output takes.
    const size_t logit_bytes = (capacity.outputs + capacity.slots) * model_.per_output;
    return {.capacity = capacity,
            .weight_bytes = model_.weights,
            .state_bytes = capacity.slots * model_.per_slot,
            .kv_bytes = capacity.pages * model_.per_page,
            .working_bytes =
                capacity.rows * model_.per_row + logit_bytes + device_.overhead_bytes(capacity)};
  }

  bool fits(int context) const { return plan(context).total_bytes() <= budget(); }

  // The longest context that fits, up to `most`; whole pages if it is shorter than that.
  int longest_context(int most) const {
    if (fits(most)) return most;
    const auto pages = std::views::iota(1, divide_up(most, kPageTokens));
    const auto too_many =
        std::ranges::partition_point(pages, [&](int count) { return fits(count * kPageTokens); });
    return static_cast<int>(too_many - pages.begin()) * kPageTokens;
  }

  [[noreturn]] void refuse(int context) const {
    const MemoryPlan wanted = plan(context);
    const std::string lanes = options_.lanes > 1 ? fmt::format("{} lanes of ", options_.lanes) : "";
    const std::string limit =
        capped() ? fmt::format("--device-memory allows {}", format_bytes(budget()))
                 : fmt::format("{} has {} free", device_.name(), format_bytes(budget()));
    fail(
        "the model does not fit: {}{} tokens need {} (weights {}, state {}, KV cache {}, working "
        "memory {}), but {}; {}",
        lanes, context, format_bytes(wanted.total_bytes()), format_bytes(wanted.weight_bytes),
        format_bytes(wanted.state_bytes), format_bytes(wanted.kv_bytes),
        format_bytes(wanted.working_bytes), limit, advice(context));
  }

 private:
  bool capped() const { return options_.device_memory > 0 && options_.device_memory < free_; }
  size_t budget() const { return capped() ? options_.device_memory : free_; }

  std::string advice(int context) const {
    const int longest = longest_context(context);
    std::string text = longest > 0 ? fmt::format("use --context {} or less", longest)
                                   : "use a smaller model or quantisation";
    if (longest > 0 && options_.kv == KvFormat::kF16) text += ", or --kv q8";
    if (options_.lanes > 1 && model_.weights < budget()) text += ", or fewer lanes";
    if (capped()) text += ", or allow more memory";
    return text;
  }

  const Device& device_;
  Footprint model_;
  EngineOptions options_;
  size_t free_;
};

}  // namespace

MemoryPlan plan_memory(const Device& device, const Checkpoint& checkpoint,
                       const EngineOptions& options) {
  const ModelConfig config = read_config(checkpoint);
  check_options(options, config);
  const Planner planner(device, Model::footprint(checkpoint, device, options.kv), options);

  const bool chosen = options.context > 0;
  const int least = chosen ? options.context : std::min(config.context, kLeastDefaultContext);
  if (!planner.fits(least)) planner.refuse(least);
  return planner.plan(chosen ? options.context : planner.longest_context(config.context));
}

}  // namespace lockstep
