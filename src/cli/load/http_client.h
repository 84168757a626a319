// Many requests to one server at once, on the calling thread.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace lockstep::cli {

struct HttpCall {
  std::string path;  // below /v1
  std::string body;  // JSON to post, or empty to get
  // Gets the body of a successful answer piece by piece. An Error that it throws ends this call
  // alone, and becomes its `failure`.
  std::function<void(std::string_view)> on_bytes;

  long status = 0;      // 0 if nothing answered
  std::string refusal;  // the start of the body, if the status is not 200
  std::string failure;  // why the transfer broke off, if it did
};

class HttpClient {
 public:
  // The URL may end in /v1 or not. Fails with a UsageError if it or the key is malformed.
  HttpClient(std::string_view url, std::string_view api_key);
  ~HttpClient();
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;

  // Ends in /v1.
  const std::string& url() const { return url_; }

  // Starts the calls together, and returns when all have ended. Connections stay open for the next.
  void perform(std::span<HttpCall> calls);

 private:
  struct Shared;
  class Transfer;

  std::string url_;
  bool loopback_ = false;
  std::unique_ptr<Shared> shared_;
};

}  // namespace lockstep::cli
