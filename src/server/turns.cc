#include "server/turns.h"

#include <algorithm>
#include <chrono>

namespace lockstep::server {

void Turns::await(Exchange& exchange) {
  if (exchange.body().size() <= kMaxSmallBytes) return;
  std::unique_lock lock(mutex_);
  line_.push_back({&exchange, exchange.waker()});
  const auto ahead = [&]() -> size_t {
    return std::ranges::find(line_, &exchange, &Place::exchange) - line_.begin();
  };
  while (ahead() >= kAtOnce) {
    lock.unlock();
    exchange.wait(std::chrono::minutes(1));
    lock.lock();
  }
}

void Turns::leave(const Exchange& exchange) {
  const std::lock_guard lock(mutex_);
  const auto place = std::ranges::find(line_, &exchange, &Place::exchange);
  if (place == line_.end()) return;
  line_.erase(place);
  if (line_.size() >= kAtOnce) line_[kAtOnce - 1].wake();
}

}  // namespace lockstep::server
