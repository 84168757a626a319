#include "server/translation.h"

#include <algorithm>
#include <charconv>
#include <ctime>
#include <random>
#include <unordered_set>

#include "chat/normalise.h"

namespace lockstep::server {
namespace {

std::optional<float> read_float(const Field& field, double least, double most) {
  if (!field) return std::nullopt;
  return static_cast<float>(field.number(least, most));
}

std::vector<TokenValue> read_logit_bias(const Field& field, int vocabulary) {
  std::vector<TokenValue> biases;
  std::unordered_set<Token> seen;
  for (const auto& [key, value] : field.members()) {
    Token token = -1;
    const char* begin = key.data();
    const char* end = begin + key.size();
    if (std::from_chars(begin, end, token).ptr != end || token < 0 || token >= vocabulary) {
      field.refuse(fmt::format("must have token ids from 0 to {} as its keys", vocabulary - 1));
    }
    if (!seen.insert(token).second) field.refuse(fmt::format("holds the token {} twice", token));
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

bool is_set_by_server(std::string_view variable) {
  constexpr std::string_view kNames[] = {"messages",  "documents", "bos_token",
                                         "eos_token", "pad_token", "unk_token"};
  return std::ranges::count(kNames, variable) > 0;
}

std::string template_variables(const Field& arguments) {
  // A template's objects keep their order, and take more than linear time to build.
  constexpr size_t kMaxBytes = 64 << 10;
  if (!arguments) return "";
  JsonObject variables;
  for (const auto& [name, value] : arguments.members()) {
    if (name == "tools" && value.size() > 0) value.refuse("belongs at the top of the request");
    if (is_set_by_server(name) || (name == "add_generation_prompt" && !value.boolean())) {
      value.refuse("is set by the server, and a request cannot change it");
    }
    if (name != "enable_thinking" && name != "reasoning_effort" && name != "tools") {
      variables.add(name, value.json());
    }
  }
  std::string text = variables.text();
  if (text.size() > kMaxBytes) {
    arguments.refuse(fmt::format("must be at most {} bytes of JSON", kMaxBytes));
  }
  return text;
}

void read_openai_part(const Field& part, std::string& text) {
  const Field type = part.required()["type"];
  const std::string& name = type.string();
  if (name == "text" || name == "input_text" || name == "output_text") {
    return add_paragraph(text, part["text"].string());
  }
  if (name == "refusal") return add_paragraph(text, part["refusal"].string());
  for (const std::string_view kind : {"image", "audio", "video", "file"}) {
    // As in image_url and input_audio.
    if (name.find(kind) != std::string::npos) return add_paragraph(text, omitted_note(kind));
  }
  type.refuse("must name text, a refusal, an image, audio, video or a file");
}

}  // namespace

void read_sampling(const Field& root, int vocabulary, ChatRequest& request) {
  SamplingOverrides& sampling = request.sampling;
  sampling.temperature = read_float(root["temperature"], 0, 100);
  sampling.top_p = read_float(root["top_p"], 0, 1);
  if (const Field top_k = root["top_k"]) sampling.top_k = std::max(top_k.integer(-1), 0);
  sampling.min_p = read_float(root["min_p"], 0, 1);
  sampling.repetition_penalty = read_float(root["repetition_penalty"], 0.01, 100);
  sampling.presence_penalty = read_float(root["presence_penalty"], -2, 2);
  sampling.frequency_penalty = read_float(root["frequency_penalty"], -2, 2);
  sampling.logit_bias = read_logit_bias(root["logit_bias"], vocabulary);
  if (const Field seed = root["seed"]) request.seed = seed.bits();
  request.ignore_eos = root["ignore_eos"].boolean_or(false);
}

std::vector<std::string> read_stop_strings(const Field& field) {
  // ChatModel::prepare() has the same limits, but cannot name the field.
  if (field && !field.is_string() && !field.is_array()) {
    field.refuse("must be a string or an array of strings");
  }
  if (field.is_array() && field.size() > kMaxStopStrings) {
    field.refuse(fmt::format("must hold at most {} strings", kMaxStopStrings));
  }
  const std::vector<Field> entries = field.is_string() ? std::vector{field} : field.elements();
  std::vector<std::string> strings;
  strings.reserve(entries.size());
  for (const Field& entry : entries) {
    if (entry.string().size() > kMaxStopBytes) {
      entry.refuse(fmt::format("is longer than {} bytes", kMaxStopBytes));
    }
    strings.push_back(entry.string());
  }
  return strings;
}

std::optional<int> read_token_limit(const Field& field) {
  const std::optional<int> limit = field.optional_integer(-1);
  return limit == -1 ? std::nullopt : limit;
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
  for (const Field& budget : {root["thinking"]["budget_tokens"], root["max_think_tokens"]}) {
    if (budget) conversation.think_budget = read_token_limit(budget);
  }
}

std::vector<Field> list_entries(const Field& field) {
  constexpr size_t kMaxEntries = 65536;
  if (field.size() > kMaxEntries) {
    field.refuse(fmt::format("must hold at most {} entries", kMaxEntries));
  }
  return field.elements();
}

const std::string& read_role(const Field& field) {
  const std::string& role = field.string();
  if (role != "user" && role != "assistant" && role != "system" && role != "developer") {
    field.refuse("must be user, assistant, system or developer");
  }
  return role;
}

Message& turn_of(const std::string& role, std::vector<Message>& messages) {
  if (messages.empty() || messages.back().role != role) messages.push_back({role});
  return messages.back();
}

bool can_be_continued(const Message& message) {
  return message.role == "assistant" && message.calls.empty();
}

void read_content(const Field& content, std::string& text,
                  const std::function<void(const Field&)>& read_part) {
  if (content.is_string()) return add_paragraph(text, content.string());
  if (!content.required().is_array()) content.refuse("must be a string or an array");
  for (size_t index = 0; index < content.size(); ++index) read_part(content.at(index));
}

void read_openai_content(const Field& content, std::string& text) {
  read_content(content, text, [&](const Field& part) { read_openai_part(part, text); });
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

std::optional<std::string> read_format(const Field& format) {
  if (!format) return std::nullopt;
  const Field type = format["type"];
  if (type.string() == "text") return std::nullopt;
  if (!type.is("json_object") && !type.is("json_schema")) {
    type.refuse("must be text, json_object or json_schema");
  }
  // Chat nests it. llama.cpp's clients put one beside json_object too.
  const Field schema = (format["json_schema"] ? format["json_schema"] : format)["schema"];
  if (!schema && type.is("json_object")) return R"({"type":"object"})";
  if (!schema.required().is_object() && !schema.is_boolean()) schema.refuse("must be an object");
  return schema.json().text();
}

PreparedRequest prepare(const Service& service, const ChatRequest& request, const Field& format) {
  try {
    return service.chat.prepare(request);
  } catch (const BadSchema& error) {
    format.refuse(fmt::format("cannot be enforced: {}", error.what()));
  }
}

std::string model_named(const Field& root, const Service& service) {
  // Every event of a stream repeats it.
  constexpr size_t kMaxBytes = 1024;
  const Field field = root["model"];
  std::string name = field.string_or(service.model_name);
  if (name.size() > kMaxBytes) field.refuse(fmt::format("is longer than {} bytes", kMaxBytes));
  return name;
}

JsonObject draft_counts(size_t drafted, size_t accepted) {
  return {{"drafted_tokens", drafted}, {"accepted_tokens", accepted}};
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
