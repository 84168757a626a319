#include "server/http/request_parser.h"

#include <algorithm>
#include <boost/beast/http/basic_parser.hpp>
#include <boost/beast/http/status.hpp>
#include <charconv>
#include <cstdint>
#include <limits>

#include "base/units.h"
#include "server/api_error.h"

namespace lockstep::server {
namespace {

namespace beast = boost::beast;
namespace http = beast::http;
using beast::error_code;

[[noreturn]] void malformed(std::string_view cause) {
  throw ApiError(400, fmt::format("the request is not valid HTTP: {}", cause));
}

std::string decode_path(std::string_view target) {
  if (!target.starts_with('/')) malformed("the target does not begin with /");
  target = target.substr(0, target.find('?'));
  std::string path;
  while (!target.empty()) {
    auto byte = static_cast<unsigned char>(target.front());
    target.remove_prefix(1);
    if (byte == '%') {
      const char* digits = target.data();
      if (target.size() < 2 || std::from_chars(digits, digits + 2, byte, 16).ptr != digits + 2) {
        malformed("a % in the path lacks its two hexadecimal digits");
      }
      target.remove_prefix(2);
    }
    path += static_cast<char>(byte);
  }
  return path;
}

}  // namespace

// Beast's own message parser reserves whatever Content-Length claims, and its limit on the head
// counts only the bytes of one call. This one grows as bytes arrive, and counts them all.
class RequestParser::Parser final : public http::basic_parser<true> {
 public:
  Parser(size_t head_limit, size_t body_limit) : head_limit_(head_limit), body_limit_(body_limit) {
    header_limit(std::numeric_limits<uint32_t>::max());
    basic_parser::body_limit(std::numeric_limits<uint64_t>::max());
  }

  bool parse_head(std::string& input) {
    head_bytes_ += consume(input);
    if (head_bytes_ + (is_header_done() ? 0 : input.size()) > head_limit_) {
      throw ApiError(431,
                     fmt::format("the request's headers exceed {}", format_bytes(head_limit_)));
    }
    if (is_header_done()) finish_head();
    return is_header_done();
  }

  bool parse_body(std::string& input) {
    check_body_size(content_length().value_or(0));
    while (!is_done()) {
      const size_t used = consume(input);
      check_body_size(request_.body.size());
      if (used == 0) break;
    }
    if (!is_done() && input.size() > head_limit_) malformed("a chunk's header does not end");
    return is_done();
  }

  const HttpRequest& request() const { return request_; }

 private:
  size_t consume(std::string& input) {
    if (input.empty()) return 0;
    error_code error;
    const size_t used = put(boost::asio::const_buffer(input.data(), input.size()), error);
    if (error && error != http::error::need_more) malformed(error.message());
    input.erase(0, used);
    return used;
  }

  auto count_headers(std::string_view name) const {
    return std::ranges::count_if(
        request_.headers, [&](const auto& field) { return beast::iequals(field.first, name); });
  }

  void finish_head() {
    request_.path = decode_path(target_);
    const auto hosts = count_headers("Host");
    if (hosts > 1 || (hosts == 0 && !request_.http_1_0)) malformed("it needs one Host header");
    const auto coding = request_.header("Transfer-Encoding");
    if (coding && (request_.http_1_0 || !beast::iequals(*coding, "chunked"))) {
      malformed("the only Transfer-Encoding is HTTP/1.1's chunked");
    }
    request_.keep_alive = keep_alive();
    request_.expects_continue =
        !request_.http_1_0 &&
        beast::iequals(request_.header("Expect").value_or(""), "100-continue");
  }

  void check_body_size(uint64_t bytes) const {
    if (bytes <= body_limit_) return;
    throw ApiError(413, fmt::format("the request's body exceeds {}, the server's --max-body",
                                    format_bytes(body_limit_)));
  }

  void on_request_impl(http::verb, beast::string_view method, beast::string_view target,
                       int version, error_code&) override {
    request_.method = std::string_view(method);
    request_.http_1_0 = version == 10;
    target_ = std::string_view(target);
  }

  // Trailers come here too, and must not pass for headers.
  void on_field_impl(http::field, beast::string_view name, beast::string_view value,
                     error_code&) override {
    if (!is_header_done()) request_.headers.emplace_back(name, value);
  }

  size_t on_body_impl(beast::string_view bytes, error_code&) override {
    request_.body.append(bytes.data(), bytes.size());
    return bytes.size();
  }

  size_t on_chunk_body_impl(uint64_t, beast::string_view bytes, error_code& error) override {
    return on_body_impl(bytes, error);
  }

  void on_response_impl(int, beast::string_view, int, error_code&) override {}
  void on_header_impl(error_code&) override {}
  void on_body_init_impl(const boost::optional<uint64_t>&, error_code&) override {}
  void on_chunk_header_impl(uint64_t, beast::string_view, error_code&) override {}
  void on_finish_impl(error_code&) override {}

  size_t head_limit_;
  size_t body_limit_;
  size_t head_bytes_ = 0;
  std::string target_;
  HttpRequest request_;
};

std::optional<std::string_view> HttpRequest::header(std::string_view name) const {
  for (const auto& [key, value] : headers) {
    if (beast::iequals(key, name)) return value;
  }
  return std::nullopt;
}

RequestParser::RequestParser(size_t head_limit, size_t body_limit)
    : parser_(std::make_unique<Parser>(head_limit, body_limit)) {}

RequestParser::~RequestParser() = default;

bool RequestParser::parse_head(std::string& input) { return parser_->parse_head(input); }

bool RequestParser::parse_body(std::string& input) { return parser_->parse_body(input); }

bool RequestParser::done() const { return parser_->is_done(); }

const HttpRequest& RequestParser::request() const { return parser_->request(); }

std::string_view reason_phrase(int status) {
  const http::status known = http::int_to_status(status);
  if (known == http::status::unknown) return {};
  return http::obsolete_reason(known);
}

}  // namespace lockstep::server
