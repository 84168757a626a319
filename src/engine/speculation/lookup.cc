#include "engine/speculation/lookup.h"

#include <algorithm>
#include <bit>

namespace lockstep {
namespace {

constexpr size_t kEntriesPerToken = 8;
constexpr size_t kMostEntries = size_t{1} << 20;
// Most replies end long before their limit. A longer one only forgets more of its oldest runs.
constexpr int kUsualReply = 8192;
// A longer match is no better evidence.
constexpr int kLongestMatch = 48;

size_t table_size(size_t prompt, int longest_reply) {
  const size_t tokens = prompt + std::min(longest_reply, kUsualReply);
  return std::clamp(std::bit_ceil(kEntriesPerToken * tokens), size_t{4096}, kMostEntries);
}

// A first estimate, which the engine corrects by what it measures.
float chance_after(int matched) {
  return static_cast<float>(matched - 1) / static_cast<float>(matched + 2);
}

}  // namespace

Lookup::Lookup(std::span<const Token> prompt, int longest_reply)
    : table_(table_size(prompt.size(), longest_reply)) {
  text_.reserve(prompt.size() + longest_reply);
  for (const Token token : prompt) append(token);
}

void Lookup::append(Token token) {
  for (const uint32_t entry : entries_of_runs({})) {
    table_[entry] = static_cast<int32_t>(text_.size());
  }
  text_.push_back(token);
}

Guesses Lookup::after(std::span<const Token> path) const {
  int best_length = 0;
  int best_place = 0;
  for (const uint32_t entry : entries_of_runs(path)) {
    const int place = table_[entry];
    if (place == best_place) continue;
    const int length = match_length(place, path);
    if (length > best_length || (length == best_length && place > best_place)) {
      best_length = length;
      best_place = place;
    }
  }
  Guesses guesses;
  if (best_length >= kRunLengths[0]) {
    guesses.push_back({text_[best_place], chance_after(best_length)});
  }
  return guesses;
}

// Where the table holds the runs that end with the text and `path`.
Lookup::Entries Lookup::entries_of_runs(std::span<const Token> path) const {
  const size_t end = text_.size() + path.size();
  Entries entries;
  uint64_t hash = 0;
  size_t hashed = 0;
  for (const size_t length : kRunLengths) {
    if (length > end) break;
    while (hashed < length) {
      hash = (std::rotl(hash, 23) + at(end - ++hashed, path) + 1) * 0x9E3779B97F4A7C15;
    }
    entries.push_back((hash >> 32) & (table_.size() - 1));
  }
  return entries;
}

int Lookup::match_length(int place, std::span<const Token> path) const {
  const size_t last = text_.size() + path.size() - 1;
  const int most = std::min(place, kLongestMatch);
  int length = 0;
  while (length < most && text_[place - 1 - length] == at(last - length, path)) ++length;
  return length;
}

}  // namespace lockstep
