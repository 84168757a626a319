#include "server/http/connection.h"

#include <algorithm>
#include <array>
#include <ctime>
#include <string>
#include <utility>

#include "base/log.h"
#include "server/api_error.h"
#include "server/http/request_parser.h"

namespace lockstep::server {
namespace {

using namespace std::chrono_literals;
using Direction = Channel::Direction;
using Phase = Channel::Phase;

// How long a client that is being turned away may be silent, and may go on sending.
constexpr auto kPartingSilence = 1s;
constexpr auto kPartingTime = 10s;

// Events past this size leave without waiting for the others, so that they never pile up.
constexpr size_t kEventBatchBytes = 64 << 10;

std::string http_date() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%a, %d %b %Y %H:%M:%S GMT", gmtime_r(&now, &parts));
  return text.data();
}

// Blocking input and output, with deadlines.
struct Connection {
  // Adds what has arrived to `input`. False if nothing has.
  bool read_ready() {
    std::array<char, 16 << 10> block;
    const size_t count = channel.read(block);
    input.append(block.data(), count);
    return count > 0;
  }

  // Waits for more input. False at the deadline, or once the server has reached the phase.
  bool read(Clock::time_point deadline, Phase until) {
    while (Clock::now() < deadline && channel.phase() != Phase::kStopping) {
      if (read_ready()) return true;
      if (channel.phase() >= until) break;
      channel.pause(Direction::kRead, deadline);
    }
    return false;
  }

  void write(std::string_view bytes) {
    auto deadline = Clock::now() + limits.idle_timeout;
    while (!bytes.empty()) {
      if (const size_t count = channel.write(bytes); count > 0) {
        bytes.remove_prefix(count);
        deadline = Clock::now() + limits.idle_timeout;
      } else if (Clock::now() < deadline && channel.phase() != Phase::kStopping) {
        channel.pause(Direction::kWrite, deadline);
      } else {
        cut_short = channel.phase() == Phase::kStopping;
        throw ClientGone();
      }
    }
  }

  void refuse_if_stopping() {
    if (channel.phase() != Phase::kStopping) return;
    cut_short = true;
    throw ApiError(503, "the server is stopping, and cannot finish this request");
  }

  // False if the connection is idle for too long, or while the server drains.
  bool await_request() {
    const auto deadline = Clock::now() + limits.idle_timeout;
    do {
      input.erase(0, input.find_first_not_of("\r\n"));  // some clients end a body with a line
    } while (input.empty() && read(deadline, Phase::kDraining));
    return !input.empty();
  }

  // Closing a socket with unread input resets it, and the client may then lose our response.
  void linger() {
    channel.end_output();
    const auto deadline = Clock::now() + kPartingTime;
    while (read(std::min(deadline, Clock::now() + kPartingSilence), Phase::kStopping))
      input.clear();
  }

  Channel& channel;
  const HttpLimits& limits;
  bool surplus = false;
  bool cut_short = false;
  std::string input;
};

class HttpExchange final : public Arrival {
 public:
  explicit HttpExchange(Connection& connection)
      : connection_(connection),
        parser_(HttpLimits::kHeadBytes, connection.limits.body_bytes),
        request_(parser_.request()),
        deadline_(Clock::now() + (connection.surplus ? kPartingSilence
                                                     : connection.limits.idle_timeout *
                                                           HttpLimits::kIdleTimeoutsPerRequest)) {}

  std::string_view method() const override { return request_.method; }
  std::string_view path() const override { return request_.path; }
  std::string_view body() const override { return request_.body; }
  int status() const override { return status_; }

  std::optional<std::string_view> header(std::string_view name) const override {
    return request_.header(name);
  }

  void read_head() override {
    while (!parser_.parse_head(connection_.input)) read_more();
    if (connection_.surplus) refuse_as_surplus();
    reusable_ = request_.keep_alive;
  }

  void read_body() override {
    bool owes_continue = request_.expects_continue;
    while (!parser_.parse_body(connection_.input)) {
      if (std::exchange(owes_continue, false)) connection_.write("HTTP/1.1 100 Continue\r\n\r\n");
      read_more();
    }
  }

  void add_header(std::string_view name, std::string_view value) override {
    headers_ += fmt::format("{}: {}\r\n", name, value);
  }

  void respond(int status, std::string_view content_type, std::string body) override {
    if (status != 204) {
      add_header("Content-Type", content_type);
      add_header("Content-Length", std::to_string(body.size()));
    }
    begin_response(status);
    if (method() != "HEAD") output_ += body;
  }

  void open_event_stream() override {
    add_header("Content-Type", "text/event-stream; charset=utf-8");
    add_header("Cache-Control", "no-cache");
    add_header("X-Accel-Buffering", "no");  // or nginx holds the events back
    chunked_ = !request_.http_1_0;
    if (chunked_) {
      add_header("Transfer-Encoding", "chunked");
    } else {
      reusable_ = false;
    }
    begin_response(200);
  }

  void send_event(std::string_view name, std::string_view data) override {
    if (!name.empty()) events_.append("event: ").append(name).append("\n");
    events_.append("data: ").append(data).append("\n\n");
    if (events_.size() >= kEventBatchBytes) flush();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    const auto deadline = Clock::now() + timeout;
    Channel& channel = connection_.channel;
    flush();
    while (true) {
      read_ahead();
      connection_.refuse_if_stopping();
      if (channel.take_wake_up()) return true;
      if (Clock::now() >= deadline) return false;
      channel.pause(Direction::kRead, deadline);
    }
  }

  std::function<void()> waker() override { return connection_.channel.waker(); }

  // Sends the rest of the response. Returns whether another request may follow.
  bool finish() {
    frame_events();
    if (chunked_) output_ += "0\r\n\r\n";
    flush();
    if (reusable_ && status_ != 0) return true;
    if (!parser_.done() || !connection_.input.empty()) connection_.linger();
    return false;
  }

 private:
  [[noreturn]] void refuse_as_surplus() const {
    throw ApiError(503, fmt::format("the server has its {} connections open (--max-connections)",
                                    connection_.limits.connections));
  }

  void read_more() {
    const auto deadline = std::min(deadline_, Clock::now() + connection_.limits.idle_timeout);
    if (connection_.read(deadline, Phase::kStopping)) return;
    connection_.refuse_if_stopping();
    if (connection_.surplus) refuse_as_surplus();
    throw ApiError(408, "the request arrived too slowly");
  }

  // Only by reading do we learn that the client has left. What it has sent ahead is kept, within
  // a limit; past that the connection closes after this response, and the client must resend.
  void read_ahead() {
    connection_.read_ready();
    if (connection_.input.size() <= HttpLimits::kHeadBytes) return;
    connection_.input.resize(HttpLimits::kHeadBytes);
    reusable_ = false;
  }

  void begin_response(int status) {
    status_ = status;
    reusable_ = reusable_ && parser_.done() && connection_.channel.phase() == Phase::kServing;
    add_header("Date", http_date());
    add_header("Connection", reusable_ ? "keep-alive" : "close");
    output_ = fmt::format("HTTP/1.1 {} {}\r\n{}\r\n", status, reason_phrase(status), headers_);
  }

  void frame_events() {
    if (events_.empty()) return;
    output_ += chunked_ ? fmt::format("{:x}\r\n{}\r\n", events_.size(), events_) : events_;
    events_.clear();
  }

  void flush() {
    frame_events();
    connection_.write(output_);
    output_.clear();
  }

  Connection& connection_;
  RequestParser parser_;
  const HttpRequest& request_;
  Clock::time_point deadline_;  // for all of the request
  bool reusable_ = false;
  bool chunked_ = false;
  int status_ = 0;
  std::string headers_;
  std::string events_;
  std::string output_;
};

}  // namespace

bool serve_connection(Channel& channel, const HttpLimits& limits, bool surplus,
                      const HttpHandler& handler) {
  Connection connection{.channel = channel, .limits = limits, .surplus = surplus};
  try {
    while (surplus || connection.await_request()) {
      HttpExchange exchange(connection);
      handler(exchange);
      if (!exchange.finish()) break;
    }
  } catch (const ClientGone&) {
    log::debug("a client has left");
  }
  return !connection.cut_short;
}

}  // namespace lockstep::server
