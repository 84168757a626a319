#include "grammar/schema/sets.h"

#include "grammar/schema/algebra.h"
#include "grammar/text/pattern.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kMaxSteps = 1'000'000;
constexpr size_t kStepsOfTerm = 8;
constexpr size_t kSmallSteps = 4;  // those of an automaton's budget, in one of ours
constexpr int kMaxDepth = 100;
constexpr int kMaxQuestions = 6;

// Ends a question about a set whose shapes cannot be had yet.
struct NotYet {};

// Marks a term, and counts a level, for as long as it lives.
class Visit {
 public:
  Visit(bool& mark, int& level) : mark_(mark), level_(level) {
    mark_ = true;
    ++level_;
  }
  ~Visit() {
    mark_ = false;
    --level_;
  }

 private:
  bool& mark_;
  int& level_;
};

}  // namespace

Sets::Sets(size_t* total) : total_(total) {
  terms_.push_back({.shapes = everything()});
  terms_.push_back({.shapes = Shapes{}, .empty = true});
}

Set Sets::deferred(std::function<Shapes()> work, bool listed) {
  const Set set{static_cast<int>(terms_.size())};
  terms_.push_back({.factors = {{set}}, .work = std::move(work), .listed = listed});
  return set;
}

Set Sets::both(Set first, Set second) {
  if (first == Set::kAll || second == Set::kNone || first == second) return second;
  return second == Set::kAll ? first : product(first, term(second).factors);
}

Set Sets::without(Set kept, Set removed, const Value& keyword) {
  if (removed == Set::kAll || removed == kept) return Set::kNone;
  if (removed == Set::kNone) return kept;
  term(removed).negated_by = &keyword;
  return product(kept, {{removed, true}});
}

// Equal products are one set, which is what brings the intersection of recursive sets to an end.
Set Sets::product(Set first, const std::vector<Factor>& more) {
  if (first == Set::kNone) return first;
  std::vector<Factor> factors = term(first).factors;
  spend(kStepsOfTerm + (factors.size() + more.size()) * more.size());
  for (const Factor& factor : more) {
    if (std::ranges::count(factors, Factor{factor.set, !factor.negated}) > 0) return Set::kNone;
    if (std::ranges::count(factors, factor) == 0) factors.push_back(factor);
  }
  if (factors == term(first).factors) return first;
  const auto [entry, added] = products_.emplace(factors, Set{static_cast<int>(terms_.size())});
  if (added) terms_.push_back({.factors = std::move(factors)});
  return entry->second;
}

// Differences come last: the narrower a set is, the likelier it is that one can be taken of it.
Shapes Sets::multiply(const std::vector<Factor>& factors) {
  Shapes result = everything();
  for (const auto [set, negated] : factors) {
    if (!negated) result = intersect(*this, result, shapes(set));
  }
  for (const Factor& factor : factors) {
    if (factor.negated) subtract(*this, result, shapes(factor.set), *term(factor.set).negated_by);
  }
  return result;
}

const Shapes& Sets::shapes(Set set) {
  Term& wanted = term(set);
  if (wanted.shapes) return *wanted.shapes;
  if (wanted.in_work || depth_ == kMaxDepth) {
    if (questions_ > 0) throw NotYet{};
    if (wanted.in_work) fail("it leads back to itself with no object or array between");
    fail("it leads through more than {} schemas for one value", kMaxDepth);
  }
  spend(kStepsOfTerm);
  const Visit visit(wanted.in_work, depth_);
  return wanted.shapes.emplace(wanted.work ? wanted.work() : multiply(wanted.factors));
}

bool Sets::surely_empty(Set set) {
  Term& asked = term(set);
  if (asked.empty) return *asked.empty;
  if (asked.in_question || questions_ == kMaxQuestions) return false;
  const Visit visit(asked.in_question, questions_);
  try {
    return asked.empty.emplace(holds_nothing(*this, shapes(set)));
  } catch (const NotYet&) {
    spend(kStepsOfFailure);
  } catch (const Error&) {  // it comes again if the set is ever needed
    spend(kStepsOfFailure);
  }
  return false;
}

void Sets::spend(size_t steps) {
  spent_ += steps;
  if (total_) *total_ += steps;
  if (spent_ > kMaxSteps) throw TooComplex("the schema is too complex");
}

template <class Make>
auto Sets::metered(const Make& make) {
  size_t steps = 0;
  try {
    auto made = paid([&] { return make(&steps); });
    spend(steps / kSmallSteps);
    return made;
  } catch (const TooComplex&) {
    throw;  // and paid for
  } catch (const Error&) {
    spend(steps / kSmallSteps);
    throw;
  }
}

Language Sets::common(const Language& first, const Language& second) {
  return metered([&](size_t* steps) { return first.common(second, steps); });
}

Language Sets::opposite(const Language& strings) {
  return metered([&](size_t* steps) { return strings.opposite(steps); });
}

Language Sets::one_of(std::span<const std::string> strings) {
  for (const std::string& string : strings) spend(2 * string.size());
  return paid([&] { return Language::of(strings); });
}

const Language& Sets::matching(const std::string& pattern) {
  if (const auto known = patterns_.find(pattern); known != patterns_.end()) return known->second;
  const auto make = [&](size_t* steps) { return Language::matching(pattern, steps); };
  return patterns_.emplace(pattern, metered(make)).first->second;
}

Strings Sets::strings_matching(const std::string& pattern) {
  const std::optional<text::Run> run = metered([&](size_t* steps) {
    text::Budget budget(steps);
    return text::as_run(pattern, budget);
  });
  if (!run) return {matching(pattern)};
  return {matching(run->pattern), {run->least, run->most}};
}

}  // namespace lockstep::grammar
