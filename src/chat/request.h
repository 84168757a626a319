// A request for one reply, whichever front end it came through.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/numbers.h"
#include "ops/sampler.h"

namespace lockstep {

inline constexpr size_t kMaxStopStrings = 256;
inline constexpr size_t kMaxStopBytes = 4096;  // of each

struct Message {
  std::string role;  // "system", "user", "assistant", or whatever else the template knows
  std::string content;
  std::string reasoning;  // of an earlier reply
};

enum class Effort { kLow, kMedium, kHigh };

// Goes through the model's chat template. Control spellings in it stay text.
struct Conversation {
  std::vector<Message> messages;
  std::optional<bool> thinking;  // unset leaves it to the template
  std::optional<Effort> effort;  // of the thinking, for templates that know it
  bool continue_last = false;  // the last message is the start of the reply, which goes on from it
  std::string variables;       // more variables for the template: a JSON object, or empty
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
  bool ignore_eos = false;  // no token ends the reply, so that a benchmark can force its length
  int top_logprobs = 0;
  bool score_prompt = false;
};

}  // namespace lockstep
