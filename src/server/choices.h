// What Chat Completions and Completions share: a response that holds a list of choices.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/fields.h"
#include "server/service.h"

namespace lockstep::server {

// The most choices of one request: its prompts times `n`.
inline constexpr int kMaxChoices = 128;

// Gathers one reply in the shape of its API. A stream takes it in pieces, and a plain response
// takes it once, so the two cannot differ.
class ChoiceWriter {
 public:
  virtual ~ChoiceWriter() = default;

  virtual void add(const ReplyEvent& event) = 0;
  // What has been added since the last call: a choice without its index and its finish_reason.
  virtual JsonObject take(bool streamed) = 0;
};

struct ChoicePrompt {
  PreparedRequest prepared;
  std::function<std::unique_ptr<ChoiceWriter>()> new_writer;  // called for each of its `n` choices
};

struct ChoiceFormat {
  std::string_view id_prefix;
  std::string_view object;
  std::string_view chunk_object;
  bool opens_with_chunk = false;  // a stream takes from each writer before any event
};

// All but the prompt and the log-probabilities. Refuses what the server cannot honour.
ChatRequest read_choice_request(const Field& root, int vocabulary);

// Generates `n` choices for each prompt, and responds with them, streamed or not.
void respond_with_choices(const Service& service, Exchange& exchange, const Field& root,
                          const ChoiceFormat& format, std::vector<ChoicePrompt> prompts);

// A token's text, or OpenAI's "bytes:\xe2\x80" for one that is not whole characters.
std::string token_label(std::string_view bytes);
// As an array of numbers.
Json byte_values(std::string_view bytes);
// JSON has no infinity, so this stops at OpenAI's floor of -9999.
double finite_logprob(float logprob);

}  // namespace lockstep::server
