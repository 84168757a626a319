#include <nlohmann/json.hpp>

#include "cli/reports.h"
#include "cli/terminal.h"

namespace lockstep::cli {
namespace {

using Json = nlohmann::ordered_json;

// For a terminal it is ASCII, since JSON lets U+0080 to U+009F, which steer one, stand as they are.
void print_object(const Json& object) {
  print("{}\n", object.dump(-1, ' ', is_terminal(Stream::kOutput), Json::error_handler_t::replace));
}

template <class Range, class Convert>
Json array_of(const Range& items, const Convert& convert) {
  Json array = Json::array();
  for (const auto& item : items) array.push_back(convert(item));
  return array;
}

const char* finish_name(FinishReason reason) {
  if (reason == FinishReason::kCancelled) return "cancelled";
  return reason == FinishReason::kLength || reason == FinishReason::kContext ? "length" : "stop";
}

Json alternatives(const Draw& draw, int count) {
  return array_of(std::span(draw.top).first(count), [](const TokenValue& entry) {
    return Json{{"token", entry.token}, {"logprob", entry.value}};
  });
}

Json setup_object(const Setup& setup) {
  const MemoryPlan& plan = setup.plan;
  return {{"version", LOCKSTEP_VERSION},
          {"model", setup.path},
          {"file_bytes", setup.file_bytes},
          {"load_seconds", setup.load_seconds},
          {"device", setup.device},
          {"device_used_bytes", setup.used_bytes},
          {"plan",
           {{"context", plan.capacity.context},
            {"lanes", plan.capacity.slots},
            {"prefill_chunk", plan.capacity.rows},
            {"kv", setup.kv},
            {"weight_bytes", plan.weight_bytes},
            {"state_bytes", plan.state_bytes},
            {"kv_bytes", plan.kv_bytes},
            {"working_bytes", plan.working_bytes},
            {"total_bytes", plan.total_bytes()}}}};
}

Json sizes_object(const ModelConfig& config) {
  Json sizes{{"layers", config.layers.size()},
             {"width", config.width},
             {"feed_forward_width", config.feed_forward_width},
             {"vocabulary", config.vocabulary},
             {"context", config.context},
             {"tied_embedding", config.tied},
             {"attention",
              {{"layers", config.count(Mixer::kAttention)},
               {"query_heads", config.attention.query_heads},
               {"kv_heads", config.attention.kv_heads},
               {"head_size", config.attention.head_size}}}};
  if (const int layers = config.count(Mixer::kGatedDelta); layers > 0) {
    sizes["gated_delta"] = {{"layers", layers},
                            {"key_heads", config.gated_delta.key_heads},
                            {"value_heads", config.gated_delta.value_heads},
                            {"head_size", GatedDeltaShape::kHeadSize}};
  }
  return sizes;
}

Json result_object(const BenchResult& result) {
  return {{"kind", result.kind_name()},
          {"length", result.length},
          {"depth", result.depth},
          {"lanes", result.lanes},
          {"tokens_per_second", result.tokens_per_second},
          {"samples", result.samples},
          {"ms_per_step", result.step_seconds * 1000},
          {"launches_per_step", result.step_launches},
          {"bytes_per_step", result.step_bytes},
          {"bandwidth_share", result.bandwidth_share},
          {"digest", result.digest},
          {"lane_0_digest", result.lane_0_digest}};
}

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json milliseconds(const std::optional<Percentiles>& seconds) {
  if (!seconds) return nullptr;
  return {{"p50", seconds->p50 * 1000}, {"p99", seconds->p99 * 1000}};
}

Json load_object(const LoadResult& result) {
  return {{"lanes", result.lanes},
          {"failures", result.failures},
          {"seconds", result.seconds},
          {"prompt_tokens", or_null(result.prompt_tokens)},
          {"goodput", result.goodput},
          {"request_tokens_per_second", or_null(result.decode_rate)},
          {"first_token_ms", milliseconds(result.first_token_seconds)},
          {"between_tokens_ms", milliseconds(result.between_tokens_seconds)},
          {"digest", or_null(result.digest)}};
}

}  // namespace

void print_json(const TokenizeReport& report) {
  print_object({{"tokens", report.tokens}, {"pieces", report.pieces}});
}

// A float is printed as the double of the same value, so it reads back exactly as either.
void print_json(const RunReport& report) {
  Json object{{"prompt_tokens", report.prompt},
              {"tokens", array_of(report.draws, [](const Draw& draw) { return draw.token; })},
              {"logprobs", array_of(report.draws, [](const Draw& draw) { return draw.logprob; })},
              {"text", report.text},
              {"reasoning", report.reasoning},
              {"finish_reason", finish_name(report.end.reason)},
              {"seed", report.end.seed},
              {"rounds", report.end.rounds},
              {"timings",
               {{"load_seconds", report.load_seconds},
                {"prefill_seconds", report.prefill_seconds},
                {"decode_seconds", report.decode_seconds},
                {"prefill_tokens_per_second", report.prefill_rate()},
                {"decode_tokens_per_second", report.decode_rate()}}}};
  if (report.top_logprobs > 0) {
    object["top_logprobs"] = array_of(
        report.draws, [&](const Draw& draw) { return alternatives(draw, report.top_logprobs); });
  }
  print_object(object);
}

void print_json(const InfoReport& report) {
  Json object = setup_object(report.setup);
  object["architecture"] = report.config.architecture;
  object["parameters"] = report.parameters;
  object["sizes"] = sizes_object(report.config);
  object["tensor_types"] = array_of(report.tensor_types, [](const TensorGroup& group) {
    return Json{{"type", traits(group.type).name},
                {"tensors", group.tensors},
                {"parameters", group.values},
                {"bytes", group.bytes}};
  });
  object["ops"] = array_of(report.ops, [](const OpRoute& op) {
    return Json{{"op", op.op}, {"route", op.route}, {"count", op.count}};
  });
  object["routes"] = array_of(report.routes, [](const RouteInfo& route) {
    return Json{{"name", route.name}, {"usable", route.usable}, {"summary", route.summary}};
  });
  print_object(object);
}

void print_json(const BenchReport& report) {
  Json object = setup_object(report.setup);
  object["bandwidth_bytes_per_second"] = report.bandwidth;
  object["results"] = array_of(report.results, result_object);
  print_object(object);
}

void print_json(const LoadReport& report) {
  print_object({{"version", LOCKSTEP_VERSION},
                {"url", report.url},
                {"model", report.plan.model},
                {"requests", report.plan.requests},
                {"reply_tokens", report.plan.reply_tokens},
                {"same_output", or_null(report.same_output())},
                {"results", array_of(report.results, load_object)}});
}

}  // namespace lockstep::cli
