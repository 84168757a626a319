// Random grammars, with a recogniser for them that knows nothing of stacks.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <random>
#include <set>
#include <string>
#include <utility>

#include "grammar/grammar.h"

namespace lockstep::grammar::random_grammars {

inline constexpr size_t kLongest = 6;

// The strings of a language that have up to kLongest bytes, and such beginnings of any of them.
struct Strings {
  std::set<std::string> whole;
  std::set<std::string> begun;

  void add(const Strings& more) {
    whole.insert(more.whole.begin(), more.whole.end());
    begun.insert(more.begun.begin(), more.begun.end());
  }
  bool operator==(const Strings&) const = default;
};

class Dice {
 public:
  explicit Dice(int seed) : engine_(seed) {}

  int below(int limit) { return engine_() % limit; }
  bool one_in(int cases) { return below(cases) == 0; }
  std::string text(std::span<const std::string_view> letters, int length) {
    std::string text;
    while (length-- > 0) text += letters[below(letters.size())];
    return text;
  }
  // Small, often equal, and at times without an upper one.
  std::pair<int, int> bounds() {
    const int least = one_in(2) ? 0 : below(4);
    return {least, one_in(3) ? kUnbounded : least + below(4)};
  }

 private:
  std::mt19937 engine_;
};

// A grammar, and for each of its nodes a way to list its strings.
class RandomGrammar {
 public:
  RandomGrammar(Dice& dice, std::span<const std::string_view> letters, Machine (*machine)(Dice&)) {
    const auto any = [&] { return std::next(rules_.begin(), dice.below(rules_.size()))->first; };
    const auto guarded = [&](Node node) { return sequence(literal(dice.text(letters, 1)), node); };
    const Node rule = builder_.declare();
    rules_[rule] = [] { return Strings(); };
    Node last = literal(dice.text(letters, dice.below(3)));
    for (int steps = 4 + dice.below(10); steps > 0; --steps) {
      const Node other = any();
      switch (dice.below(6)) {
        case 0:
          literal(dice.text(letters, dice.below(3)));
          break;
        case 1:
          last = sequence(add(machine(dice)), last);
          break;
        case 2:
          last = sequence(last, other);
          break;
        case 3:
          last = repeat(guarded(last), dice.bounds());
          break;
        default:
          last = choice(last, other);
      }
    }
    const Node body = choice(guarded(last), add(machine(dice)));
    builder_.define(rule, body);
    rules_[rule] = [=, this] { return strings_[body]; };
    root_ = dice.one_in(2) ? rule : last;
  }

  std::shared_ptr<const Grammar> finish() { return builder_.finish(root_); }

  Strings short_strings() {
    for (bool grew = true; std::exchange(grew, false);) {
      for (const auto& [node, list] : rules_) {
        const Strings before = std::exchange(strings_[node], list());
        grew |= strings_[node] != before;
      }
    }
    return strings_[root_];
  }

 private:
  static Strings joined(const Strings& heads, const Strings& tails) {
    if (tails.begun.empty()) return {};
    Strings result{.begun = heads.begun};
    for (const std::string& head : heads.whole) {
      for (const std::string& tail : tails.begun) {
        if (head.size() + tail.size() > kLongest) continue;
        result.begun.insert(head + tail);
        if (tails.whole.contains(tail)) result.whole.insert(head + tail);
      }
    }
    return result;
  }

  static Strings just(const std::string& text) {
    Strings result{.whole = {text}};
    for (size_t size = 0; size <= text.size(); ++size) result.begun.insert(text.substr(0, size));
    return result;
  }

  static bool can_end(const Machine& machine, int state, int count,
                      std::set<std::pair<int, int>>& tried) {
    if (count > std::min(machine.most, 20) || !tried.emplace(state, count).second) return false;
    if (machine.states[state].accepts && count >= machine.least) return true;
    return std::ranges::any_of(machine.states[state].edges, [&](const Machine::Edge& edge) {
      return can_end(machine, edge.target, count + edge.counts, tried);
    });
  }

  static void list(const Machine& machine, int state, int count, const std::string& text,
                   Strings& result) {
    std::set<std::pair<int, int>> tried;
    if (text.size() > kLongest || !can_end(machine, state, count, tried)) return;
    result.begun.insert(text);
    if (machine.states[state].accepts && count >= machine.least) result.whole.insert(text);
    for (const Machine::Edge& edge : machine.states[state].edges) {
      list(machine, edge.target, count + edge.counts, text + char(edge.first), result);
    }
  }

  Node with(Node node, std::function<Strings()> list) {
    rules_[node] = std::move(list);
    return node;
  }
  Node literal(const std::string& text) {
    return with(builder_.literal(text), [=] { return just(text); });
  }
  Node add(const Machine& machine) {
    return with(builder_.machine(machine), [=] {
      Strings result;
      list(machine, 0, 0, "", result);
      return result;
    });
  }
  Node sequence(Node head, Node tail) {
    return with(builder_.sequence({head, tail}),
                [=, this] { return joined(strings_[head], strings_[tail]); });
  }
  Node choice(Node one, Node other) {
    return with(builder_.choice({one, other}), [=, this] {
      Strings result = strings_[one];
      result.add(strings_[other]);
      return result;
    });
  }
  Node repeat(Node item, std::pair<int, int> bounds) {
    return with(builder_.repeat(item, bounds.first, bounds.second), [=, this] {
      Strings result;
      Strings power = just("");
      for (int count = 0; count <= std::min<int>(bounds.second, kLongest + 1); ++count) {
        if (count >= bounds.first) result.add(power);
        power = joined(power, strings_[item]);
      }
      return result;
    });
  }

  Builder builder_;
  std::map<Node, std::function<Strings()>> rules_;
  std::map<Node, Strings> strings_;
  Node root_{};
};

}  // namespace lockstep::grammar::random_grammars
