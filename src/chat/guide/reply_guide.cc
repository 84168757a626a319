// step() alone says whether a token may follow a state. Masks and restricts() only know which
// tokens are worth asking it about.
#include "chat/guide/reply_guide.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "chat/tools/place.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

using Calls = Demands::Calls;
using Mark = ReplyPlace::Mark;
using Part = ReplyPlace::Part;

// Takes a byte, and says whether it completes the tag, of which `matched` bytes came before.
bool completes(std::string_view tag, size_t& matched, char byte, bool may_begin) {
  if (matched > 0 && byte == tag[matched]) {
    matched = (matched + 1) % tag.size();
    return matched == 0;
  }
  matched = may_begin && byte == tag[0] ? 1 : 0;
  return false;
}

struct State {
  bool reasons() const { return place.part() == Part::kReasoning; }

  ReplyPlace place;                          // up to where the grammar took over
  std::optional<AnswerMatcher::State> held;  // by the grammar

  int thought = 0;         // tokens of reasoning
  Utf8Decoder characters;  // of the reasoning
  size_t call_bytes = 0;   // of a <tool_call> in the reasoning
  bool called = false;     // the reasoning holds one, which would be a call if the turn ended here

  size_t forced = 0;  // tokens of the closing. The rest is of the answer that follows it
  bool answered = false;
  size_t think_bytes = 0;
  size_t think_end_bytes = 0;
};

enum class Phase {
  kFree,
  kFinishing,  // the budget is spent in the middle of a character
  kClosing,
  kHeld,
};

class ReplyGuide final : public Guide {
 public:
  explicit ReplyGuide(const GuidePlan& plan) : plan_(plan), state_{ReplyPlace(plan.reasoning)} {
    if (plan.index != nullptr) matcher_.emplace(plan.grammars, *plan.index);
    if (!plan.owed || state_.reasons()) return;
    const Entry entry = plan.reasoning == Reasoning::kOptional ? Entry::kOpening
                        : plan.answer_start.empty()            ? Entry::kAnswer
                                                               : Entry::kValue;
    if (!enter(state_, entry, plan.answer_start)) {
      throw BadSchema("the message to continue is not the start of a value that it allows");
    }
  }

  bool restricts(std::span<const Token> path) override { return restricts(walk(path)); }

  bool allows(std::span<const Token> path, Token token) override {
    const State& state = walk(path);
    const bool known = token >= 0 && token < plan_.tokenizer.size();
    return known ? step(state, token).has_value() : !restricts(state);
  }

  void write_mask(std::span<const Token> path, TokenMask mask) override {
    const State& state = walk(path);
    const Phase now = phase(state);
    if (now == Phase::kHeld) {
      matcher_->write_mask(*state.held, mask);
    } else {
      fill_mask(mask, now == Phase::kFree ? plan_.tokenizer.size() : 0);
    }
    for (const std::span<const Token> tokens : doubtful(state)) {
      for (const Token token : tokens) {
        (step(state, token) ? add_to_mask : remove_from_mask)(mask, token);
      }
    }
  }

  void append(Token token) override {
    state_ = advance(state_, token);
    if (state_.held) state_.held = matcher_->settle(*state_.held);
    trail_.clear();
  }

 private:
  // With the first so many tokens.
  static void fill_mask(TokenMask mask, int tokens) {
    std::ranges::fill(mask, 0);
    std::ranges::fill(mask.first(tokens / 32), ~0U);
    if (tokens % 32 != 0) mask[tokens / 32] = (1U << tokens % 32) - 1;
  }

  static bool awaits_line(const State& state) {
    return state.place.call_bytes() == kCallTag.size();
  }

  // The rows of a tree of drafts share the starts of their paths.
  const State& walk(std::span<const Token> path) {
    const auto shared =
        std::ranges::mismatch(path, trail_, {}, {}, &std::pair<Token, State>::first).in1;
    for (size_t depth = shared - path.begin(); depth < path.size(); ++depth) {
      trail_.erase(trail_.begin() + static_cast<ptrdiff_t>(depth), trail_.end());
      const State& parent = depth == 0 ? state_ : trail_.back().second;
      trail_.emplace_back(path[depth], advance(parent, path[depth]));
    }
    return path.empty() ? state_ : trail_[path.size() - 1].second;
  }

  Phase phase(const State& state) const {
    if (state.forced > 0 && state.forced < plan_.lexicon.closing.size()) return Phase::kClosing;
    if (state.held) return Phase::kHeld;
    const bool spent = plan_.think_budget && state.thought >= *plan_.think_budget;
    if (!spent || !state.reasons()) return Phase::kFree;
    return Utf8Decoder(state.characters).finish().empty() ? Phase::kClosing : Phase::kFinishing;
  }

  // Any other token is allowed in a free stretch, left to the grammar in its own, and else refused.
  std::array<std::span<const Token>, 4> doubtful(const State& state) const {
    const Lexicon& lexicon = plan_.lexicon;
    switch (phase(state)) {
      case Phase::kFinishing:
        return {lexicon.continuations};
      case Phase::kClosing:
        return {std::span(lexicon.closing).subspan(state.forced, 1)};
      case Phase::kHeld:
        return {plan_.stop_tokens};
      case Phase::kFree:
        break;
    }
    const TagEnders& call = awaits_line(state) ? lexicon.call_line : lexicon.call;
    return {plan_.stop_tokens, call.after(state.place.call_bytes()),
            lexicon.think.after(state.think_bytes),
            lexicon.think_end.after(state.reasons() ? state.place.think_bytes()
                                                    : state.think_end_bytes)};
  }

  bool restricts(const State& state) {
    const auto refused = [&](Token token) { return !step(state, token); };
    return phase(state) != Phase::kFree ||
           std::ranges::any_of(doubtful(state), [&](std::span<const Token> tokens) {
             return std::ranges::any_of(tokens, refused);
           });
  }

  State advance(const State& state, Token token) {
    std::optional<State> next = step(state, token);
    if (!next) fail("token {} cannot follow the reply", token);
    return std::move(*next);
  }

  std::optional<State> step(State state, Token token) {
    const Phase now = phase(state);
    const std::string_view bytes = plan_.tokenizer.bytes(token);
    const bool thinks = state.reasons();
    bool allowed = false;
    if (now == Phase::kClosing) {
      allowed = token == plan_.lexicon.closing[state.forced] &&
                (state.held ? read_held(state, token) : read_free(state, bytes));
      ++state.forced;
    } else if (now == Phase::kFinishing) {
      allowed = std::ranges::binary_search(plan_.lexicon.continuations, token) &&
                state.characters.push(bytes).find("\uFFFD") == std::string::npos &&
                read_free(state, bytes);
    } else if (std::ranges::find(plan_.stop_tokens, token) != plan_.stop_tokens.end()) {
      allowed = may_stop(state);
    } else if (now == Phase::kHeld) {
      allowed = read_held(state, token);
    } else {
      allowed = read_free(state, bytes);
      if (plan_.think_budget && state.reasons()) state.characters.push(bytes);
      if (thinks) ++state.thought;
    }
    return allowed ? std::optional(std::move(state)) : std::nullopt;
  }

  bool may_stop(const State& state) {
    if (state.held) return matcher_->accepts(*state.held);
    if (state.reasons()) return !plan_.owed && !(state.called && plan_.calls == Calls::kHeld);
    return state.forced == 0 || state.answered;
  }

  bool read_held(State& state, Token token) {
    state.held = matcher_->after(*state.held, token);
    if (!state.held) return false;
    for (const char byte : plan_.tokenizer.bytes(token)) {
      if (state.place.part() != Part::kUndecided) break;
      if (state.place.push(byte) == Mark::kThink) state.held.reset();
    }
    return true;
  }

  bool read_free(State& state, std::string_view bytes) {
    while (!bytes.empty()) {
      const char byte = bytes.front();
      bytes.remove_prefix(1);
      if (state.reasons()) {
        state.called |= completes(kCallTag, state.call_bytes, byte, true);
      } else if (state.forced > 0) {
        const bool line_start = state.place.at_line_start();
        if (completes(kOpenTag, state.think_bytes, byte, line_start)) return false;
        if (completes(kCloseTag, state.think_end_bytes, byte, line_start)) return false;
        state.answered |= !is_blank(byte);
      }
      const Mark mark = state.place.push(byte);
      if (mark == Mark::kThinkEnd && plan_.owed) return enter(state, Entry::kAnswer, bytes);
      if (plan_.calls == Calls::kForbidden && (mark == Mark::kCall || awaits_line(state)))
        return false;
      if (plan_.calls == Calls::kHeld && (mark == Mark::kCall || mark == Mark::kLateCall)) {
        return enter(state, Entry::kCall, (mark == Mark::kCall ? "" : "\n") + std::string(bytes));
      }
    }
    return true;
  }

  bool enter(State& state, Entry entry, std::string_view bytes) {
    state.held = matcher_->enter(entry, bytes);
    return state.held.has_value();
  }

  const GuidePlan plan_;
  std::optional<AnswerMatcher> matcher_;
  State state_;
  std::vector<std::pair<Token, State>> trail_;  // the latest path, and the state after each token
};

}  // namespace

std::unique_ptr<Guide> make_guide(const GuidePlan& plan) {
  return std::make_unique<ReplyGuide>(plan);
}

}  // namespace lockstep
