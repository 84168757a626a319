// HTTP/1.1 over one channel.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <string_view>

#include "server/http/channel.h"
#include "server/http/exchange.h"

namespace lockstep::server {

struct HttpLimits {
  static constexpr size_t kHeadBytes = 32 << 10;     // of the request line and the headers
  static constexpr int kIdleTimeoutsPerRequest = 3;  // in which all of a request must arrive

  size_t body_bytes = 0;
  int connections = 0;
  // The longest silence: between requests, within one, and of a client that should be reading.
  std::chrono::seconds idle_timeout{};
};

// An exchange whose first byte has arrived. The handler reads the rest, so that it can refuse a
// request before taking in its body, and can put every refusal in its own words.
class Arrival : public Exchange {
 public:
  // Call them in this order. They throw an ApiError for what is malformed or past a limit, after
  // which the accessors give whatever was understood, and respond() still works.
  virtual void read_head() = 0;
  virtual void read_body() = 0;

  // For the response that has not yet begun.
  virtual void add_header(std::string_view name, std::string_view value) = 0;
  // Zero until the response has begun.
  virtual int status() const = 0;
};

// If it throws, the connection closes.
using HttpHandler = std::function<void(Arrival&)>;

// Handles requests until the connection should close. On a `surplus` connection, one past the
// limit, read_head() refuses the first. Returns false if the server stopped in mid-request.
bool serve_connection(Channel& channel, const HttpLimits& limits, bool surplus,
                      const HttpHandler& handler);

}  // namespace lockstep::server
