// Who may use the server. Each check throws an ApiError.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/http/exchange.h"

namespace lockstep::server {

struct Access {
  // Stops a web page that has pointed its own name at this machine (DNS rebinding).
  void check_host(const Exchange& exchange) const;
  // Stops a web page from elsewhere. Call it after check_host().
  void check_origin(const Exchange& exchange) const;
  void check_key(const Exchange& exchange) const;
  // Who asks: digests of the request's right keys, or of any that it has if none is asked for.
  // Their headers make no difference. The length is fixed, so that any text may follow.
  std::string identity(const Exchange& exchange) const;

  std::vector<std::string> api_keys;  // without any, no key is asked for
  // These are in lower case, and "*" admits all.
  std::vector<std::string> hosts;    // as host_name() gives them
  std::vector<std::string> origins;  // such as "https://chat.example:8443"
};

// What a Host header names: in lower case, without the port, brackets or a final dot.
std::string host_name(std::string_view host);

bool is_ip_address(const std::string& text);
bool is_loopback_address(const std::string& text);

}  // namespace lockstep::server
