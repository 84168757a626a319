#include "server/translation.h"

#include <algorithm>
#include <charconv>
#include <ctime>
#include <random>

namespace lockstep::server {
namespace {

std::optional<float> read_float(const Field& field, double least, double most) {
  if (!field) return std::nullopt;
  return static_cast<float>(field.number(least, most));
}

std::vector<TokenValue> read_logit_bias(const Field& field, int vocabulary) {
  std::vector<TokenValue> biases;
  for (const auto& [key, value] : field.members()) {
    Token token = -1;
    const char* begin = key.data();
    const char* end = begin + key.size();
    if (std::from_chars(begin, end, token).ptr != end || token < 0 || token >= vocabulary) {
      field.refuse(fmt::format("must have token ids from 0 to {} as its keys", vocabulary - 1));
    }
    biases.push_back({token, static_cast<float>(value.number(-100, 100))});
  }
  return biases;
}

// False for "none".
bool read_effort(const Field& field, Conversation& conversation) {
  const std::string& name = field.string();
  if (name == "none") return false;
  if (name == "minimal" || name == "low") {
    conversation.effort = Effort::kLow;
  } else if (name == "medium") {
    conversation.effort = Effort::kMedium;
  } else if (name == "high" || name == "xhigh" || name == "max") {
    conversation.effort = Effort::kHigh;
  } else {
    field.refuse("must be none, minimal, low, medium, high, xhigh or max");
  }
  return true;
}

std::string template_variables(const Field& arguments) {
  if (!arguments) return "";
  JsonObject variables;
  for (const auto& [name, value] : arguments.members()) {
    if (name == "tools" && value.size() > 0) refuse_tools(value);
    if (name != "enable_thinking" && name != "reasoning_effort") variables.add(name, value.json());
  }
  return variables.text();
}

}  // namespace

void read_sampling(const Field& root, const Service& service, ChatRequest& request) {
  SamplingOverrides& sampling = request.sampling;
  sampling.temperature = read_float(root["temperature"], 0, 100);
  sampling.top_p = read_float(root["top_p"], 0, 1);
  if (const Field top_k = root["top_k"]) sampling.top_k = std::max(top_k.integer(-1), 0);
  sampling.min_p = read_float(root["min_p"], 0, 1);
  sampling.repetition_penalty = read_float(root["repetition_penalty"], 0.01, 100);
  sampling.presence_penalty = read_float(root["presence_penalty"], -2, 2);
  sampling.frequency_penalty = read_float(root["frequency_penalty"], -2, 2);
  sampling.logit_bias = read_logit_bias(root["logit_bias"], service.limits.vocabulary);
  if (const Field seed = root["seed"]) request.seed = seed.bits();
  request.ignore_eos = root["ignore_eos"].boolean_or(false);
}

std::vector<std::string> read_stop_strings(const Field& field) {
  if (field.is_string()) return {field.string()};
  if (field && !field.is_array()) field.refuse("must be a string or an array of strings");
  std::vector<std::string> strings(field.size());
  for (size_t index = 0; index < strings.size(); ++index) strings[index] = field.at(index).string();
  return strings;
}

void read_thinking(const Field& root, Conversation& conversation) {
  const Field arguments = root["chat_template_kwargs"];
  const Field reasoning = root["reasoning"];
  conversation.variables = template_variables(arguments);
  // This one is the effort of the whole reply, and comes also with requests that do not think.
  if (const Field effort = root["output_config"]["effort"]) {
    if (!read_effort(effort, conversation)) conversation.thinking = false;
  }
  for (const Field& effort :
       {reasoning["effort"], root["reasoning_effort"], arguments["reasoning_effort"]}) {
    if (effort) conversation.thinking = read_effort(effort, conversation);
  }
  if (const Field type = root["thinking"]["type"]) {
    if (!type.is("enabled") && !type.is("adaptive") && !type.is("disabled")) {
      type.refuse("must be enabled, adaptive or disabled");
    }
    conversation.thinking = !type.is("disabled");
  }
  for (const Field& enabled :
       {reasoning["enabled"], root["enable_thinking"], arguments["enable_thinking"]}) {
    if (enabled) conversation.thinking = enabled.boolean();
  }
}

std::vector<Token> read_tokens(const Field& field, int vocabulary) {
  std::vector<Token> tokens(field.size());
  for (size_t index = 0; index < tokens.size(); ++index) {
    tokens[index] = field.at(index).integer(0, vocabulary - 1);
  }
  return tokens;
}

std::string omitted_note(std::string_view kind) {
  return fmt::format("[{} omitted: this model reads only text]", kind);
}

void refuse_tools(const Field& field) {
  field.refuse("needs tool calling, which this server does not support");
}

void refuse_structured_output(const Field& field) {
  field.refuse("needs structured output, which this server does not support");
}

void require_plain_text(const Field& format) {
  if (format && format["type"].string() != "text") refuse_structured_output(format);
}

std::string model_named(const Field& root, const Service& service) {
  // Every event of a stream repeats it.
  constexpr size_t kMaxBytes = 1024;
  const Field field = root["model"];
  std::string name = field.string_or(service.model_name);
  if (name.size() > kMaxBytes) field.refuse(fmt::format("is longer than {} bytes", kMaxBytes));
  return name;
}

std::string fresh_id(std::string_view prefix) {
  constexpr std::string_view kSymbols =
      "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
  std::random_device source;
  std::uniform_int_distribution<size_t> pick(0, kSymbols.size() - 1);
  std::string id(prefix);
  std::generate_n(std::back_inserter(id), 24, [&] { return kSymbols[pick(source)]; });
  return id;
}

int64_t unix_time() { return std::time(nullptr); }

}  // namespace lockstep::server
