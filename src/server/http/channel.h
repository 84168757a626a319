// A connection's socket, as the thread that serves it sees it.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <span>
#include <string_view>

namespace lockstep::server {

using Clock = std::chrono::steady_clock;

// Only pause() blocks.
class Channel {
 public:
  enum class Direction { kRead, kWrite };
  enum class Phase { kServing, kDraining, kStopping };

  virtual ~Channel() = default;

  // These return how many bytes moved, which may be none, or throw ClientGone.
  virtual size_t read(std::span<char> into) = 0;
  virtual size_t write(std::string_view bytes) = 0;
  virtual void end_output() = 0;

  // Returns when bytes can move, at a wake-up, at a new phase, or at the deadline; perhaps sooner.
  virtual void pause(Direction direction, Clock::time_point deadline) = 0;

  virtual Phase phase() const = 0;
  // Whether a waker has been called since the last call of this.
  virtual bool take_wake_up() = 0;
  virtual std::function<void()> waker() = 0;
};

}  // namespace lockstep::server
