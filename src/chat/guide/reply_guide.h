#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "chat/guide/answer_matcher.h"
#include "chat/guide/demands.h"
#include "chat/guide/lexicon.h"
#include "engine/guide.h"

namespace lockstep {

// What all the replies to one request are held to. The comments of Demands apply.
struct GuidePlan {
  const Tokenizer& tokenizer;
  const Lexicon& lexicon;
  std::span<const Token> stop_tokens;
  Reasoning reasoning = Reasoning::kNone;
  std::optional<int> think_budget;
  Demands::Calls calls = Demands::Calls::kFree;
  bool owed = false;  // the grammar holds the whole answer, and not just its calls
  std::string answer_start;
  const grammar::TokenIndex* index = nullptr;  // null without a grammar
  AnswerGrammars grammars;
};

// Fails with BadSchema if the schema's value cannot begin with the plan's answer_start.
std::unique_ptr<Guide> make_guide(const GuidePlan& plan);

}  // namespace lockstep
