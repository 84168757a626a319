#include "cli/load/completions.h"

#include <nlohmann/json.hpp>
#include <optional>
#include <random>

#include "base/error.h"
#include "cli/load/event_reader.h"
#include "cli/stopwatch.h"
#include "cli/values.h"

namespace lockstep::cli {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxListBytes = 16 << 20;
constexpr size_t kMaxTokenBytes = 1024;  // bounds the reply of a server that never stops
constexpr size_t kQuotedBytes = 300;

const Json& null_json() {
  static const Json null;
  return null;
}

// Null if it is absent, or `object` is not an object.
const Json& member(const Json& object, const char* name) {
  const auto found = object.find(name);
  return found == object.end() ? null_json() : *found;
}

// Null if there is none.
const Json& first_of(const Json& object, const char* name) {
  const Json& array = member(object, name);
  return array.is_array() && !array.empty() ? array.front() : null_json();
}

std::string_view text_of(const Json& value) {
  return value.is_string() ? std::string_view(value.get_ref<const std::string&>()) : "";
}

std::string_view excerpt(std::string_view text) { return trimmed(text).substr(0, kQuotedBytes); }

// The message of an error in OpenAI's shape, or else the start of the text.
std::string error_message(std::string_view body) {
  const Json object = Json::parse(body, nullptr, false);
  const std::string_view message = text_of(member(member(object, "error"), "message"));
  return std::string(excerpt(message.empty() ? body : message));
}

// Empty if the call succeeded.
std::string failure_of(const HttpCall& call) {
  if (call.status == 0 || call.status == 200) return call.failure;
  return fmt::format("HTTP {}{}{}{}", call.status, call.refusal.empty() ? "" : ": ",
                     error_message(call.refusal), call.status == 401 ? " (see --api-key)" : "");
}

// A server that knows `cache_salt` then reads the whole prompt, whatever it has seen before.
std::string new_salt() {
  static std::mt19937_64 random(std::random_device{}());
  return fmt::format("{:016x}", random());
}

std::string request_body(const std::string& model, const std::string& prompt, int tokens) {
  Json body;
  body["model"] = model;
  body["prompt"] = prompt;
  body["max_tokens"] = tokens;
  body["temperature"] = 0;
  body["ignore_eos"] = true;
  body["cache_salt"] = new_salt();
  body["stream"] = true;
  body["stream_options"]["include_usage"] = true;
  return body.dump(-1, ' ', false, Json::error_handler_t::replace);
}

class StreamReader {
 public:
  explicit StreamReader(int tokens) : wanted_(tokens) {}

  void push(std::string_view bytes, double seconds) {
    for (const std::string& data : events_.push(bytes)) {
      if (!data.empty() && data != "[DONE]") read_chunk(data, seconds);
    }
  }

  Completion finish(const HttpCall& call) {
    completion_.failure = failure_of(call);
    if (completion_.failure.empty()) completion_.failure = shortcoming();
    return std::move(completion_);
  }

 private:
  void read_chunk(const std::string& data, double seconds) {
    const Json chunk = Json::parse(data, nullptr, false);
    if (!chunk.is_object()) fail("an event is not a JSON object: {}", excerpt(data));
    if (!member(chunk, "error").is_null()) fail("an error in the stream: {}", error_message(data));

    const Json& choice = first_of(chunk, "choices");
    if (const std::string_view text = text_of(member(choice, "text")); !text.empty()) {
      completion_.text += text;
      completion_.arrivals.push_back(seconds);
      if (completion_.text.size() > kMaxTokenBytes * wanted_) {
        fail("the reply goes on past max_tokens");
      }
    }
    if (const std::string_view reason = text_of(member(choice, "finish_reason")); !reason.empty()) {
      finish_reason_ = reason;
      completion_.finished = seconds;
    }
    const Json& usage = member(chunk, "usage");
    if (const Json& count = member(usage, "completion_tokens"); count.is_number_integer()) {
      counted_ = count.get<int64_t>();
    }
    if (const Json& count = member(usage, "prompt_tokens"); count.is_number_integer()) {
      completion_.prompt_tokens = count.get<int>();
    }
    const Json& cached = member(member(usage, "prompt_tokens_details"), "cached_tokens");
    if (cached.is_number_integer()) completion_.cached_tokens = cached.get<int>();
  }

  std::string shortcoming() const {
    if (finish_reason_.empty()) return "the answer is not a stream that ends with a finish_reason";
    if (!counted_) return "the stream has no usage: the server ignores stream_options";
    if (*counted_ == wanted_) return "";
    const char* cause = "the server ignores ignore_eos";
    if (finish_reason_ == "length") cause = "the server's context or its own limit is too short";
    if (*counted_ > wanted_) cause = "the server ignores max_tokens";
    return fmt::format("a reply has {} tokens, not {}: {}", *counted_, wanted_, cause);
  }

  int wanted_;
  EventReader events_;
  Completion completion_;
  std::string finish_reason_;
  std::optional<int64_t> counted_;
};

}  // namespace

std::string first_model(HttpClient& client) {
  std::string body;
  HttpCall call;
  call.path = "/models";
  call.on_bytes = [&](std::string_view bytes) {
    body += bytes;
    if (body.size() > kMaxListBytes) fail("the list is longer than 16 MiB");
  };
  client.perform({&call, 1});
  if (const std::string failure = failure_of(call); !failure.empty()) {
    fail("{}/models: {}", client.url(), failure);
  }
  const Json list = Json::parse(body, nullptr, false);
  const std::string_view name = text_of(member(first_of(list, "data"), "id"));
  if (name.empty()) fail("{}/models lists no model; give its name as MODEL", client.url());
  return std::string(name);
}

std::vector<Completion> complete(HttpClient& client, const std::string& model,
                                 std::span<const std::string> prompts, int tokens) {
  Stopwatch watch;
  std::vector<StreamReader> readers(prompts.size(), StreamReader(tokens));
  std::vector<HttpCall> calls(prompts.size());
  for (size_t i = 0; i < calls.size(); ++i) {
    calls[i].path = "/completions";
    calls[i].body = request_body(model, prompts[i], tokens);
    calls[i].on_bytes = [&, i](std::string_view bytes) { readers[i].push(bytes, watch.seconds()); };
  }
  watch = {};
  client.perform(calls);

  std::vector<Completion> completions;
  completions.reserve(calls.size());
  for (size_t i = 0; i < calls.size(); ++i) completions.push_back(readers[i].finish(calls[i]));
  return completions;
}

}  // namespace lockstep::cli
