// Random grammars against a recogniser that knows nothing of stacks, and masks against after().
#include "grammar/matcher.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <random>
#include <set>
#include <string>
#include <vector>

namespace lockstep::grammar {
namespace {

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

constexpr std::string_view kTwoLetters[] = {"a", "b"};
constexpr size_t kLongest = 6;

Machine two_letter_machine(Dice& dice) {
  Machine machine{std::vector<Machine::State>(1 + dice.below(4))};
  for (Machine::State& state : machine.states) {
    state.accepts = dice.one_in(2);
    for (const uint8_t byte : {'a', 'b'}) {
      if (dice.one_in(4)) continue;
      state.edges.push_back({byte, byte, !dice.one_in(4), dice.below(machine.states.size())});
    }
  }
  std::tie(machine.least, machine.most) = dice.bounds();
  return machine;
}

// Like a string's machine: each state takes most of UTF-8, and treats a few bytes in its own way.
Machine wide_machine(Dice& dice) {
  const int loops = 1 + dice.below(3);
  const int end = 3 * loops;
  Machine machine{std::vector<Machine::State>(end + 1)};
  machine.states[end].accepts = true;
  for (int loop = 0; loop < loops; ++loop) {
    const int usual = 3 * dice.below(loops);
    std::vector<int> targets(256, -1);
    std::fill(&targets[dice.one_in(4) ? 'a' : ' '], &targets[0x7F], usual);
    if (!dice.one_in(4)) {
      std::fill(&targets[0xC2], &targets[0xE0], 3 * loop + 1);
      std::fill(&targets[0xE0], &targets[0xF0], 3 * loop + 2);
      targets[0xF0] = end + 1;
    }
    for (const char byte : std::string_view("aB7 ,<")) {
      if (dice.one_in(10)) targets[byte] = std::array{-1, end, 0}[dice.below(3)];
    }
    targets['"'] = end;
    Machine::State& state = machine.states[3 * loop];
    state.accepts = dice.one_in(4);
    for (int byte = 0; byte < 256; ++byte) {
      if (targets[byte] < 0) continue;
      if (targets[byte] == targets[byte - 1] && byte != '"' && byte != '#') {
        ++state.edges.back().last;
      } else {
        state.edges.push_back({uint8_t(byte), uint8_t(byte), byte != '"', targets[byte]});
      }
    }
    machine.states[3 * loop + 1].edges = {{0x80, 0xBF, false, usual}};
    machine.states[3 * loop + 2].edges = {{0x80, 0xBF, false, 3 * loop + 1}};
  }
  machine.states.push_back({.edges = {{0x80, 0xBF, false, 2}}});
  std::tie(machine.least, machine.most) = dice.bounds();
  if (machine.most != kUnbounded && dice.one_in(2)) machine.most += dice.below(60);
  return machine;
}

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

TEST(Matcher, TakesJustTheStringsOfItsGrammarAndTheirBeginnings) {
  const TokenIndex tokens({});
  int accepted = 0;
  for (int seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    RandomGrammar random(dice, kTwoLetters, two_letter_machine);
    const Strings expected = random.short_strings();
    Strings found;
    if (const auto grammar = random.finish()) {
      Matcher matcher(grammar, tokens);
      for (std::vector<std::string> todo{""}; !todo.empty();) {
        const std::string text = todo.back();
        todo.pop_back();
        const auto state = matcher.after(matcher.start(), text);
        if (!state) continue;
        found.begun.insert(text);
        if (matcher.accepts(*state)) found.whole.insert(text);
        if (text.size() < kLongest) todo.insert(todo.end(), {text + 'a', text + 'b'});
      }
    }
    ASSERT_EQ(found.whole, expected.whole);
    ASSERT_EQ(found.begun, expected.begun);
    accepted += found.whole.size();
  }
  EXPECT_GT(accepted, 5'000);
}

constexpr std::string_view kLetters[] = {"a", "z", "B",  "7",  " ", "é",    "語",   "😀",
                                         ",", "<", "\"", "\n", "—", "\xC3", "\xA9", "\xE8\xAA"};

// Tokens of every alphabet, with some that are empty, long, equal or broken UTF-8.
std::vector<std::string> random_pieces(Dice& dice) {
  std::vector<std::string> pieces(std::begin(kLetters), std::end(kLetters));
  for (int more = 300 + dice.below(64); more > 0; --more) {
    const auto letters = std::span(kLetters).first(1 + dice.below(std::size(kLetters)));
    pieces.push_back(dice.text(letters, dice.below(dice.one_in(20) ? 40 : 6)));
  }
  return pieces;
}

TEST(Matcher, MasksHoldJustTheTokensThatItTakes) {
  int allowed = 0;
  for (int seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const std::vector<std::string> pieces = random_pieces(dice);
    const TokenIndex tokens(std::vector<std::string_view>(pieces.begin(), pieces.end()));
    const auto grammar = RandomGrammar(dice, kLetters, wide_machine).finish();
    if (!grammar) continue;
    Matcher matcher(grammar, tokens);
    Matcher plain(grammar, tokens);  // makes no masks, so it shares nothing that they cache
    Matcher::State state = matcher.start();
    Matcher::State plain_state = plain.start();
    for (int step = 0; step < 12; ++step) {
      std::vector<uint32_t> expected(mask_words(tokens.size()) + 1);
      std::vector<std::string_view> options;
      for (Token token = 0; token < tokens.size(); ++token) {
        if (pieces[token].empty() || !plain.after(plain_state, pieces[token])) continue;
        add_to_mask(expected, token);
        if (pieces[token].size() < 5) options.push_back(pieces[token]);
      }
      std::vector<uint32_t> mask(expected.size(), ~0U);
      matcher.write_mask(state, mask);
      ASSERT_EQ(mask, expected) << "step " << step;
      if (options.empty()) break;
      allowed += options.size();
      const std::string chosen = dice.text(options, 1);
      state = matcher.settle(*matcher.after(state, chosen));
      plain_state = *plain.after(plain_state, chosen);
    }
  }
  EXPECT_GT(allowed, 100'000);
}

}  // namespace
}  // namespace lockstep::grammar
