#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string_view>

#include "chat/guide/answer_grammar.h"
#include "grammar/matcher.h"

namespace lockstep {

struct AnswerGrammars {
  std::shared_ptr<const grammar::Grammar> full;
  // The calls alone, with free arguments. Null if `full` follows no tool's schema.
  std::shared_ptr<const grammar::Grammar> loose;
};

// A matcher for an answer's grammar. If calls become too ambiguous to follow by their schemas, it
// goes on with free arguments. Its methods are those of grammar::Matcher.
class AnswerMatcher {
 public:
  // At least one is set.
  struct State {
    std::optional<grammar::Matcher::State> full;
    std::optional<grammar::Matcher::State> loose;
  };

  // The index must outlive this.
  AnswerMatcher(const AnswerGrammars& grammars, const grammar::TokenIndex& tokens);

  std::optional<State> enter(Entry entry, std::string_view bytes);
  std::optional<State> after(const State& state, std::string_view bytes);
  // Nothing for a token that has no place in a grammar.
  std::optional<State> after(const State& state, Token token);
  bool accepts(const State& state);
  void write_mask(const State& state, TokenMask mask);
  State settle(State state);

 private:
  bool try_mask(grammar::Matcher::State state, TokenMask mask);
  // Where the full grammar has none, whatever the loose one allows may follow.
  bool has_mask(grammar::Matcher::State state);

  const grammar::TokenIndex& tokens_;
  grammar::Matcher full_;
  std::optional<grammar::Matcher> loose_;
  std::map<uint64_t, bool> masked_;  // what try_mask() gave, by state
};

}  // namespace lockstep
