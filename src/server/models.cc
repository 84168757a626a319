// GET /v1/models and /v1/models/{id}. OpenAI's clients, Anthropic's and Codex ask at the same path,
// and each reads its own members of the answer.
#include <array>
#include <ctime>

#include "server/json.h"
#include "server/routes.h"

namespace lockstep::server {
namespace {

std::string iso_time(std::time_t time) {
  std::tm parts{};
  gmtime_r(&time, &parts);
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%FT%TZ", &parts)};
}

JsonObject model_entry(const Service& service, std::string_view id) {
  return {{"id", id},
          {"object", "model"},
          {"created", service.started},
          {"owned_by", "lockstep"},
          {"max_model_len", service.limits.context},
          {"context_length", service.limits.context},
          {"type", "model"},
          {"display_name", service.model_name},
          {"created_at", iso_time(service.started)},
          {"max_input_tokens", service.limits.context}};
}

// Codex drops the whole catalogue if an entry lacks a member that it requires. One of them is the
// system prompt, which it then uses in place of its own.
JsonObject codex_entry(const Service& service) {
  constexpr std::string_view kInstructions =
      "You are a coding agent in the user's workspace. Use the tools that you are given to read "
      "the code, make the change that is asked for, and check it. Then say briefly what you did.";
  JsonArray efforts;
  for (const char* effort : {"none", "low", "medium", "high"}) {
    efforts.add(JsonObject{{"effort", effort}, {"description", effort}});
  }
  return {{"slug", service.model_name},
          {"display_name", service.model_name},
          {"description", "Served by Lockstep"},
          {"context_window", service.limits.context},
          {"max_context_window", service.limits.context},
          {"input_modalities", JsonArray{"text"}},
          {"base_instructions", kInstructions},
          {"supported_reasoning_levels", efforts},
          {"supports_reasoning_summaries", true},
          {"supports_parallel_tool_calls", true},
          {"apply_patch_tool_type", "freeform"},
          {"support_verbosity", false},
          {"supported_in_api", true},
          {"experimental_supported_tools", JsonArray()},
          {"shell_type", "shell_command"},
          {"truncation_policy", JsonObject{{"mode", "bytes"}, {"limit", 10000}}},
          {"visibility", "list"},
          {"priority", 0}};
}

}  // namespace

void list_models(const Service& service, Exchange& exchange) {
  JsonArray entries = {model_entry(service, service.model_name)};
  std::string last_id = service.model_name;
  // Claude Code offers only the ids that start with "claude" or "anthropic".
  if (exchange.header("anthropic-version")) {
    last_id = "anthropic/" + service.model_name;
    entries.add(model_entry(service, last_id));
  }
  const JsonObject list = {{"object", "list"},   {"data", entries},
                           {"has_more", false},  {"first_id", service.model_name},
                           {"last_id", last_id}, {"models", JsonArray{codex_entry(service)}}};
  exchange.respond(200, kJsonType, list.text());
}

// A request may call the model by any name, so any name has its limits.
void describe_model(const Service& service, Exchange& exchange) {
  const std::string_view id = exchange.path().substr(std::string_view("/v1/models/").size());
  exchange.respond(200, kJsonType, model_entry(service, id).text());
}

}  // namespace lockstep::server
