#include "text/stretch_cache.h"

namespace lockstep {

size_t StretchCache::Entry::bytes() const {
  constexpr size_t kNodeBytes = 256;  // in the list and in the index
  return kNodeBytes + scope.size() + text.size() + tokens.size() * sizeof(Token);
}

bool StretchCache::recall(std::string_view scope, std::string_view text, std::vector<Token>& out) {
  const std::scoped_lock lock(mutex_);
  const auto found = index_.find({scope, text});
  if (found == index_.end()) return false;
  entries_.splice(entries_.begin(), entries_, found->second);
  out.insert(out.end(), found->second->tokens.begin(), found->second->tokens.end());
  return true;
}

void StretchCache::keep(std::string_view scope, std::string_view text,
                        std::span<const Token> tokens) {
  std::list<Entry> fresh;
  const Entry& entry = fresh.emplace_back(
      Entry{std::string(scope), std::string(text), {tokens.begin(), tokens.end()}});
  if (entry.bytes() > budget_) return;
  const std::scoped_lock lock(mutex_);
  if (!index_.emplace(entry.key(), fresh.begin()).second) return;
  bytes_ += entry.bytes();
  entries_.splice(entries_.begin(), fresh);
  while (bytes_ > budget_) {
    bytes_ -= entries_.back().bytes();
    index_.erase(entries_.back().key());
    entries_.pop_back();
  }
}

}  // namespace lockstep
