#include "cli/load/http_client.h"

#include <arpa/inet.h>
#include <curl/curl.h>

#include <algorithm>
#include <deque>
#include <exception>

#include "cli/values.h"
#include "cli/verbs.h"
#include "hub/certificates.h"

namespace lockstep::cli {
namespace {

constexpr long kConnectSeconds = 10;
constexpr long kStallSeconds = 300;  // a request may wait in the server's queue
constexpr int kPollMilliseconds = 1000;
constexpr size_t kRefusalBytes = 64 << 10;

// Empty if the URL has no such part.
std::string url_part(CURLU* url, CURLUPart part) {
  char* text = nullptr;
  if (curl_url_get(url, part, &text, 0) != CURLUE_OK) return "";
  return std::unique_ptr<char, void (*)(void*)>(text, curl_free).get();
}

bool is_loopback(const std::string& host) {
  in_addr address{};
  if (inet_pton(AF_INET, host.c_str(), &address) == 1) {
    // Servers print 0.0.0.0 as their address, and it leads to this machine too.
    return ntohl(address.s_addr) >> 24 == 127 || address.s_addr == 0;
  }
  return host == "localhost" || host == "[::1]";
}

void check(CURLMcode code) {
  if (code != CURLM_OK) fail("cannot run the requests: {}", curl_multi_strerror(code));
}

}  // namespace

struct HttpClient::Shared {
  Shared() = default;
  ~Shared() {
    curl_multi_cleanup(multi);
    curl_slist_free_all(headers);
  }
  Shared(const Shared&) = delete;
  Shared& operator=(const Shared&) = delete;

  void add_header(const std::string& line) { headers = curl_slist_append(headers, line.c_str()); }

  CURLM* multi = curl_multi_init();
  curl_slist* headers = nullptr;
};

class HttpClient::Transfer {
 public:
  Transfer(const HttpClient& client, HttpCall& call) : multi_(client.shared_->multi), call_(call) {
    set(CURLOPT_URL, (client.url_ + call.path).c_str());
    set(CURLOPT_USERAGENT, "lockstep");
    set(CURLOPT_CAINFO, hub::certificate_file());
    set(CURLOPT_HTTPHEADER, client.shared_->headers);
    set(CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, kStallSeconds);
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_WRITEFUNCTION, on_bytes);
    set(CURLOPT_WRITEDATA, this);
    set(CURLOPT_PRIVATE, this);
    set(CURLOPT_ERRORBUFFER, cause_);
    if (client.loopback_) set(CURLOPT_PROXY, "");
    if (!call.body.empty()) set(CURLOPT_POSTFIELDS, call.body.c_str());
    check(curl_multi_add_handle(multi_, curl_.get()));
  }

  ~Transfer() { curl_multi_remove_handle(multi_, curl_.get()); }
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;

  static Transfer& of(CURL* curl) {
    void* transfer = nullptr;
    curl_easy_getinfo(curl, CURLINFO_PRIVATE, &transfer);
    return *static_cast<Transfer*>(transfer);
  }

  void finish(CURLcode code) {
    read_status();
    try {
      if (thrown_) std::rethrow_exception(thrown_);
      if (code != CURLE_OK) call_.failure = cause_[0] != '\0' ? cause_ : curl_easy_strerror(code);
    } catch (const Error& error) {
      call_.failure = error.what();
    }
  }

 private:
  template <class Value>
  void set(CURLoption option, Value value) {
    const CURLcode code = curl_easy_setopt(curl_.get(), option, value);
    if (code != CURLE_OK) fail("cannot set up a request: {}", curl_easy_strerror(code));
  }

  void read_status() { curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &call_.status); }

  // False if no more is wanted.
  bool take(std::string_view bytes) {
    if (call_.status == 0) read_status();
    if (call_.status == 200) {
      call_.on_bytes(bytes);
      return true;
    }
    call_.refusal += bytes;
    return call_.refusal.size() < kRefusalBytes;
  }

  // An exception must not pass through libcurl, so it waits here until the transfer has stopped.
  static size_t on_bytes(char* bytes, size_t /*item_size*/, size_t size, void* context) {
    auto& self = *static_cast<Transfer*>(context);
    try {
      if (self.take({bytes, size})) return size;
    } catch (...) {
      self.thrown_ = std::current_exception();
    }
    return CURL_WRITEFUNC_ERROR;
  }

  CURLM* multi_;
  HttpCall& call_;
  char cause_[CURL_ERROR_SIZE] = {};
  std::unique_ptr<CURL, void (*)(CURL*)> curl_{curl_easy_init(), curl_easy_cleanup};
  std::exception_ptr thrown_;
};

HttpClient::HttpClient(std::string_view url, std::string_view api_key)
    : shared_(std::make_unique<Shared>()) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  const auto part = [&](CURLUPart which) { return url_part(parsed.get(), which); };
  const std::string text(trimmed(url));
  // The message leaves the URL out, since it may hold a password.
  if (curl_url_set(parsed.get(), CURLUPART_URL, text.c_str(), CURLU_GUESS_SCHEME) != CURLUE_OK ||
      (part(CURLUPART_SCHEME) != "http" && part(CURLUPART_SCHEME) != "https") ||
      text.find_first_of("@?#") != std::string::npos) {
    fail_usage(
        "--url must be like http://127.0.0.1:8080 or https://host/v1, with no user or query");
  }
  url_ = part(CURLUPART_URL);
  while (url_.ends_with('/')) url_.pop_back();
  if (!url_.ends_with("/v1")) url_ += "/v1";
  loopback_ = is_loopback(lower_case(part(CURLUPART_HOST)));

  if (std::ranges::any_of(api_key, [](unsigned char c) { return c < ' '; })) {
    fail_usage("--api-key must hold no control character");
  }
  if (!api_key.empty()) shared_->add_header(fmt::format("Authorization: Bearer {}", api_key));
  shared_->add_header("Content-Type: application/json");
  shared_->add_header("Expect:");  // or a long prompt waits for a round trip
}

HttpClient::~HttpClient() = default;

void HttpClient::perform(std::span<HttpCall> calls) {
  CURLM* multi = shared_->multi;
  std::deque<Transfer> transfers;
  for (HttpCall& call : calls) transfers.emplace_back(*this, call);

  int running = 0;
  check(curl_multi_perform(multi, &running));
  while (running > 0) {
    check(curl_multi_poll(multi, nullptr, 0, kPollMilliseconds, nullptr));
    check(curl_multi_perform(multi, &running));
  }
  int unread = 0;
  while (const CURLMsg* done = curl_multi_info_read(multi, &unread)) {
    Transfer::of(done->easy_handle).finish(done->data.result);
  }
}

}  // namespace lockstep::cli
