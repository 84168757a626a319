// From the engine's tokens to a reply's reasoning and answer:
//
//   PreparedRequest prepared = chat_model.prepare(request);
//   engine.submit(prepared.request, chat_model.listener(prepared, {.on_answer = print}));
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "engine/request.h"

namespace lockstep {

enum class FinishReason { kStopToken, kStopString, kLength, kContext, kCancelled, kFailed };

// What the prefix cache did for a prompt.
struct CacheUse : CacheReport {
  // The message that holds token `matched`, the first to differ. Nothing if the whole prompt
  // matched, it is no conversation, or that token is in none of the client's messages.
  std::optional<int> message;
};

// Where a message begins in a prompt.
struct MessageStart {
  int token = 0;
  std::optional<int> message;  // as the client counts; nothing for what is no message, like tools
};

struct ReplyEnd {
  FinishReason reason = FinishReason::kStopToken;
  std::string stop_string;   // the one that matched
  int tokens = 0;            // all that were drawn, a stop token too
  int reasoning_tokens = 0;  // those of them up to the end of </think>, if the reply reasoned
  int calls = 0;             // that began
  bool call_cut = false;     // the reply ended inside the last, whose arguments are not whole
  int rounds = 0;            // passes of the model after the prompt
  int drafted = 0;           // guesses that those passes verified
  int accepted = 0;          // the guesses that are among `tokens`
  uint64_t seed = 0;
  CacheUse cache;
  std::string cause;  // of FinishReason::kFailed, in one line
};

// Any of these may be left empty. They run on the engine's thread, and must not call the engine.
// A view lasts only for the call.
struct ReplyEvents {
  std::function<void(const CacheUse&)> on_start;  // the request has a lane
  std::function<void(int tokens_read)> on_prompt_progress;
  // With score_prompt: each token of the prompt but the first.
  std::function<void(const Draw&, std::string_view bytes)> on_prompt_token;
  // Each token that is drawn, a stop token too, before any text that it completes.
  std::function<void(const Draw&, std::string_view bytes)> on_token;
  // Text is valid UTF-8 and never empty. All the reasoning comes before the answer.
  std::function<void(std::string_view text)> on_reasoning;
  std::function<void(std::string_view text)> on_answer;
  // A tool call begins. The pieces that follow add up to its arguments, a JSON object, which is
  // whole before any further answer or call.
  std::function<void(std::string_view name)> on_call;
  std::function<void(std::string_view piece)> on_arguments;
  // The last call.
  std::function<void(const ReplyEnd&)> on_end;
};

// How a model's template writes a tool call between <tool_call> and </tool_call>.
enum class CallSyntax {
  kNone,  // it has no tools, or writes them in another way
  kTags,  // <function=NAME> <parameter=KEY> VALUE </parameter> </function>
  kJson,  // {"name": NAME, "arguments": {...}}
};

// Where a reply's reasoning is.
enum class Reasoning {
  kNone,      // it is all answer
  kOptional,  // the reply reasons if it begins with <think>
  kOpen,      // the prompt opened <think>
  kBegun,     // and holds the start of the reasoning too, so leading whitespace counts
};

}  // namespace lockstep
