#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "chat/prompt_layout.h"
#include "chat/reply.h"
#include "chat/request.h"
#include "chat/template_habits.h"
#include "formats/checkpoint.h"
#include "text/jinja/template.h"
#include "text/tokenizer.h"

namespace lockstep {

struct Prompt {
  std::string text;
  std::vector<Token> tokens;
  Reasoning reasoning = Reasoning::kNone;  // of the reply that follows
  std::string answer_start;  // the part of that reply's answer that the prompt holds already
  PromptLayout layout;
};

// A model's chat template, and the special tokens that it knows by name.
class PromptTemplate {
 public:
  // The tokenizer must outlive this.
  PromptTemplate(const Checkpoint& checkpoint, const Tokenizer& tokenizer);

  bool usable() const { return template_.has_value(); }
  // With CallSyntax::kNone, render() refuses a conversation in which a tool may be called.
  CallSyntax call_syntax() const { return habits_.call_syntax; }
  // The spelling of a token such as "eos_token". Empty if the model has none.
  std::string named_token(const std::string& name) const;

  // Ends with the opening of the assistant's turn, and then the message to continue, if any. A
  // control spelling is a token only if the template wrote both its first byte and its last.
  // `scope` is the one of Tokenizer::encode().
  Prompt render(const Conversation& conversation, std::optional<std::string_view> scope) const;

 private:
  jinja::Rendered apply(const nlohmann::ordered_json& data) const;

  const Tokenizer& tokenizer_;
  std::map<std::string, std::string> named_tokens_;
  std::optional<jinja::Template> template_;
  TemplateHabits habits_;
  std::string why_unusable_;
};

}  // namespace lockstep
