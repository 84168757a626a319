#include "chat/guide/answer_matcher.h"

#include <string>
#include <vector>

namespace lockstep {

AnswerMatcher::AnswerMatcher(const AnswerGrammars& grammars, const grammar::TokenIndex& tokens)
    : tokens_(tokens), full_(grammars.full, tokens) {
  if (grammars.loose) loose_.emplace(grammars.loose, tokens);
}

std::optional<AnswerMatcher::State> AnswerMatcher::enter(Entry entry, std::string_view bytes) {
  State start{.full = full_.start()};
  if (loose_) start.loose = loose_->start();
  return after(start, static_cast<char>(entry) + std::string(bytes));
}

std::optional<AnswerMatcher::State> AnswerMatcher::after(const State& state,
                                                         std::string_view bytes) {
  State next;
  bool too_complex = false;
  try {
    if (state.full) next.full = full_.after(*state.full, bytes);
  } catch (const grammar::TooComplex&) {
    if (!state.loose) throw;
    too_complex = true;
  }
  if (state.full && !next.full && !too_complex) return std::nullopt;
  if (state.loose) next.loose = loose_->after(*state.loose, bytes);
  return next.full || next.loose ? std::optional(next) : std::nullopt;
}

std::optional<AnswerMatcher::State> AnswerMatcher::after(const State& state, Token token) {
  const std::string_view bytes = tokens_.bytes(token);
  if (bytes.empty()) return std::nullopt;
  if (const auto next = after(state, bytes); next || !state.full || !state.loose) return next;
  const auto loosely = after({.loose = state.loose}, bytes);
  return loosely && !has_mask(*state.full) ? loosely : std::nullopt;
}

bool AnswerMatcher::accepts(const State& state) {
  return state.full ? full_.accepts(*state.full) : loose_->accepts(*state.loose);
}

void AnswerMatcher::write_mask(const State& state, TokenMask mask) {
  if (!state.loose) {
    full_.write_mask(*state.full, mask);
  } else if (!state.full || !try_mask(*state.full, mask)) {
    loose_->write_mask(*state.loose, mask);
  }
}

bool AnswerMatcher::try_mask(grammar::Matcher::State state, TokenMask mask) {
  try {
    full_.write_mask(state, mask);
    return masked_[state.id] = true;
  } catch (const grammar::TooComplex&) {
    return masked_[state.id] = false;
  }
}

bool AnswerMatcher::has_mask(grammar::Matcher::State state) {
  if (const auto known = masked_.find(state.id); known != masked_.end()) return known->second;
  std::vector<uint32_t> mask(mask_words(tokens_.size()));
  return try_mask(state, mask);
}

AnswerMatcher::State AnswerMatcher::settle(State state) {
  masked_.clear();
  if (state.full) state.full = full_.settle(*state.full);
  if (state.loose) state.loose = loose_->settle(*state.loose);
  return state;
}

}  // namespace lockstep
