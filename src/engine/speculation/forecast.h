// Joins the guesses of a model and of the text, and turns their claims into measured chances.
#pragma once

#include <array>
#include <span>

#include "engine/speculation/guesser.h"
#include "ops/tree.h"

namespace lockstep {

// Why a token is expected.
enum class Basis {
  kModel,        // the model's first guess, where the text has none
  kAgreed,       // the first guess of both
  kDisputed,     // the model's first guess, where the text has another
  kAlternative,  // a later guess of the model
  kText,         // the text's guess, where the model has none
  kDissent,      // the text's guess, where the model has another
};

struct Follower {
  Token token = 0;
  Basis basis = Basis::kModel;
  float claim = 0;   // its sources' log-odds, given that the followers before it are wrong
  float chance = 0;  // calibrated, and on no condition
};

using Followers = Few<Follower, kMaxGuesses + 1>;

// A logistic regression from claims to outcomes, learnt one outcome at a time.
class Calibration {
 public:
  // How much more right each source is in one lane than in others, in log-odds.
  using Leaning = std::array<float, kSources>;

  // Both are on the condition that the followers before this one are wrong.
  float chance(const Follower& follower, int depth, const Leaning& lane) const;
  void learn(const Follower& follower, int depth, Leaning& lane, bool right);

 private:
  struct Line {
    float slope = 1;
    float offset = 0;
  };

  std::array<Line, static_cast<int>(Basis::kDissent) + 1> by_basis_;
  std::array<float, kSources> by_source_{};
  std::array<std::array<float, kMaxTreeRows>, kSources> by_depth_{};
};

// A view of one lane. Paths start after its last token.
class Forecast {
 public:
  // `text` may be null.
  Forecast(const Guesser& model, const Guesser* text, Calibration& calibration,
           Calibration::Leaning& leaning)
      : model_(model), text_(text), calibration_(calibration), leaning_(leaning) {}

  // Distinct tokens, whose chances add up to at most 1. The first is the model's first guess, if it
  // has one.
  Followers after(std::span<const Token> path) const;

  // Learns that `token` followed `path`, whether or not it was a draft. Says for each source
  // whether that was its first guess.
  std::array<bool, kSources> learn(std::span<const Token> path, Token token);

 private:
  Followers claims_after(std::span<const Token> path) const;

  const Guesser& model_;
  const Guesser* text_;
  Calibration& calibration_;
  Calibration::Leaning& leaning_;
};

}  // namespace lockstep
