#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::server {

struct HttpRequest {
  // The first of that name, in any letter case.
  std::optional<std::string_view> header(std::string_view name) const;

  std::string method;
  std::string path;  // decoded, and without the query
  std::vector<std::pair<std::string, std::string>> headers;
  std::string body;
  bool http_1_0 = false;
  bool keep_alive = false;
  bool expects_continue = false;
};

// Reads one request from bytes as they come.
class RequestParser {
 public:
  RequestParser(size_t head_limit, size_t body_limit);
  ~RequestParser();

  // These erase from `input` what they use, and return whether that part is now whole. They throw
  // an ApiError for what is malformed or too large. A declared length is refused before any input.
  bool parse_head(std::string& input);
  bool parse_body(std::string& input);

  bool done() const;
  const HttpRequest& request() const;

 private:
  class Parser;
  std::unique_ptr<Parser> parser_;
};

// Such as "Not Found". Empty for a status that HTTP does not name.
std::string_view reason_phrase(int status);

}  // namespace lockstep::server
