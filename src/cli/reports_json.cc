#include "base/letter_case.h"
#include "cli/doctor.h"
#include "cli/json_output.h"
#include "cli/reports.h"
#include "cli/terminal.h"
#include "doctor/advice.h"

namespace lockstep::cli {
namespace {

using Json = nlohmann::ordered_json;

template <class Range, class Convert>
Json array_of(const Range& items, const Convert& convert) {
  Json array = Json::array();
  for (const auto& item : items) array.push_back(convert(item));
  return array;
}

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json path_or_null(const std::string& path) { return path.empty() ? Json() : Json(path); }

Json tier_or_null(const CacheReport& cache) {
  return cache.reused > 0 ? Json(tier_name(cache.tier)) : Json();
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

Json drafter_object(const DrafterSetup& drafter) {
  const DraftOptions& options = drafter.options;
  return {{"name", drafter.name},
          {"model", path_or_null(drafter.path)},
          {"width", options.width == 0 ? Json("auto") : Json(options.width)},
          {"branches", options.branches},
          {"lookup", options.lookup},
          {"weight_bytes", drafter.weight_bytes},
          {"state_bytes", drafter.state_bytes},
          {"kv_bytes", drafter.kv_bytes}};
}

Json op_object(const OpRoute& op) {
  return {{"op", op.op}, {"route", op.route}, {"count", op.count}};
}

Json cache_plan_object(const CacheSetup& cache) {
  const CachePlan& plan = cache.plan;
  if (!plan.on) return nullptr;
  return {{"checkpoint_bytes", plan.checkpoint_bytes},
          {"cells", plan.cells},
          {"idle_tokens", int64_t{plan.idle_pages} * kPageTokens},
          {"host_bytes", plan.host_bytes},
          {"folder", path_or_null(cache.options.folder)},
          {"disk_bytes", cache.options.disk_bytes}};
}

Json cache_use_object(const CacheUse& use, size_t prompt_tokens) {
  const bool differs = use.matched > 0 && std::cmp_less(use.matched, prompt_tokens);
  return {{"reused_tokens", use.reused},
          {"matched_tokens", use.matched},
          {"evicted_tokens", use.evicted},
          {"tier", tier_or_null(use)},
          {"first_difference",
           differs ? Json{{"token", use.matched}, {"message", or_null(use.message)}} : Json()}};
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
            {"kv", setup.numerics.kv},
            {"prefill_activations", setup.numerics.prefill_activations},
            {"attention_sidecar", path_or_null(setup.numerics.attention_sidecar)},
            {"weight_bytes", plan.weight_bytes},
            {"state_bytes", setup.state_bytes()},
            {"kv_bytes", plan.kv_bytes},
            {"working_bytes", plan.working_bytes},
            {"total_bytes", plan.total_bytes()}}},
          {"drafter", drafter_object(setup.drafter)},
          {"cache", cache_plan_object(setup.cache)}};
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
  if (const ExpertsShape& experts = config.experts; experts.count > 0) {
    sizes["experts"] = {{"count", experts.count},
                        {"used", experts.used},
                        {"width", experts.hidden},
                        {"shared_width", experts.shared_hidden}};
  }
  return sizes;
}

Json fit_object(const InfoReport& report) {
  const MemoryFit& fit = report.fit;
  return {{"fits", fit.fits()},
          {"context", report.plan ? report.plan->capacity.context : fit.context},
          {"needed_bytes", report.plan ? report.plan->total_bytes() : fit.needed_bytes},
          {"available_bytes", fit.available_bytes},
          {"longest_context", fit.longest_context},
          {"advice", fit.fits() ? Json() : Json(fit.advice)}};
}

Json version_or_null(int cuda_version) {
  return cuda_version > 0 ? Json(doctor::version_name(cuda_version)) : Json();
}

Json gpu_object(const std::optional<cuda::Gpu>& gpu) {
  if (!gpu) return nullptr;
  const auto if_usable = [&](const Json& value) {
    return gpu->card.architecture > 0 ? value : Json();
  };
  return {{"name", gpu->name},
          {"capability", gpu->capability},
          {"memory_bytes", gpu->memory_bytes},
          {"multiprocessors", if_usable(gpu->card.multiprocessors)},
          {"shared_bytes", if_usable(gpu->card.shared_bytes)},
          {"kernels", if_usable(kernels_name(gpu->card))}};
}

Json finding_object(const doctor::Finding& finding) {
  return {{"name", finding.route},
          {"result", result_name(finding.result)},
          {"difference", or_null(finding.difference)},
          {"tolerance", finding.difference ? Json(finding.tolerance) : Json()},
          {"detail", finding.detail}};
}

Json round_object(const BenchResult& result) {
  if (!result.round) return nullptr;
  const BenchRound& round = *result.round;
  return {{"ms", result.step_seconds * 1000},
          {"draft_ms", round.phases.draft * 1000},
          {"verify_ms", round.phases.verify * 1000},
          {"commit_ms", round.phases.commit * 1000},
          {"host_ms", round.host_seconds * 1000},
          {"launches", result.step_launches},
          {"drafted", round.drafted},
          {"tokens", round.tokens}};
}

Json figures_object(const profile::OpSummary& op, const profile::Limits& limits) {
  return {{"calls", op.calls},
          {"launches", op.launches},
          {"ms", op.seconds * 1000},
          {"gap_ms", op.gap_seconds * 1000},
          {"bytes", op.bytes},
          {"flops", op.flops},
          {"bandwidth_share", or_null(op.bandwidth_share(limits))},
          {"teraflops", or_null(op.teraflops())},
          {"peak_share", or_null(op.peak_share(limits))}};
}

Json profile_object(const profile::Summary& step, const profile::Limits& limits) {
  const auto named = [&](const profile::OpSummary& op) {
    Json object{{"phase", op.phase}, {"op", op.op}, {"shape", op.shape}, {"route", op.route}};
    object.update(figures_object(op, limits));
    return object;
  };
  return {{"steps", step.steps},
          {"rows", step.rows},
          {"ms", step.seconds * 1000},
          {"host_ms", step.host_seconds() * 1000},
          {"clock_mhz", or_null(step.megahertz)},
          {"power_watts", or_null(step.watts)},
          {"total", figures_object(step.total, limits)},
          {"ops", array_of(step.ops, named)}};
}

Json result_object(const BenchResult& result, bool forced, const profile::Limits& limits) {
  return {{"kind", result.kind_name()},
          {"length", result.length},
          {"depth", result.depth},
          {"lanes", result.lanes},
          {"tokens_per_second", result.tokens_per_second},
          {"forced", forced && result.round},
          {"samples", result.samples},
          {"ms_per_step", result.step_seconds * 1000},
          {"launches_per_step", result.step_launches},
          {"bytes_per_step", result.step_bytes},
          {"bandwidth_share", result.bandwidth_share},
          {"round", round_object(result)},
          {"digest", or_null(result.digest)},
          {"lane_0_digest", or_null(result.lane_0_digest)},
          {"profile", result.profile ? profile_object(*result.profile, limits) : Json()}};
}

Json turn_object(const TurnResult& turn) {
  return {{"length", turn.length},
          {"depth", turn.depth},
          {"restart", turn.restart},
          {"first_token_ms", turn.seconds * 1000},
          {"samples", array_of(turn.samples, [](double seconds) { return seconds * 1000; })},
          {"reused_tokens", turn.cache.reused},
          {"tier", tier_or_null(turn.cache)}};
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
          {"cached_tokens", result.cached_tokens},
          {"goodput", result.goodput},
          {"request_tokens_per_second", or_null(result.decode_rate)},
          {"first_token_ms", milliseconds(result.first_token_seconds)},
          {"between_tokens_ms", milliseconds(result.between_tokens_seconds)},
          {"digest", or_null(result.digest)}};
}

Json difference_object(const std::optional<Difference>& difference) {
  if (!difference) return nullptr;
  return {{"request", difference->request},
          {"position", difference->position},
          {"field", difference->field},
          {"expected", difference->expected},
          {"actual", difference->actual}};
}

Json hits_object(const std::optional<CacheHits>& count) {
  if (!count) return nullptr;
  return {{"tier", tier_name(count->tier)},
          {"hits", count->hits},
          {"expected_hits", count->wanted},
          {"reused_tokens", count->reused_tokens}};
}

Json check_object(const CheckResult& check) {
  return {{"name", check.name},
          {"same", !check.difference},
          {"drafted_tokens", check.drafted},
          {"accepted_tokens", check.accepted},
          {"weak", check.weak()},
          {"cache", hits_object(check.cache)},
          {"difference", difference_object(check.difference)}};
}

Json estimate_object(const Estimate& estimate) {
  return {{"value", estimate.value}, {"standard_error", or_null(estimate.error)}};
}

Json scored_side(const EvalSide& side, const Estimate& perplexity) {
  Json object = side_object(side);
  object["perplexity"] = estimate_object(perplexity);
  return object;
}

Json divergence_object(const Divergence& divergence) {
  return {{"perplexity_ratio", estimate_object(divergence.perplexity_ratio)},
          {"kl_mean", estimate_object(divergence.mean)},
          {"kl_p99", estimate_object(divergence.p99)},
          {"top_token_agreement", estimate_object(divergence.agreement)}};
}

}  // namespace

// For a terminal it is ASCII, since JSON lets U+0080 to U+009F, which steer one, stand as they are.
void print_object(const Json& object) {
  print("{}\n", object.dump(-1, ' ', is_terminal(Stream::kOutput), Json::error_handler_t::replace));
}

Json side_object(const EvalSide& side) {
  return {{"model", side.path},
          {"quant", side.quant ? Json(lower_case(traits(*side.quant).name)) : Json()},
          {"device", side.device},
          {"kv", side.numerics.kv},
          {"prefill_activations", side.numerics.prefill_activations},
          {"attention_sidecar", path_or_null(side.numerics.attention_sidecar)}};
}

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
              {"drafted_tokens", report.end.drafted},
              {"accepted_tokens", report.end.accepted},
              {"cache", cache_use_object(report.end.cache, report.prompt.size())},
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
  Json object = report.setup ? setup_object(*report.setup)
                             : Json{{"version", LOCKSTEP_VERSION},
                                    {"model", report.path},
                                    {"file_bytes", report.file_bytes},
                                    {"device", report.device}};
  object["fit"] = fit_object(report);
  object["architecture"] = report.config.architecture;
  object["parameters"] = report.parameters;
  object["sizes"] = sizes_object(report.config);
  object["tensor_types"] = array_of(report.tensor_types, [](const TensorGroup& group) {
    return Json{{"type", traits(group.type).name},
                {"tensors", group.tensors},
                {"parameters", group.values},
                {"bytes", group.bytes}};
  });
  object["widened"] = array_of(report.widened, [](const WidenedGroup& group) {
    return Json{{"from", group.from->name}, {"to", traits(group.to).name},
                {"tensors", group.tensors}, {"stored_bytes", group.stored_bytes},
                {"bytes", group.bytes},     {"added_bytes", group.added_bytes()}};
  });
  if (report.setup) {
    object["ops"] = array_of(report.ops, op_object);
    object["drafter"]["ops"] = array_of(report.drafter_ops, op_object);
  }
  object["routes"] = array_of(report.routes, [](const RouteInfo& route) {
    return Json{{"name", route.name}, {"usable", route.usable}, {"summary", route.summary}};
  });
  print_object(object);
}

void print_json(const DoctorReport& report) {
  const cuda::Installation& found = report.installation;
  print_object({{"version", LOCKSTEP_VERSION},
                {"ok", report.failures.empty()},
                {"cuda", version_or_null(found.toolkit)},
                {"architectures", found.architectures},
                {"driver", version_or_null(found.driver)},
                {"gpu", gpu_object(found.gpu)},
                {"gpu_obstacle", or_null(found.obstacle)},
                {"device", report.device},
                {"free_bytes", report.free_bytes},
                {"routes", array_of(report.findings, finding_object)},
                {"advice", report.advice}});
}

void print_json(const BenchReport& report) {
  Json object = setup_object(report.setup);
  object["bandwidth_bytes_per_second"] = report.limits.bandwidth;
  object["peak_teraflops"] = or_null(report.limits.teraflops);
  const std::optional<int> forced = report.setup.drafter.options.forced;
  object["forced_accepted"] = or_null(forced);
  object["results"] = array_of(report.results, [&](const BenchResult& result) {
    return result_object(result, forced.has_value(), report.limits);
  });
  object["turns"] = array_of(report.turns, turn_object);
  object["schema"] = path_or_null(report.schema_file);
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

void print_json(const VerifyReport& report) {
  print_object({{"version", LOCKSTEP_VERSION},
                {"model", report.path},
                {"device", report.device},
                {"requests", report.requests},
                {"cache_requests", report.cache_requests},
                {"reply_tokens", report.reply_tokens},
                {"forced_accepted", or_null(report.forced)},
                {"same", report.same()},
                {"checks", array_of(report.checks, check_object)}});
}

void print_json(const EvalReport& report) {
  Json object{{"version", LOCKSTEP_VERSION}};
  object.update(scored_side(report.model, report.quality.perplexity));
  const std::optional<Divergence>& divergence = report.quality.divergence;
  const bool compared = report.reference && divergence;
  object["reference"] =
      compared ? scored_side(*report.reference, divergence->reference_perplexity) : Json();
  object["comparison"] = compared ? divergence_object(*divergence) : Json();
  object["text"] = {{"tokens", report.text_tokens},
                    {"context", report.context},
                    {"windows", report.windows},
                    {"scored_tokens", report.windows * report.scored}};
  object["seconds"] = report.seconds;
  print_object(object);
}

}  // namespace lockstep::cli
