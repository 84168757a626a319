#pragma once

#include <memory>
#include <string>
#include <vector>

#include "chat/guide/guides.h"
#include "chat/reply.h"
#include "chat/request.h"
#include "chat/tools/types.h"
#include "engine/request.h"
#include "formats/checkpoint.h"
#include "text/tokenizer.h"

namespace lockstep {

class PromptTemplate;
struct Prompt;

struct PreparedRequest {
  Request request;   // for the engine; its sampling holds the seed
  std::string text;  // the prompt as it was tokenised; empty if it came as tokens
  Reasoning reasoning = Reasoning::kNone;
  std::vector<std::string> stop_strings;
  CallRules calls;
  std::vector<MessageStart> message_starts;  // of a conversation
};

// All of a model that deals in text: its tokenizer, chat template, stop tokens and recommended
// sampling. Any number of threads may use one at once. It keeps no hold on the checkpoint.
class ChatModel {
 public:
  // A template that is absent or broken fails only the requests that need it.
  explicit ChatModel(const Checkpoint& checkpoint);
  ~ChatModel();

  const Tokenizer& tokenizer() const { return tokenizer_; }
  const std::vector<Token>& stop_tokens() const { return stop_tokens_; }
  // Without one, only raw text and tokens can be prepared.
  bool has_template() const;
  const Sampling& default_sampling(bool thinking) const { return thinking ? thinking_ : direct_; }

  // Fails, naming what is wrong with the request. The engine checks the ranges of numbers. This
  // object must outlive the request, whose guide uses it.
  PreparedRequest prepare(const ChatRequest& request) const;
  // The prompt that prepare() would give. It compiles no grammar and uses no cache.
  std::vector<Token> prompt_tokens(const ChatRequest& request) const;

  // What to submit with prepared.request. This object must outlive it.
  std::shared_ptr<Listener> listener(const PreparedRequest& prepared, ReplyEvents events) const;

 private:
  Prompt prompt_for(const ChatRequest& request, std::optional<std::string_view> scope) const;

  Tokenizer tokenizer_;
  std::unique_ptr<const PromptTemplate> template_;
  std::vector<Token> stop_tokens_;
  Guides guides_;
  Sampling thinking_;
  Sampling direct_;
};

}  // namespace lockstep
