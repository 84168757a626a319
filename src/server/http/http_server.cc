#include "server/http/http_server.h"

#include <array>
#include <atomic>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <csignal>
#include <map>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/log.h"

namespace lockstep::server {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;
using Phase = Channel::Phase;
using WorkGuard = asio::executor_work_guard<asio::io_context::executor_type>;

// Connections past the limit that are being refused at one time. Still more wait to be accepted.
constexpr size_t kMostSurplus = 64;
constexpr std::chrono::milliseconds kAcceptRetry{50};

// Each has an event loop of its own, which runs only inside pause().
class SocketChannel final : public Channel, public std::enable_shared_from_this<SocketChannel> {
 public:
  tcp::socket& socket() { return socket_; }

  // Any thread may call it.
  void enter(Phase phase) {
    phase_ = phase;
    interrupt();
  }

  size_t read(std::span<char> into) override {
    error_code error;
    const size_t count = socket_.read_some(asio::buffer(into.data(), into.size()), error);
    check(error);
    return count;
  }

  size_t write(std::string_view bytes) override {
    error_code error;
    const size_t count = socket_.write_some(asio::buffer(bytes.data(), bytes.size()), error);
    check(error);
    return count;
  }

  void end_output() override {
    error_code error;
    check(socket_.shutdown(tcp::socket::shutdown_send, error));
  }

  void pause(Direction direction, Clock::time_point deadline) override {
    bool& watched = watched_.at(static_cast<size_t>(direction));
    if (!std::exchange(watched, true)) {
      socket_.async_wait(
          direction == Direction::kRead ? tcp::socket::wait_read : tcp::socket::wait_write,
          [&watched](const error_code&) { watched = false; });
    }
    context_.run_one_until(deadline);
  }

  Phase phase() const override { return phase_; }
  bool take_wake_up() override { return woken_.exchange(false); }

  std::function<void()> waker() override {
    return [weak = weak_from_this()] {
      const std::shared_ptr<SocketChannel> self = weak.lock();
      if (self && !self->woken_.exchange(true)) self->interrupt();
    };
  }

 private:
  static void check(const error_code& error) {
    if (error && error != asio::error::would_block) throw ClientGone();
  }

  void interrupt() {
    asio::post(context_, [] {});
  }

  asio::io_context context_{1};
  WorkGuard work_{context_.get_executor()};
  tcp::socket socket_{context_};
  std::array<bool, 2> watched_{};
  std::atomic<bool> woken_ = false;
  std::atomic<Phase> phase_ = Phase::kServing;
};

std::string url_of(const tcp::endpoint& endpoint) {
  const std::string address = endpoint.address().to_string();
  return endpoint.address().is_v6() ? fmt::format("http://[{}]:{}", address, endpoint.port())
                                    : fmt::format("http://{}:{}", address, endpoint.port());
}

}  // namespace

// Its state, but for cut_short_, belongs to the thread that calls run().
class HttpServer::Acceptor {
 public:
  explicit Acceptor(const Options& options) : options_(options) {
    const tcp::endpoint wanted(asio::ip::make_address(options.address), options.port);
    try {
      acceptor_ = tcp::acceptor(context_, wanted);
    } catch (const boost::system::system_error& error) {
      fail("cannot listen on {}: {}", url_of(wanted), error.code().message());
    }
    endpoint_ = acceptor_.local_endpoint();
  }

  int port() const { return endpoint_.port(); }

  bool run(const HttpHandler& handler) {
    handler_ = &handler;
    const WorkGuard work(context_.get_executor());
    signals_.add(SIGINT);
    signals_.add(SIGTERM);
    await_signal();
    accept();
    log::info("listening on {}", url_of(endpoint_));
    while (phase_ == Phase::kServing || !connections_.empty()) context_.run_one();
    signals_.clear();
    return !cut_short_;
  }

  void request_drain() {
    asio::post(context_, [this] {
      if (phase_ == Phase::kServing) drain();
    });
  }

 private:
  using ChannelPointer = std::shared_ptr<SocketChannel>;

  void await_signal() {
    signals_.async_wait([this](const error_code& error, int) {
      if (error) return;
      if (phase_ == Phase::kServing) {
        drain();
      } else {
        enter(Phase::kStopping);
      }
      await_signal();
    });
  }

  void drain() {
    acceptor_.close();
    enter(Phase::kDraining);
    log::info("stopping: open requests have {} s to finish", options_.drain_timeout.count());
    drain_timer_.expires_after(options_.drain_timeout);
    drain_timer_.async_wait([this](const error_code&) { enter(Phase::kStopping); });
  }

  void enter(Phase phase) {
    phase_ = phase;
    for (const auto& [channel, thread] : connections_) channel->enter(phase);
  }

  // The channel takes its file descriptors first: if they lack, the client waits and is not
  // dropped.
  void accept() {
    if (phase_ != Phase::kServing) return;
    if (surplus_ >= kMostSurplus) return accept_later("too many connections");
    try {
      const auto channel = std::make_shared<SocketChannel>();
      acceptor_.async_accept(channel->socket(), [this, channel](const error_code& error) {
        if (phase_ != Phase::kServing) return;
        if (error) return accept_later(error.message());
        start(channel);
      });
    } catch (const std::exception& error) {
      accept_later(error.what());
    }
  }

  void accept_later(const std::string& cause) {
    if (const auto now = Clock::now(); now >= next_warning_) {
      log::warning("new connections must wait: {}", cause);
      next_warning_ = now + std::chrono::minutes(1);
    }
    retry_timer_.expires_after(kAcceptRetry);
    retry_timer_.async_wait([this](const error_code&) { accept(); });
  }

  void start(const ChannelPointer& channel) {
    const bool surplus =
        std::cmp_greater_equal(connections_.size() - surplus_, options_.limits.connections);
    try {
      std::thread& thread = connections_[channel];
      thread = std::thread([this, channel, surplus] { serve(channel, surplus); });
    } catch (const std::exception& error) {
      connections_.erase(channel);
      return accept_later(error.what());
    }
    if (surplus) ++surplus_;
    accept();
  }

  // On the connection's thread.
  void serve(const ChannelPointer& channel, bool surplus) {
    try {
      channel->socket().non_blocking(true);
      channel->socket().set_option(tcp::no_delay(true));
      if (!serve_connection(*channel, options_.limits, surplus, *handler_)) cut_short_ = true;
    } catch (const std::exception& error) {
      log::error("a connection failed: {}", error.what());
    }
    asio::post(context_, [this, channel, surplus] {
      connections_.extract(channel).mapped().join();
      if (surplus) --surplus_;
    });
  }

  const Options options_;
  const HttpHandler* handler_ = nullptr;
  asio::io_context context_{1};
  tcp::acceptor acceptor_{context_};
  tcp::endpoint endpoint_;
  asio::signal_set signals_{context_};
  asio::steady_timer retry_timer_{context_};
  asio::steady_timer drain_timer_{context_};
  Phase phase_ = Phase::kServing;
  std::map<ChannelPointer, std::thread> connections_;
  size_t surplus_ = 0;  // of those
  std::atomic<bool> cut_short_ = false;
  Clock::time_point next_warning_;
};

HttpServer::HttpServer(const Options& options) : acceptor_(std::make_unique<Acceptor>(options)) {}

HttpServer::~HttpServer() = default;

int HttpServer::port() const { return acceptor_->port(); }

bool HttpServer::run(const HttpHandler& handler) { return acceptor_->run(handler); }

void HttpServer::drain() { acceptor_->request_drain(); }

}  // namespace lockstep::server
