// One HTTP request and its response, as a handler sees them. Each handler has a thread to itself,
// so it is plain blocking code.
#pragma once

#include <chrono>
#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep::server {

// The client has left, or has stopped reading. Handlers let it pass.
class ClientGone : public std::exception {};

class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual std::string_view method() const = 0;
  // Decoded, and without the query.
  virtual std::string_view path() const = 0;
  virtual std::optional<std::string_view> header(std::string_view name) const = 0;
  virtual std::string_view body() const = 0;

  // A handler calls one of these two, once.
  virtual void respond(int status, std::string_view content_type, std::string body) = 0;
  virtual void open_event_stream() = 0;

  // Adds a server-sent event, whose `data` is one line. An empty name leaves out the `event:` line.
  // Events leave together at the next wait(), or when the handler returns, which ends the stream.
  // A large batch leaves at once, so this too may throw ClientGone.
  virtual void send_event(std::string_view name, std::string_view data) = 0;

  // Returns true when woken and false after the timeout. Throws ClientGone as soon as it is so,
  // and an ApiError of status 503 if the server stops without waiting for this request.
  virtual bool wait(std::chrono::milliseconds timeout) = 0;
  // Wakes the present or the next wait(). Any thread may call it, also after the exchange has
  // ended.
  virtual std::function<void()> waker() = 0;
};

}  // namespace lockstep::server
