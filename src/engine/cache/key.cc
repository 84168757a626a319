#include "engine/cache/key.h"

#include <fmt/format.h>
#include <openssl/evp.h>

#include "base/error.h"

namespace lockstep::cache {
namespace {

Key sha256(std::string_view bytes) {
  Key key;
  if (EVP_Digest(bytes.data(), bytes.size(), key.data(), nullptr, EVP_sha256(), nullptr) != 1) {
    fail("OpenSSL cannot compute SHA-256");
  }
  return key;
}

}  // namespace

// The first byte keeps the two kinds apart, so that no text can stand for a prefix.
Key key_of(std::string_view text) { return sha256(std::string("T").append(text)); }

Key key_after(const Key& parent, std::span<const Token> tokens) {
  std::string bytes = "P";
  bytes.append(parent.begin(), parent.end());
  bytes.append(reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes());
  return sha256(bytes);
}

std::string hex(const Key& key) { return fmt::format("{:02x}", fmt::join(key, "")); }

bool is_hex_key(std::string_view text) {
  return text.size() == 2 * sizeof(Key) &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace lockstep::cache
