#include "grammar/schema/spelling.h"

#include <algorithm>
#include <cmath>

#include "grammar/schema/scalars.h"

namespace lockstep::grammar {

Node add_words(Builder& builder, std::vector<std::string> words) {
  std::ranges::sort(words);
  words.erase(std::ranges::unique(words).begin(), words.end());
  if (words.empty()) return builder.choice({});
  if (words.size() == 1) return builder.literal(words.front());
  Machine trie{.states = {{}}};
  for (const std::string& word : words) {
    int state = 0;
    for (const uint8_t byte : word) {
      std::vector<Machine::Edge>& edges = trie.states[state].edges;
      const int fresh = trie.states.size();
      if (edges.empty() || edges.back().first != byte) edges.push_back({byte, byte, false, fresh});
      state = edges.back().target;
      if (state == fresh) trie.states.emplace_back();
    }
    trie.states[state].accepts = true;
  }
  return builder.machine(std::move(trie));
}

void spell_string(std::string_view text, std::vector<std::string>& words) {
  words.push_back(json_string(text));
  words.push_back(json_string(text, true));
}

void spell_scalar(const Value& scalar, std::vector<std::string>& words) {
  if (scalar.kind == Kind::kString) return spell_string(scalar.text, words);
  words.push_back(scalar.text);
  constexpr long double kExactInDouble = 0x1p53;
  if (scalar.kind == Kind::kNumber && is_whole(scalar.number) &&
      std::abs(scalar.number) <= kExactInDouble) {
    words.push_back(std::to_string(static_cast<int64_t>(scalar.number)));
  }
}

Node add_gap(Builder& builder) {
  constexpr int kMaxIndent = 80;
  enum { kStart, kSpaced, kIndenting };
  Machine gap{.states = {{}, {}, {}}, .most = kMaxIndent};
  gap.states[kStart].edges = {{'\n', '\n', false, kIndenting}, {' ', ' ', false, kSpaced}};
  gap.states[kIndenting].edges = {{'\t', '\t', true, kIndenting}, {' ', ' ', true, kIndenting}};
  for (Machine::State& state : gap.states) state.accepts = true;
  return builder.machine(std::move(gap));
}

}  // namespace lockstep::grammar
