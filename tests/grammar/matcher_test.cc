// after() against a plain recogniser, and masks against after(), on random grammars.
#include "grammar/matcher.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "matcher_grammars.h"

namespace lockstep::grammar::random_grammars {
namespace {

using ::testing::ElementsAre;

constexpr std::string_view kTwoLetters[] = {"a", "b"};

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
  if (machine.most != kUnbounded && dice.one_in(2))
    machine.most += dice.below(dice.one_in(2) ? 40 : 160);
  return machine;
}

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

// The tokens that may follow the text in the machine.
std::vector<std::string_view> allowed_after(const Machine& machine, std::string_view text,
                                            const std::vector<std::string_view>& pieces) {
  Builder builder;
  const TokenIndex tokens(pieces);
  Matcher matcher(builder.finish(builder.machine(machine)), tokens);
  uint32_t mask = 0;
  matcher.write_mask(matcher.after(matcher.start(), text).value(), {&mask, 1});
  std::vector<std::string_view> allowed;
  for (Token token = 0; token < tokens.size(); ++token) {
    if (in_mask(&mask, token)) allowed.push_back(pieces[token]);
  }
  return allowed;
}

TEST(Matcher, SomeWordsMayStopAtALengthWhereOthersGoOn) {
  const Machine machine{{{.edges = {{'a', 'z', true, 1}}},
                         {.edges = {{'a', 'm', true, 1}, {'n', 'z', true, 2}}},
                         {.edges = {{'\n', '\n', true, 3}}},
                         {.accepts = true}}};
  EXPECT_THAT(allowed_after(machine, "", {"az", "aza", "aaaa"}), ElementsAre("az", "aaaa"));
}

TEST(Matcher, MasksLeaveRoomForTheCharactersThatMustFollow) {
  const Machine machine{{{.edges = {{'.', '.', true, 1}, {'a', 'z', true, 0}}},
                         {.edges = {{'.', '.', true, 2}}},
                         {.accepts = true}},
                        0,
                        6};
  EXPECT_THAT(allowed_after(machine, "aaa", {"a", "aa", ".."}), ElementsAre("a", ".."));
}

}  // namespace
}  // namespace lockstep::grammar::random_grammars
