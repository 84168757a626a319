// Reading a request's JSON and preparing its prompt takes up to 70 times the body in memory, and
// every connection has a thread. So requests with large bodies do that in turns.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>

#include "server/http/exchange.h"

namespace lockstep::server {

// Any thread may use it.
class Turns {
 public:
  static constexpr size_t kMaxSmallBytes = 256 << 10;  // a body up to this needs no turn
  static constexpr size_t kAtOnce = 2;

  // Ends the exchange's turn, or its wait for one, with the scope. There may be neither.
  class Ending {
   public:
    Ending(Turns& turns, const Exchange& exchange) : turns_(turns), exchange_(exchange) {}
    Ending(const Ending&) = delete;
    Ending& operator=(const Ending&) = delete;
    ~Ending() { turns_.leave(exchange_); }

   private:
    Turns& turns_;
    const Exchange& exchange_;
  };

  // Waits, in order of arrival, and throws as Exchange::wait() does. Make an Ending first.
  void await(Exchange& exchange);

 private:
  struct Place {
    const Exchange* exchange;
    std::function<void()> wake;
  };

  void leave(const Exchange& exchange);

  std::mutex mutex_;
  std::deque<Place> line_;  // the first kAtOnce have their turn
};

}  // namespace lockstep::server
