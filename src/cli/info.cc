#include <algorithm>
#include <functional>

#include "base/units.h"
#include "cli/caching.h"
#include "cli/reports.h"
#include "cli/terminal.h"
#include "cli/verbs.h"
#include "formats/ngram_table.h"

namespace lockstep::cli {
namespace {

using Table = std::vector<std::vector<std::string>>;

// The largest first.
std::vector<TensorGroup> group_by_type(const Checkpoint& checkpoint) {
  std::vector<TensorGroup> groups;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    auto group = std::ranges::find(groups, tensor.type, &TensorGroup::type);
    if (group == groups.end()) group = groups.insert(group, {.type = tensor.type});
    ++group->tensors;
    group->values += tensor.rows * tensor.columns;
    group->bytes += tensor.size_bytes();
  }
  std::ranges::sort(groups, std::greater{}, &TensorGroup::bytes);
  return groups;
}

// The costliest first.
std::vector<WidenedGroup> group_widened(const Checkpoint& checkpoint) {
  std::vector<WidenedGroup> groups;
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    const TypeTraits* from = tensor.widened_from;
    if (from == nullptr || is_ngram_table(name)) continue;
    auto group = std::ranges::find_if(groups, [from, to = tensor.type](const WidenedGroup& each) {
      return each.from->type == from->type && each.to == to;
    });
    if (group == groups.end()) group = groups.insert(group, {.from = from, .to = tensor.type});
    ++group->tensors;
    group->stored_bytes += tensor.rows * tensor.columns / from->block_values * from->block_bytes;
    group->bytes += tensor.size_bytes();
  }
  std::ranges::sort(groups, std::greater{}, &WidenedGroup::added_bytes);
  return groups;
}

// What the terminal chat would add. It is not made: to open its folder would trim that.
CacheSetup planned_cache(const Settings& settings, const ModelFiles& files, const Device& device,
                         EngineOptions options) {
  if (!settings.cache.on.value_or(true)) return {};
  add_cache(settings, files, device, options);
  return {plan_memory(device, *files.checkpoint, options).cache, options.cache};
}

std::string format_count(int64_t count) {
  const auto value = static_cast<double>(count);
  if (value >= 1e9) return fmt::format("{:.2f} B", value / 1e9);
  return value >= 1e6 ? fmt::format("{:.1f} M", value / 1e6) : std::to_string(count);
}

Table fit_table(const InfoReport& report) {
  const MemoryFit& fit = report.fit;
  const auto need = [&](int context, size_t bytes) {
    return fmt::format("a context of {} takes {}, and {} is available on {}", context,
                       format_bytes(bytes), format_bytes(fit.available_bytes), report.device);
  };
  if (!report.plan) {
    return {{"fits", "no: " + need(fit.context, fit.needed_bytes)}, {"advice", fit.advice}};
  }
  const bool whole = fit.longest_context == report.config.context;
  return {
      {"fits", "yes: " + need(report.plan->capacity.context, report.plan->total_bytes())},
      {"context", fmt::format("up to {}, {}", fit.longest_context,
                              whole ? "all that the model was made for" : "for lack of memory")}};
}

std::string feed_forward_text(const ModelConfig& config) {
  const ExpertsShape& experts = config.experts;
  if (experts.count == 0) return fmt::format("feed-forward {}", config.feed_forward_width);
  return fmt::format("{} of {} experts of {}, and a shared one of {}", experts.used, experts.count,
                     experts.hidden, experts.shared_hidden);
}

Table architecture_table(const InfoReport& report) {
  const ModelConfig& config = report.config;
  Table table{
      {"architecture",
       fmt::format("{}, {} parameters, made for a context of {}", config.architecture,
                   format_count(report.parameters), config.context)},
      {"layers", fmt::format("{}, width {}, {}", config.layers.size(), config.width,
                             feed_forward_text(config))},
      {"vocabulary",
       fmt::format("{}, {} embedding", config.vocabulary, config.tied ? "tied" : "untied")},
      {"attention", fmt::format("layers: {}, with {} query and {} KV heads of {}",
                                config.count(Mixer::kAttention), config.attention.query_heads,
                                config.attention.kv_heads, config.attention.head_size)}};
  if (const int layers = config.count(Mixer::kGatedDelta); layers > 0) {
    const GatedDeltaShape& shape = config.gated_delta;
    table.push_back({"gated delta",
                     fmt::format("layers: {}, with {} key and {} value heads of {}", layers,
                                 shape.key_heads, shape.value_heads, GatedDeltaShape::kHeadSize)});
  }
  return table;
}

void print_section(const Table& table, std::string_view alignment) {
  print("\n");
  print_table(table, alignment);
}

void print_ops(const char* heading, const std::vector<OpRoute>& ops) {
  Table table{{heading, "count", "route"}};
  for (const OpRoute& op : ops) table.push_back({op.op, std::to_string(op.count), op.route});
  print_section(table, "<><");
}

void print_widened(const std::vector<WidenedGroup>& groups) {
  Table table{{"widened", "to", "tensors", "in the file", "added"}};
  for (const WidenedGroup& group : groups) {
    table.push_back({std::string(group.from->name), std::string(traits(group.to).name),
                     std::to_string(group.tensors), format_bytes(group.stored_bytes),
                     format_bytes(group.added_bytes())});
  }
  print_section(table, "<<>>>");
}

void print_report(const InfoReport& report) {
  if (report.setup) print_section(setup_table(*report.setup), "<<");
  print_section(architecture_table(report), "<<");

  Table types{{"type", "tensors", "parameters", "size"}};
  for (const TensorGroup& group : report.tensor_types) {
    types.push_back({std::string(traits(group.type).name), std::to_string(group.tensors),
                     format_count(group.values), format_bytes(group.bytes)});
  }
  print_section(types, "<>>>");
  if (!report.widened.empty()) print_widened(report.widened);

  if (report.setup) print_ops("op", report.ops);
  if (!report.drafter_ops.empty()) print_ops("drafter's op", report.drafter_ops);

  Table routes{{"route", "usable", "what it is"}};
  for (const RouteInfo& route : report.routes) {
    routes.push_back({route.name, route.usable ? "yes" : "no", route.summary});
  }
  print_section(routes, "<<<");
}

}  // namespace

// Whether the model fits follows from its headers, and is said at once. Routes are chosen as the
// weights are packed, so for those it is loaded.
Exit info(const Settings& settings) {
  const std::unique_ptr<Device> device = open_device(settings);
  const ModelFiles files(settings);
  const Checkpoint& checkpoint = *files.checkpoint;
  const EngineOptions options = engine_options(settings, files);
  InfoReport report{.path = files.path.string(),
                    .file_bytes = files.file_bytes(),
                    .device = device->name(),
                    .fit = measure_fit(*device, checkpoint, options),
                    .config = read_config(checkpoint),
                    .tensor_types = group_by_type(checkpoint),
                    .widened = group_widened(checkpoint),
                    .routes = device->routes()};
  for (const TensorGroup& group : report.tensor_types) report.parameters += group.values;
  CacheSetup cache;
  if (report.fit.fits()) {
    report.plan = plan_memory(*device, checkpoint, options);
    cache = planned_cache(settings, files, *device, options);
  }
  if (!settings.json) print_table(fit_table(report), "<<");

  if (report.plan && !settings.plan_only) {
    const LoadedEngine loaded(settings, *device, checkpoint, options);
    report.setup.emplace(settings, files, *device, loaded).cache = cache;
    report.ops = loaded.engine->model().routes();
    if (const Drafter* drafter = loaded.engine->drafter()) report.drafter_ops = drafter->routes();
  }
  if (settings.json) {
    print_json(report);
  } else {
    print_report(report);
  }
  if (!report.plan) fail("the model does not fit: {}", report.fit.advice);
  return Exit::kSuccess;
}

}  // namespace lockstep::cli
