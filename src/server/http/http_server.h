// Accepts connections, and gives each a thread.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "server/http/connection.h"

namespace lockstep::server {

class HttpServer {
 public:
  struct Options {
    std::string address;  // IPv4 or IPv6, in digits
    int port = 0;         // zero takes a free one
    HttpLimits limits;
    std::chrono::seconds drain_timeout{};
  };

  // Takes the port, or fails. Clients that connect before run() wait for it.
  explicit HttpServer(const Options& options);
  ~HttpServer();

  int port() const;

  // Serves until it has drained, which SIGTERM and SIGINT also begin. Returns false if a second
  // signal or the timeout cut requests short.
  bool run(const HttpHandler& handler);

  // Stops accepting, closes idle connections, and lets open requests finish. Any thread may call
  // it.
  void drain();

 private:
  class Acceptor;
  std::unique_ptr<Acceptor> acceptor_;
};

}  // namespace lockstep::server
