#include "grammar/text/language.h"

#include <algorithm>
#include <cstdint>
#include <tuple>
#include <utility>

#include "grammar/grammar.h"
#include "grammar/text/characters.h"
#include "grammar/text/search.h"
#include "grammar/text/spelling.h"

namespace lockstep::grammar {
namespace {

using text::Automaton;
using text::Budget;
using text::Edges;
using text::kNowhere;

constexpr size_t kMostListedBytes = 250'000;

std::u32string characters_of(std::string_view bytes) {
  std::optional<std::u32string> characters = text::decoded(bytes);
  if (!characters) fail("a string is not UTF-8");
  return std::move(*characters);
}

// The strings that do not hold the closer, each followed by it.
Automaton closed(const Automaton& content, std::string_view closer, bool begun, Budget& budget) {
  // The content's state if all so far is content; how much of the closer came last; and whether the
  // content was whole before that.
  using Key = std::tuple<int, size_t, bool>;
  const Key first{content.start(), begun ? 1 : 0, begun && content.accepts(content.start())};
  return text::explore(first, budget, [&](const Key& key, auto go) {
    const int state = std::get<0>(key);
    const size_t seen = std::get<1>(key);
    const bool whole = std::get<2>(key);
    if (seen == closer.size()) return whole;
    Edges marks{{closer[0], closer[0], 1}};
    if (seen > 0) marks.push_back({closer[seen], closer[seen], static_cast<int>(seen) + 1});
    std::ranges::sort(marks);
    text::overlay(content.edges(state), marks, [&](int first, int last, int next, int mark) {
      const bool may_close = mark == 1 ? content.accepts(state) : mark > 1 && whole;
      if (next != kNowhere || may_close) go(first, last, {next, std::max(mark, 0), may_close});
    });
    return false;
  });
}

Machine counted(Machine machine, int least, int most) {
  if (least > most) return {};
  machine.least = least;
  machine.most = most;
  return machine;
}

}  // namespace

Language::Language(Automaton automaton)
    : automaton_(std::make_shared<const Automaton>(std::move(automaton))) {}

Language Language::any() { return Language(text::everything()); }

Language Language::of(std::span<const std::string> strings) {
  size_t bytes = 0;
  for (const std::string& string : strings) bytes += string.size() + 1;
  if (bytes > kMostListedBytes) {
    throw TooComplex(fmt::format("its strings take more than {} bytes", kMostListedBytes));
  }
  std::vector<std::string_view> sorted(strings.begin(), strings.end());
  std::ranges::sort(sorted);  // by code points too, so a trie grows only at its last edges
  Automaton trie{{{}}};
  for (const std::string_view string : sorted) {
    int state = 0;
    for (const int c : characters_of(string)) {
      if (trie.next(state, c) == kNowhere) {
        trie.states[state].edges.push_back({c, c, static_cast<int>(trie.states.size())});
        trie.states.emplace_back();
      }
      state = trie.states[state].edges.back().target;
    }
    trie.states[state].accepts = true;
  }
  return Language(text::minimised(trie));
}

Language Language::matching(std::string_view pattern, size_t* steps) {
  Budget budget(steps);
  return Language(text::search_for(pattern, budget));
}

Language Language::common(const Language& other, size_t* steps) const {
  Budget budget(steps);
  return Language(text::both(*automaton_, *other.automaton_, budget));
}

Language Language::opposite(size_t* steps) const {
  Budget budget(steps);
  return Language(text::without(text::everything(), *automaton_, budget));
}

bool Language::empty() const { return automaton_->states.empty(); }

bool Language::contains(std::string_view text) const {
  const std::optional<std::u32string> characters = text::decoded(text);
  if (!characters) return false;
  int state = automaton_->start();
  for (const int c : *characters) state = automaton_->next(state, c);
  return automaton_->accepts(state);
}

Machine Language::as_json(int least, int most) const {
  return counted(text::in_json(*automaton_), least, most);
}

Machine Language::as_plain(int least, int most, std::string_view closer, bool begun) const {
  // What begins as the closer may turn out to be content, so the closer is counted with it.
  const auto with_closer = [&](int64_t length) {
    return static_cast<int>(std::min<int64_t>(length + std::ssize(closer), kUnbounded));
  };
  Budget budget;
  return counted(text::in_utf8(closed(*automaton_, closer, begun, budget)),
                 least == 0 ? 0 : with_closer(least), with_closer(most));
}

}  // namespace lockstep::grammar
