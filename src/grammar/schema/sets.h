// Sets of JSON values whose shapes are worked out when first needed, so that they may recur.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "grammar/grammar.h"
#include "grammar/schema/shapes.h"

namespace lockstep::grammar {

class Sets {
 public:
  static constexpr size_t kStepsOfFailure = 200;

  // The steps are also added to `total`, unless it is null.
  explicit Sets(size_t* total);

  // `listed` hints that the set is a list of constants, and so cheap to compare.
  Set deferred(std::function<Shapes()> work, bool listed);
  Set both(Set first, Set second);
  // `keyword` is blamed if the difference turns out to have no shapes that say it exactly.
  Set without(Set kept, Set removed, const Value& keyword);

  // The result lasts as long as this does.
  const Shapes& shapes(Set set);
  bool listed(Set set) const { return terms_[static_cast<size_t>(set)].listed; }
  // False when in doubt.
  bool surely_empty(Set set);

  // Counts the work on one schema, and fails with TooComplex once that is too much. A step is about
  // a tenth of a microsecond.
  void spend(size_t steps);
  // Pays for the making of an automaton, and dearly if that runs into its own limit.
  template <class Make>
  auto paid(const Make& make) {
    spend(kStepsOfAutomaton);
    try {
      return make();
    } catch (const TooComplex&) {
      spend(kStepsOfOverrun);
      throw;
    }
  }
  // The operations of Language, paid for.
  Language common(const Language& first, const Language& second);
  Language opposite(const Language& strings);
  Language one_of(std::span<const std::string> strings);
  const Language& matching(const std::string& pattern);
  Strings strings_matching(const std::string& pattern);

 private:
  static constexpr size_t kStepsOfAutomaton = 200;
  static constexpr size_t kStepsOfOverrun = 150'000;

  // A deferred set, or the opposite of any set.
  struct Factor {
    Set set;
    bool negated = false;

    auto operator<=>(const Factor&) const = default;
  };
  struct Term {
    std::vector<Factor> factors;
    std::function<Shapes()> work;
    bool listed = false;
    const Value* negated_by = nullptr;
    std::optional<Shapes> shapes;
    bool in_work = false;
    bool in_question = false;
    std::optional<bool> empty;
  };

  // As paid(), for a job that adds up its own steps.
  template <class Make>
  auto metered(const Make& make);
  Term& term(Set set) { return terms_[static_cast<size_t>(set)]; }
  Set product(Set first, const std::vector<Factor>& more);
  Shapes multiply(const std::vector<Factor>& factors);

  std::deque<Term> terms_;
  std::map<std::vector<Factor>, Set> products_;
  std::map<std::string, Language> patterns_;
  size_t spent_ = 0;
  size_t* total_;
  int depth_ = 0;
  int questions_ = 0;
};

}  // namespace lockstep::grammar
