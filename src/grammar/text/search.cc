#include "grammar/text/search.h"

#include <algorithm>
#include <span>

#include "grammar/grammar.h"
#include "grammar/text/pattern.h"

namespace lockstep::grammar::text {
namespace {

using Kind = Pattern::Kind;
using Places = std::vector<int>;

// Thompson's construction, from the end backwards, and the subset construction over it.
class Network {
 public:
  explicit Network(Budget& budget) : budget_(budget) { add({Kind::kChoice}); }

  Automaton determinise(std::span<const Pattern> sequence, bool anchored) {
    int start = place(sequence, kFound);
    if (!anchored) {
      const int retry = add({Kind::kChoice, 0, start});
      steps_[retry].next = add({Kind::kCharacter, retry, kNowhere, &any_});
      start = retry;
    }
    // No edge leads to `begin`, so it marks the only set in which ^ holds.
    const int begin = add({Kind::kChoice, start});
    visited_.resize(steps_.size());
    return explore(Places{begin}, budget_, [&](const Places& places, auto go) {
      const bool at_begin = places[0] == begin;
      const Places readers = reach(places, at_begin, false);
      if (found()) {
        go(0, kLastCharacter, {kFound});
        return true;
      }
      branch(readers, go);
      reach(places, at_begin, true);
      return found();
    });
  }

 private:
  static constexpr int kFound = 0;

  struct Step {
    Kind kind;  // a character, a choice or an anchor
    int next = kNowhere;
    int other = kNowhere;
    const Characters* characters = nullptr;
  };

  int add(Step step) {
    budget_.spend(1);
    steps_.push_back(step);
    return steps_.size() - 1;
  }

  int place(std::span<const Pattern> sequence, int next) {
    for (size_t i = sequence.size(); i-- > 0;) next = place(sequence[i], next);
    return next;
  }

  int place(const Pattern& pattern, int next) {
    budget_.spend(1);
    switch (pattern.kind) {
      case Kind::kSequence:
        return place(pattern.parts, next);
      case Kind::kChoice: {
        int options = kNowhere;
        for (const Pattern& part : pattern.parts) {
          options = add({Kind::kChoice, place(part, next), options});
        }
        return options;
      }
      case Kind::kRepeat:
        return place_repeat(pattern, next);
      case Kind::kAhead:
      case Kind::kNotAhead:
        fail("lookahead is supported only straight after a leading ^");
      default:
        return add({pattern.kind, next, kNowhere, &pattern.characters});
    }
  }

  int place_repeat(const Pattern& repeat, int next) {
    const Pattern& item = repeat.parts[0];
    int start = next;
    int required = repeat.least;
    if (repeat.most == kUnbounded) {
      const int loop = add({Kind::kChoice, kNowhere, next});
      const int body = place(item, loop);
      steps_[loop].next = body;
      start = required-- > 0 ? body : loop;
    } else {
      for (int i = repeat.least; i < repeat.most; ++i) {
        start = add({Kind::kChoice, place(item, start), next});
      }
    }
    while (required-- > 0) start = place(item, start);
    return start;
  }

  // The steps that read a character, among those that the places lead to without one.
  Places reach(Places pending, bool at_begin, bool at_end) {
    ++visit_;
    Places readers;
    while (!pending.empty()) {
      const int index = pending.back();
      pending.pop_back();
      if (index == kNowhere || std::exchange(visited_[index], visit_) == visit_) continue;
      budget_.spend(1);
      const Step& step = steps_[index];
      if (step.kind == Kind::kCharacter) {
        readers.push_back(index);
      } else if (step.kind == Kind::kChoice || (step.kind == Kind::kBegin ? at_begin : at_end)) {
        pending.push_back(step.next);
        pending.push_back(step.other);
      }
    }
    return readers;
  }

  bool found() const { return visited_[kFound] == visit_; }  // by the last reach

  template <class Go>
  void branch(Places readers, Go go) {
    std::vector<int> cuts;
    for (const int reader : readers) {
      budget_.spend(steps_[reader].characters->size());
      for (const auto& [first, last] : *steps_[reader].characters) {
        cuts.insert(cuts.end(), {first, last + 1});
      }
    }
    std::ranges::sort(cuts);
    cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());
    std::ranges::sort(readers, {}, [&](int reader) { return steps_[reader].next; });
    std::vector<Places> targets(cuts.size());
    for (const int reader : readers) {
      const Step& step = steps_[reader];
      for (const auto& [first, last] : *step.characters) {
        for (int i = std::ranges::lower_bound(cuts, first) - cuts.begin(); cuts[i] <= last; ++i) {
          budget_.spend(1);
          if (targets[i].empty() || targets[i].back() != step.next) targets[i].push_back(step.next);
        }
      }
    }
    for (size_t i = 0; i < cuts.size(); ++i) {
      if (!targets[i].empty()) go(cuts[i], cuts[i + 1] - 1, targets[i]);
    }
  }

  Budget& budget_;
  const Characters any_ = all_but({});
  std::vector<Step> steps_;
  std::vector<int> visited_;
  int visit_ = 0;
};

bool looks_ahead(const Pattern& pattern) {
  return pattern.kind == Kind::kAhead || pattern.kind == Kind::kNotAhead;
}

bool holds_lookahead(const Pattern& pattern) {
  return looks_ahead(pattern) || std::ranges::any_of(pattern.parts, holds_lookahead);
}

// A lookahead at the start of the string is a condition on all of it: an intersection.
Automaton search(const Pattern& pattern, bool anchored, Budget& budget) {
  if (pattern.kind == Kind::kChoice && holds_lookahead(pattern)) {
    Automaton all;
    for (const Pattern& part : pattern.parts) {
      all = either(all, search(part, anchored, budget), budget);
    }
    return all;
  }
  const std::span<const Pattern> parts =
      pattern.kind == Kind::kSequence ? pattern.parts : std::span<const Pattern>(&pattern, 1);
  size_t lead = 0;
  for (; lead < parts.size(); ++lead) {
    if (parts[lead].kind != Kind::kBegin && !(anchored && looks_ahead(parts[lead]))) break;
    anchored = true;
  }
  Automaton result = Network(budget).determinise(parts.subspan(lead), anchored);
  for (const Pattern& part : parts.first(lead)) {
    if (!looks_ahead(part)) continue;
    const Automaton ahead = search(part.parts[0], true, budget);
    result = (part.kind == Kind::kAhead ? both : without)(result, ahead, budget);
  }
  return result;
}

}  // namespace

Automaton search_for(std::string_view pattern, Budget& budget) {
  return search(parse_pattern(pattern, budget), false, budget);
}

Automaton exactly(std::string_view pattern) {
  Budget budget;
  return search_for(fmt::format("^(?:{})$", pattern), budget);
}

}  // namespace lockstep::grammar::text
