#include "engine/memory_plan.h"

#include <algorithm>
#include <optional>
#include <ranges>
#include <string>

#include "base/error.h"
#include "base/units.h"
#include "engine/memory_fit.h"
#include "models/model.h"

namespace lockstep {
namespace {

constexpr int kMaxStepRows = 8192;
// A shorter context is of so little use that it must be asked for.
constexpr int kLeastDefaultContext = 512;
// One part in so many of the free memory is left to others, unless a single context needs it.
constexpr size_t kMarginShare = 32;
// Unless it is told otherwise, the cache takes one part in so many of the spare memory for at most
// so many checkpoints, which cover 262,144 tokens.
constexpr size_t kCacheShare = 6;
constexpr size_t kDefaultCells = 128;
constexpr size_t kMostCells = 4096;
constexpr int kMostIdlePages = 1 << 20;

Footprint operator+(const Footprint& one, const Footprint& other) {
  return {.weights = one.weights + other.weights,
          .per_slot = one.per_slot + other.per_slot,
          .per_checkpoint = one.per_checkpoint + other.per_checkpoint,
          .per_page = one.per_page + other.per_page,
          .per_row = one.per_row + other.per_row,
          .per_output = one.per_output + other.per_output};
}

int pages_of(int context) { return divide_up(context, kPageTokens); }

// The largest count up to `most` that is accepted, or zero. All smaller ones must be accepted too.
int largest(int most, const auto& accepted) {
  const auto counts = std::views::iota(1, most + 1);
  return static_cast<int>(std::ranges::partition_point(counts, accepted) - counts.begin());
}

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

int least_context(const EngineOptions& options, const ModelConfig& config) {
  return options.context > 0 ? options.context : std::min(config.context, kLeastDefaultContext);
}

class Planner {
 public:
  Planner(const Device& device, const Checkpoint& checkpoint, const EngineOptions& options,
          const DraftPlan& draft)
      : device_(device),
        model_(Model::footprint(checkpoint, device, options.kv, draft.drafts) +
               draft.drafter.footprint),
        options_(options),
        draft_(draft),
        free_(device.free_memory()),
        rows_(options.step_rows > 0 ? options.step_rows
                                    : std::min(device.preferred_rows(), kModestStepRows)),
        cache_(budgeted_cache()) {}

  bool fits_with_margin(int context) const {
    return within(plan_with(context, pages_of(context)), modest_budget());
  }

  // Gives the pool what memory allows, but at least one context and no more than the lanes can use.
  MemoryPlan plan(int context) const {
    const int usable = options_.lanes * pages_of(context);
    const int allowed = largest(usable + extra_pages_, [&](int pages) {
      return within(plan_with(context, pages), modest_budget());
    });
    MemoryPlan result = plan_with(context, std::max(allowed, pages_of(context)));
    result.swap_pages = largest(std::max(usable - result.capacity.pages, 0), [&](int pages) {
      return pages * model_.per_page <= options_.swap_memory;
    });
    result.swap_bytes = result.swap_pages * model_.per_page;
    return result;
  }

  // The same with the largest steps that the lanes can fill, for at most an eighth of the pool.
  MemoryPlan with_large_steps(int context) const {
    MemoryPlan best = plan(context);
    if (options_.step_rows > 0) return best;
    const int least_pages = best.capacity.pages - best.capacity.pages / 8;
    for (Planner larger = *this;
         larger.rows_ < std::min(device_.preferred_rows(), options_.lanes * context);) {
      larger.rows_ = std::min(2 * larger.rows_, device_.preferred_rows());
      if (!larger.fits_with_margin(context)) break;
      MemoryPlan next = larger.plan(context);
      if (next.capacity.pages < least_pages) break;
      best = std::move(next);
    }
    return best;
  }

  // Without a budget, the cache gets memory that is spare or that the pool holds beyond its need.
  MemoryPlan with_cache(const MemoryPlan& bare) const {
    if (!cache_.on) return bare;
    Planner cached = *this;
    cached.rows_ = bare.capacity.rows;
    if (options_.cache.device_bytes) {
      cached.extra_pages_ = cache_.idle_pages;
      return cached.plan(bare.capacity.context);
    }
    const int context = pages_of(bare.capacity.context);
    const int needed = std::max(context, options_.lanes > 1 ? 2 * context - bare.swap_pages : 0);
    const size_t spare = std::max(modest_budget(), bare.total_bytes()) - bare.total_bytes() +
                         std::max(bare.capacity.pages - needed, 0) * model_.per_page;
    cached.cache_.cells = cells_within(spare / kCacheShare, kDefaultCells);
    cached.extra_pages_ =
        static_cast<int>(std::min<size_t>(spare / kCacheShare / model_.per_page, 2 * context));
    return cached.plan(bare.capacity.context);
  }

  // The pager keeps room for the oldest sequence to reach its longest. So that lanes can run beside
  // it, they get a context that the pool and the swap area hold twice.
  int default_context(int most) const {
    const int longest = longest_context(most, modest_budget());
    if (options_.lanes == 1 || longest == 0) return longest;
    const MemoryPlan room = plan(longest);
    return std::min(longest, (room.capacity.pages + room.swap_pages) / 2 * kPageTokens);
  }

  MemoryFit fit(int context, int most) const {
    const MemoryPlan wanted = plan_with(context, pages_of(context));
    return {context, wanted.total_bytes(), budget(), longest_context(most, budget()),
            within(wanted, budget()) ? "" : advice(context)};
  }

  void require(int context) const {
    const MemoryPlan wanted = plan_with(context, pages_of(context));
    if (within(wanted, budget())) return;
    if (wanted.total_bytes() <= budget()) {
      fail("a context of {} tokens needs a KV cache of {}, but --kv-memory allows {}; {}", context,
           format_bytes(wanted.kv_bytes), format_bytes(options_.kv_memory),
           shorter_context(context).value_or("allow more"));
    }
    const std::string lanes =
        options_.lanes > 1 ? fmt::format("{} lanes and ", options_.lanes) : "";
    const std::string limit =
        capped() ? fmt::format("--device-memory allows {}", format_bytes(budget()))
                 : fmt::format("{} has {} free", device_.name(), format_bytes(budget()));
    fail(
        "the model does not fit: {}{} tokens need {} (weights {}, state {}, KV cache {}, working "
        "memory {}), but {}; {}",
        lanes, context, format_bytes(wanted.total_bytes()), format_bytes(wanted.weight_bytes),
        format_bytes(wanted.state_bytes + wanted.cache.bytes()), format_bytes(wanted.kv_bytes),
        format_bytes(wanted.working_bytes), limit, advice(context));
  }

 private:
  // A model with no state to keep has checkpoints of no bytes.
  int cells_within(size_t bytes, size_t most) const {
    const size_t size = model_.per_checkpoint;
    return static_cast<int>(size == 0 ? kMostCells : std::min(bytes / size, most));
  }

  // Cells that were asked for are set aside before the context is chosen.
  CachePlan budgeted_cache() const {
    const CacheOptions& options = options_.cache;
    if (!options.on) return {};
    CachePlan cache{.on = true,
                    .checkpoint_bytes = model_.per_checkpoint,
                    .idle_pages = kMostIdlePages,
                    .host_bytes = options.host_bytes};
    if (!options.device_bytes) return cache;
    cache.cells = cells_within(*options.device_bytes / 2, kMostCells);
    cache.idle_pages = static_cast<int>(std::min<size_t>(
        (*options.device_bytes - cache.bytes()) / model_.per_page, kMostIdlePages));
    return cache;
  }

  MemoryPlan plan_with(int context, int pages) const {
    // A page of a prompt, even one that is scored, always fits beside the other lanes' rows.
    const int others = std::min(draft_.reply_rows, (options_.lanes - 1) * (draft_.drafts + 1));
    const int busiest = kPageTokens + others;
    const Capacity capacity{.rows = std::max(rows_, round_up(busiest, kPageTokens)),
                            .outputs = busiest,
                            .slots = options_.lanes,
                            .context = context,
                            .pages = pages,
                            .drafts = draft_.drafts};
    // The sampler keeps as much for a slot as an output takes.
    const size_t logit_bytes = (capacity.outputs + capacity.slots) * model_.per_output;
    CachePlan cache = cache_;
    cache.idle_pages = std::min(cache.idle_pages, pages);
    return {.capacity = capacity,
            .weight_bytes = model_.weights,
            .state_bytes = capacity.slots * model_.per_slot,
            .kv_bytes = capacity.pages * model_.per_page,
            .working_bytes =
                capacity.rows * model_.per_row + logit_bytes + device_.overhead_bytes(capacity),
            .draft = draft_,
            .cache = cache};
  }

  bool capped() const { return options_.device_memory > 0 && options_.device_memory < free_; }
  size_t budget() const { return capped() ? options_.device_memory : free_; }
  size_t modest_budget() const { return std::min(budget(), free_ - free_ / kMarginShare); }

  bool within(const MemoryPlan& wanted, size_t bytes) const {
    return wanted.total_bytes() <= bytes &&
           (options_.kv_memory == 0 || wanted.kv_bytes <= options_.kv_memory);
  }

  // The longest context that one lane can have, up to `most`; whole pages if it is shorter.
  int longest_context(int most, size_t bytes) const {
    const auto context = [&](int pages) { return std::min(most, pages * kPageTokens); };
    return context(largest(pages_of(most), [&](int pages) {
      return within(plan_with(context(pages), pages), bytes);
    }));
  }

  std::optional<std::string> shorter_context(int context) const {
    const int longest = longest_context(context, budget());
    if (longest == 0) return std::nullopt;
    return fmt::format("use --context {} or less{}", longest,
                       options_.kv == KvFormat::kF16 ? ", or --kv q8" : "");
  }

  std::string advice(int context) const {
    std::string text = shorter_context(context).value_or("use a smaller model or quantisation");
    if (options_.lanes > 1 && model_.weights < budget()) text += ", or fewer lanes";
    if (draft_.kind != DrafterKind::kOff) text += ", or --draft off";
    if (cache_.bytes() > 0) text += ", or less --cache-memory";
    if (capped()) text += ", or allow more memory";
    return text;
  }

  const Device& device_;
  Footprint model_;
  EngineOptions options_;
  DraftPlan draft_;
  size_t free_;
  int rows_;  // of a step
  CachePlan cache_;
  int extra_pages_ = 0;  // that the pool may have beyond what the lanes can use
};

}  // namespace

MemoryFit measure_fit(const Device& device, const Checkpoint& checkpoint,
                      const EngineOptions& options) {
  const ModelConfig config = read_config(checkpoint);
  check_options(options, config);
  return Planner(device, checkpoint, options, draft_plans(device, checkpoint, options).back())
      .fit(least_context(options, config), config.context);
}

MemoryPlan plan_memory(const Device& device, const Checkpoint& checkpoint,
                       const EngineOptions& options) {
  const ModelConfig config = read_config(checkpoint);
  check_options(options, config);
  const std::vector<DraftPlan> drafts = draft_plans(device, checkpoint, options);

  const bool chosen = options.context > 0;
  const int least = least_context(options, config);
  const auto plan_by = [&](const Planner& planner) {
    return planner.plan(chosen ? least : std::max(least, planner.default_context(config.context)));
  };
  const Planner plainest(device, checkpoint, options, drafts.back());
  plainest.require(least);
  const MemoryPlan plain = plan_by(plainest);

  // Drafts that nobody asked for leave the margin free, and most of the pool.
  for (const DraftPlan& draft : std::span(drafts).first(drafts.size() - 1)) {
    const Planner planner(device, checkpoint, options, draft);
    if (!planner.fits_with_margin(least)) continue;
    const Capacity capacity = plan_by(planner).capacity;
    if (3 * capacity.pages >= 2 * plain.capacity.pages)
      return planner.with_cache(planner.with_large_steps(capacity.context));
  }
  return plainest.with_cache(plainest.with_large_steps(plain.capacity.context));
}

}  // namespace lockstep
