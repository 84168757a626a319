// A request for one reply, whichever front end it came through.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/error.h"
#include "base/numbers.h"
#include "ops/sampler.h"

namespace lockstep {

inline constexpr size_t kMaxStopStrings = 256;
inline constexpr size_t kMaxStopBytes = 4096;  // of each

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  // a JSON object, unless it was cut off or the client broke it
};

struct Message {
  std::string role;  // "system", "user", "assistant", "tool", or whatever else the template knows
  std::string content;
  std::string reasoning;        // of an earlier reply
  std::vector<ToolCall> calls;  // of an earlier reply
  std::string call_id;          // that a tool's message answers, or empty
  std::optional<int> index;     // for reports: its place in the client's list, or -1 for none
};

struct Tool {
  std::string name;
  std::string definition;  // for the template: {"type": "function", "function": {...}}
  std::string parameters;  // a JSON Schema, or empty
  bool strict = false;     // arguments must satisfy it
  bool deferred = false;   // may be called, but a message defines it, and not the template's list
};

struct ToolChoice {
  enum class Mode { kAuto, kNone, kRequired };

  Mode mode = Mode::kAuto;
  std::vector<std::string> names;  // the tools that may be called; empty is all
  bool single = false;             // at most one call
};

enum class Effort { kLow, kMedium, kHigh };

// Goes through the model's chat template. Control spellings in it stay text.
struct Conversation {
  std::vector<Message> messages;
  std::optional<bool> thinking;  // unset leaves it to the template
  std::optional<Effort> effort;  // of the thinking, for templates that know it
  bool continue_last = false;  // the last message is the start of the reply, which goes on from it
  std::string variables;       // more variables for the template: a JSON object, or empty
  std::vector<Tool> tools;
  ToolChoice tool_choice;
  // Tokens of reasoning, after which it is closed and the answer follows. Unset is no limit.
  std::optional<int> think_budget;
};

// Goes to the model as it is, after BOS if the model wants one. Control spellings are tokens.
struct RawText {
  std::string text;
};

// Whatever is unset is the model's own default.
struct SamplingOverrides {
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  std::optional<float> presence_penalty;
  std::optional<float> frequency_penalty;
  std::vector<TokenValue> logit_bias;
};

struct ChatRequest {
  std::variant<Conversation, RawText, std::vector<Token>> prompt;
  SamplingOverrides sampling;
  std::optional<uint64_t> seed;   // unset draws a fresh one, below 2^53 so that JSON holds it
  uint32_t choice = 0;            // tells apart the replies to one request
  std::optional<int> max_tokens;  // unset is until the context is full
  std::vector<std::string> stop_strings;
  std::optional<std::string> schema;  // a JSON Schema, which the answer must satisfy
  bool ignore_eos = false;  // no token ends the reply, so that a benchmark can force its length
  int top_logprobs = 0;
  bool score_prompt = false;
  std::string cache_scope;  // requests share cached prompts only if theirs are equal
};

// ChatRequest::schema cannot be enforced. The message says why, without naming the field.
class BadSchema : public Error {
 public:
  using Error::Error;
};

}  // namespace lockstep
