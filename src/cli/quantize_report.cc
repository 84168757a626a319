#include "cli/quantize_report.h"

#include <map>
#include <nlohmann/json.hpp>

#include "base/units.h"
#include "cli/terminal.h"

namespace lockstep::cli {
namespace {

using Json = nlohmann::ordered_json;

struct Share {
  int tensors = 0;
  int64_t values = 0;
};

// The containers keep norms and the like in types of their own choice.
std::map<std::string_view, Share> shares_by_type(const QuantizeReport& report) {
  std::map<std::string_view, Share> shares;
  for (const auto& [name, info] : report.types.tensors) {
    const TypeTraits& type = traits(info.type);
    Share& share = shares[type.block_values > 1 ? type.name : "unquantised"];
    ++share.tensors;
    share.values += info.rows * info.columns;
  }
  return shares;
}

int64_t parameters(const QuantizeReport& report) {
  int64_t values = 0;
  for (const auto& [type, share] : shares_by_type(report)) values += share.values;
  return values;
}

double bits_per_weight(const QuantizeReport& report) {
  return 8.0 * static_cast<double>(report.file_bytes) / static_cast<double>(parameters(report));
}

}  // namespace

void print_text(const QuantizeReport& report) {
  std::string types;
  for (const auto& [type, share] : shares_by_type(report)) {
    types += fmt::format("{}{} {}", types.empty() ? "" : ", ", share.tensors, type);
  }
  std::vector<std::vector<std::string>> rows{
      {"output", report.output},
      {"format", fmt::format("{} in {}", report.mix.name, report.mix.is_gguf() ? "GGUF" : "HFQM")},
      {"size", fmt::format("{}, {:.2f} bits per weight", format_bytes(report.file_bytes),
                           bits_per_weight(report))},
      {"tensors", types}};
  if (const auto& calibration = report.calibration) {
    rows.push_back(
        {"calibration", fmt::format("{} matrices, on {}, in {:.1f} s", calibration->matrices,
                                    calibration->device, calibration->seconds)});
  }
  rows.push_back({"time", fmt::format("{:.1f} s", report.seconds)});
  print_table(rows, "<<");
}

void print_json(const QuantizeReport& report) {
  Json types = Json::object();
  for (const auto& [type, share] : shares_by_type(report)) {
    types[std::string(type)] = {{"tensors", share.tensors}, {"parameters", share.values}};
  }
  Json calibration;
  if (report.calibration) {
    calibration = {{"text_tokens", report.calibration->text_tokens},
                   {"matrices", report.calibration->matrices},
                   {"device", report.calibration->device},
                   {"seconds", report.calibration->seconds}};
  }
  const Json object{{"version", LOCKSTEP_VERSION},
                    {"model", report.model},
                    {"output", report.output},
                    {"format", report.mix.is_gguf() ? "gguf" : "hfqm"},
                    {"quant", report.mix.name},
                    {"file_bytes", report.file_bytes},
                    {"parameters", parameters(report)},
                    {"bits_per_weight", bits_per_weight(report)},
                    {"types", types},
                    {"fallbacks", report.types.fallbacks},
                    {"calibration", calibration},
                    {"seconds", report.seconds}};
  print("{}\n", object.dump(-1, ' ', true, Json::error_handler_t::replace));
}

}  // namespace lockstep::cli
