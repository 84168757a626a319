#include "hub/http.h"

#include <curl/curl.h>

#include <exception>
#include <memory>

#include "hub/certificates.h"
#include "hub/hub.h"

namespace lockstep::hub {
namespace {

constexpr long kConnectSeconds = 10;
constexpr long kStallSeconds = 30;
constexpr long kMaxRedirects = 10;
constexpr long kBufferBytes = 512L << 10;

class Transfer {
 public:
  Transfer(const Environment& environment, const Request& request)
      : environment_(environment), request_(request) {
    set(CURLOPT_URL, (environment.endpoint + request.path).c_str());
    set(CURLOPT_PROTOCOLS_STR, "http,https");
    set(CURLOPT_USERAGENT, "lockstep");
    set(CURLOPT_CAINFO, certificate_file());
    set(CURLOPT_FOLLOWLOCATION, 1L);
    set(CURLOPT_MAXREDIRS, kMaxRedirects);
    set(CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, kStallSeconds);
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_FAILONERROR, 1L);
    set(CURLOPT_BUFFERSIZE, kBufferBytes);
    set(CURLOPT_WRITEFUNCTION, on_bytes);
    set(CURLOPT_WRITEDATA, this);
    set(CURLOPT_XFERINFOFUNCTION, on_wait);
    set(CURLOPT_XFERINFODATA, this);
    set(CURLOPT_NOPROGRESS, request.on_wait ? 0L : 1L);
    if (request.offset > 0) set(CURLOPT_RANGE, fmt::format("{}-", request.offset).c_str());
    if (!environment.token.empty()) {
      // libcurl withholds credentials once a redirect changes the scheme, the host or the port.
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, environment.token.c_str());
    }
  }

  std::string run() {
    const CURLcode code = curl_easy_perform(curl_.get());
    if (thrown_) std::rethrow_exception(thrown_);
    if (code == CURLE_HTTP_RETURNED_ERROR || (code == CURLE_OK && !succeeded())) fail_on_status();
    if (code == CURLE_SSL_CACERT_BADFILE) {
      fail_unreachable("no certificates can be read: install the system's, or set SSL_CERT_FILE");
    }
    if (code != CURLE_OK) fail_unreachable(curl_easy_strerror(code));
    curl_header* link = nullptr;
    const bool linked =
        curl_easy_header(curl_.get(), "Link", 0, CURLH_HEADER, -1, &link) == CURLHE_OK;
    return linked ? link->value : "";
  }

 private:
  template <class Value>
  void set(CURLoption option, Value value) {
    const CURLcode code = curl_easy_setopt(curl_.get(), option, value);
    if (code != CURLE_OK) fail("cannot set up a download: {}", curl_easy_strerror(code));
  }

  long status() const {
    long status = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &status);
    return status;
  }

  bool succeeded() const { return status() == 200 || status() == 206; }

  // An exception must not pass through libcurl, so it waits here until the transfer has stopped.
  template <class Work>
  bool guarded(const Work& work) {
    try {
      work();
    } catch (...) {
      thrown_ = std::current_exception();
    }
    return !thrown_;
  }

  static size_t on_bytes(char* bytes, size_t /*item_size*/, size_t size, void* context) {
    auto& self = *static_cast<Transfer*>(context);
    const uint64_t offset = self.received_ + (self.status() == 206 ? self.request_.offset : 0);
    self.received_ += size;
    const bool taken = self.guarded([&] {
      if (!self.succeeded()) self.fail_on_status();
      self.request_.on_bytes(offset, {bytes, size});
    });
    return taken ? size : CURL_WRITEFUNC_ERROR;
  }

  static int on_wait(void* context, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    auto& self = *static_cast<Transfer*>(context);
    return self.guarded(self.request_.on_wait) ? 0 : 1;
  }

  [[noreturn]] void fail_unreachable(std::string_view cause) const {
    throw Unreachable(
        fmt::format("cannot get {} from {}: {}", request_.subject, environment_.endpoint, cause));
  }

  [[noreturn]] void fail_on_status() const {
    const std::string& subject = request_.subject;
    const long code = status();
    // To a stranger, the hub does not admit whether a repository exists.
    if (code == 401 && environment_.token.empty()) {
      fail("{} does not exist, or is private or gated (HTTP 401): check the name, or set HF_TOKEN",
           subject);
    }
    if (code == 401) fail("the hub does not accept your token for {} (HTTP 401)", subject);
    if (code == 403) {
      fail("access to {} is denied (HTTP 403): if it is gated, accept its terms and set HF_TOKEN",
           subject);
    }
    if (code == 404) fail("{} is not on {} (HTTP 404)", subject, environment_.endpoint);
    fail_unreachable(fmt::format("HTTP {}", code));
  }

  const Environment& environment_;
  const Request& request_;
  std::unique_ptr<CURL, void (*)(CURL*)> curl_{curl_easy_init(), curl_easy_cleanup};
  uint64_t received_ = 0;
  std::exception_ptr thrown_;
};

}  // namespace

std::string get(const Environment& environment, const Request& request) {
  return Transfer(environment, request).run();
}

std::string escape_path(std::string_view path) {
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl_easy_escape(nullptr, path.data(), static_cast<int>(path.size())), curl_free);
  std::string result = escaped.get();
  for (size_t slash = 0; (slash = result.find("%2F", slash)) != std::string::npos;) {
    result.erase(slash, 2);
    result[slash] = '/';
  }
  return result;
}

}  // namespace lockstep::hub
