#include "grammar/matcher.h"

#include <utility>

#include "grammar/automaton.h"
#include "grammar/masker.h"

namespace lockstep::grammar {
namespace {

Matcher::State as_state(int number) { return {static_cast<uint64_t>(number)}; }

}  // namespace

struct Matcher::Parts {
  Parts(std::shared_ptr<const Grammar> shared, const TokenIndex& tokens)
      : grammar(std::move(shared)), automaton(*grammar), masker(*grammar, automaton, tokens) {}

  std::shared_ptr<const Grammar> grammar;
  Automaton automaton;
  Masker masker;
};

Matcher::Matcher(std::shared_ptr<const Grammar> grammar, const TokenIndex& tokens)
    : parts_(std::make_unique<Parts>(std::move(grammar), tokens)) {}

Matcher::~Matcher() = default;

Matcher::State Matcher::start() { return as_state(parts_->automaton.start()); }

std::optional<Matcher::State> Matcher::after(State state, std::string_view bytes) {
  int number = state.id;
  for (const char byte : bytes) {
    number = parts_->automaton.step(number, byte);
    if (number == Automaton::kDead) return std::nullopt;
  }
  return as_state(number);
}

bool Matcher::accepts(State state) { return parts_->automaton.accepts(state.id); }

void Matcher::write_mask(State state, TokenMask mask) { parts_->masker.write(state.id, mask); }

Matcher::State Matcher::settle(State state) {
  return as_state(parts_->automaton.keep_only(state.id));
}

size_t Matcher::bytes_held() const {
  return parts_->automaton.bytes_held() + parts_->masker.bytes_held();
}

}  // namespace lockstep::grammar
