#include "chat/guide/guides.h"

#include <algorithm>
#include <mutex>
#include <optional>
#include <vector>

#include "chat/guide/grammar_cache.h"
#include "chat/guide/reply_guide.h"

namespace lockstep {
namespace {

constexpr size_t kCacheBytes = size_t{64} << 20;

// Control tokens and stop tokens get no bytes, so that no grammar takes them for text.
std::vector<std::string_view> text_pieces(const Tokenizer& tokenizer,
                                          std::span<const Token> stop_tokens) {
  std::vector<std::string_view> pieces(tokenizer.size());
  for (Token token = 0; token < tokenizer.size(); ++token) {
    if (!tokenizer.is_control(token)) pieces[token] = tokenizer.bytes(token);
  }
  for (const Token token : stop_tokens) pieces[token] = {};
  return pieces;
}

// Nothing if the arguments are free already.
std::optional<Demands> with_free_arguments(Demands demands) {
  bool changed = false;
  for (Demands::Callee& callee : demands.callees) {
    changed |= !std::exchange(callee.schema, {}).empty();
  }
  demands.schema.reset();
  return changed ? std::optional(std::move(demands)) : std::nullopt;
}

}  // namespace

struct Guides::Parts {
  const Lexicon& lexicon() {
    std::call_once(lexicon_made, [&] { made_lexicon.emplace(tokenizer); });
    return *made_lexicon;
  }

  const grammar::TokenIndex& index() {
    std::call_once(index_made, [&] { made_index.emplace(text_pieces(tokenizer, stop_tokens)); });
    return *made_index;
  }

  GrammarCache::Compiled compiled(const Demands& demands) {
    return cache.get(answer_key(demands), [&] { return compile_answer(demands); });
  }

  const Tokenizer& tokenizer;
  std::vector<Token> stop_tokens;
  GrammarCache cache{kCacheBytes};
  std::once_flag lexicon_made;
  std::once_flag index_made;
  std::optional<Lexicon> made_lexicon;
  std::optional<grammar::TokenIndex> made_index;
};

Guides::Guides(const Tokenizer& tokenizer, std::span<const Token> stop_tokens)
    : parts_(new Parts{tokenizer, {stop_tokens.begin(), stop_tokens.end()}}) {}

Guides::~Guides() = default;

std::function<std::unique_ptr<Guide>()> Guides::plan(const Demands& demands) const {
  if (!demands.any()) return {};
  GuidePlan plan{.tokenizer = parts_->tokenizer,
                 .lexicon = parts_->lexicon(),
                 .reasoning = demands.reasoning,
                 .think_budget = demands.think_budget,
                 .calls = demands.calls,
                 .owed = demands.schema || demands.calls == Demands::Calls::kRequired,
                 .answer_start = std::string(demands.answer_start)};
  if (!demands.endless) plan.stop_tokens = parts_->stop_tokens;
  if (demands.has_grammar()) {
    plan.grammars.full = parts_->compiled(demands);
    if (const auto loose = with_free_arguments(demands)) {
      plan.grammars.loose = parts_->compiled(*loose);
    }
    plan.index = &parts_->index();
  }
  if (!plan.answer_start.empty()) make_guide(plan);  // which refuses a start that leads nowhere
  return [plan = std::move(plan)] { return make_guide(plan); };
}

}  // namespace lockstep
