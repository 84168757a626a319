#include <algorithm>
#include <functional>

#include "base/units.h"
#include "cli/caching.h"
#include "cli/reports.h"
#include "cli/terminal.h"
#include "cli/verbs.h"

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
    if (from == nullptr) continue;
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

Table architecture_table(const InfoReport& report) {
  const ModelConfig& config = report.config;
  Table table{
      {"architecture",
       fmt::format("{}, {} parameters, made for a context of {}", config.architecture,
                   format_count(report.parameters), config.context)},
      {"layers", fmt::format("{}, width {}, feed-forward {}", config.layers.size(), config.width,
                             config.feed_forward_width)},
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
  print_setup(report.setup);
  print_section(architecture_table(report), "<<");

  Table types{{"type", "tensors", "parameters", "size"}};
  for (const TensorGroup& group : report.tensor_types) {
    types.push_back({std::string(traits(group.type).name), std::to_string(group.tensors),
                     format_count(group.values), format_bytes(group.bytes)});
  }
  print_section(types, "<>>>");
  if (!report.widened.empty()) print_widened(report.widened);

  print_ops("op", report.ops);
  if (!report.drafter_ops.empty()) print_ops("drafter's op", report.drafter_ops);

  Table routes{{"route", "usable", "what it is"}};
  for (const RouteInfo& route : report.routes) {
    routes.push_back({route.name, route.usable ? "yes" : "no", route.summary});
  }
  print_section(routes, "<<<");
}

}  // namespace

// Routes are chosen as the weights are packed, so this loads the model.
Exit info(const Settings& settings) {
  const std::unique_ptr<Device> device = open_device(settings);
  const ModelFiles files(settings);
  const EngineOptions options = engine_options(settings, files);
  const CacheSetup cache = planned_cache(settings, files, *device, options);
  const LoadedEngine loaded(settings, *device, *files.checkpoint, options);
  const Model& model = loaded.engine->model();

  InfoReport report{.setup = Setup(settings, files, *device, loaded),
                    .config = model.config(),
                    .tensor_types = group_by_type(*files.checkpoint),
                    .widened = group_widened(*files.checkpoint),
                    .ops = model.routes(),
                    .routes = device->routes()};
  report.setup.cache = cache;
  if (const Drafter* drafter = loaded.engine->drafter()) report.drafter_ops = drafter->routes();
  for (const TensorGroup& group : report.tensor_types) report.parameters += group.values;
  if (settings.json) {
    print_json(report);
  } else {
    print_report(report);
  }
  return Exit::kSuccess;
}

}  // namespace lockstep::cli
