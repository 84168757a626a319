#include "server/guards.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>

#include "base/letter_case.h"
#include "server/api_error.h"

namespace lockstep::server {
namespace {

bool admits(const std::vector<std::string>& list, std::string_view name) {
  return std::ranges::any_of(list,
                             [&](const auto& entry) { return entry == name || entry == "*"; });
}

std::array<unsigned char, SHA256_DIGEST_LENGTH> sha256(std::string_view text) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  if (!SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data())) {
    throw ApiError(500, "the server cannot check keys: OpenSSL has no SHA-256");
  }
  return digest;
}

// Digests have one length, so the time taken tells nothing of how close a guess is.
bool is_one_of(const std::vector<std::string>& keys, std::string_view given) {
  const auto digest = sha256(given);
  bool found = false;
  for (const std::string& key : keys) {
    found |= CRYPTO_memcmp(digest.data(), sha256(key).data(), digest.size()) == 0;
  }
  return found;
}

std::string_view bearer_token(std::string_view authorization) {
  constexpr std::string_view kScheme = "bearer ";
  if (lower_case(authorization.substr(0, kScheme.size())) != kScheme) return {};
  const size_t start = authorization.find_first_not_of(' ', kScheme.size());
  return authorization.substr(std::min(start, authorization.size()));
}

// Either may be empty.
std::array<std::string_view, 2> keys_of(const Exchange& exchange) {
  return {bearer_token(exchange.header("Authorization").value_or("")),
          exchange.header("x-api-key").value_or("")};
}

}  // namespace

void Access::check_host(const Exchange& exchange) const {
  const auto host = exchange.header("Host");
  if (!host) return;  // HTTP/1.0, which no browser speaks
  const std::string name = host_name(*host);
  if (name == "localhost" || name.ends_with(".localhost") || is_ip_address(name)) return;
  if (admits(hosts, name)) return;
  throw ApiError(
      403, fmt::format("the Host '{}' is not allowed; the server's --allow-host adds one", name));
}

void Access::check_origin(const Exchange& exchange) const {
  const auto given = exchange.header("Origin");
  if (!given) return;
  const std::string origin = lower_case(*given);
  const std::string host = lower_case(exchange.header("Host").value_or(""));
  if (origin == "http://" + host || origin == "https://" + host || admits(origins, origin)) return;
  throw ApiError(
      403,
      fmt::format("the Origin '{}' is not allowed; the server's --allow-origin adds one", origin));
}

void Access::check_key(const Exchange& exchange) const {
  if (api_keys.empty()) return;
  const auto [bearer, plain] = keys_of(exchange);
  if (bearer.empty() && plain.empty()) {
    throw ApiError(401, "an API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`");
  }
  if (!is_one_of(api_keys, bearer) && !is_one_of(api_keys, plain)) {
    throw ApiError(401, "the API key is wrong");
  }
}

std::string Access::identity(const Exchange& exchange) const {
  const auto counts = [&](std::string_view key) {
    return api_keys.empty() ? !key.empty() : is_one_of(api_keys, key);
  };
  auto [one, other] = keys_of(exchange);
  if (!counts(one)) one = other;
  if (!counts(other)) other = one;
  std::string digests;
  for (const auto& digest : {sha256(std::min(one, other)), sha256(std::max(one, other))}) {
    digests.append(digest.begin(), digest.end());
  }
  return digests;
}

std::string host_name(std::string_view host) {
  if (host.starts_with('[')) return lower_case(host.substr(1, host.find(']') - 1));
  host = host.substr(0, host.find(':'));
  if (host.ends_with('.')) host.remove_suffix(1);
  return lower_case(host);
}

bool is_ip_address(const std::string& text) {
  in6_addr address{};
  return inet_pton(AF_INET, text.c_str(), &address) == 1 ||
         inet_pton(AF_INET6, text.c_str(), &address) == 1;
}

bool is_loopback_address(const std::string& text) {
  in6_addr address{};
  if (inet_pton(AF_INET, text.c_str(), &address) == 1) return address.s6_addr[0] == 127;
  return inet_pton(AF_INET6, text.c_str(), &address) == 1 && IN6_IS_ADDR_LOOPBACK(&address);
}

}  // namespace lockstep::server
