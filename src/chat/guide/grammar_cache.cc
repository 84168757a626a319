#include "chat/guide/grammar_cache.h"

#include <utility>

namespace lockstep {

GrammarCache::Compiled GrammarCache::get(std::string key,
                                         const std::function<Compiled()>& compile) {
  std::unique_lock lock(mutex_);
  if (const auto found = by_key_.find(key); found != by_key_.end()) {
    kept_.splice(kept_.begin(), kept_, found->second);
    return kept_.front().grammar;
  }
  lock.unlock();
  Compiled grammar = compile();
  const size_t bytes = sizeof(Kept) + key.capacity() + bytes_held(*grammar);
  lock.lock();
  if (bytes > capacity_ || by_key_.contains(key)) return grammar;

  kept_.push_front({std::move(key), grammar, bytes});
  by_key_.emplace(kept_.front().key, kept_.begin());
  for (bytes_ += bytes; bytes_ > capacity_; kept_.pop_back()) {
    bytes_ -= kept_.back().bytes;
    by_key_.erase(kept_.back().key);
  }
  return grammar;
}

}  // namespace lockstep
