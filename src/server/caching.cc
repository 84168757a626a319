#include "server/caching.h"

#include <algorithm>
#include <utility>

#include "engine/cache/tier_name.h"

namespace lockstep::server {
namespace {

Json first_difference(const CachedPrompt& prompt) {
  const CacheUse& use = prompt.use;
  if (use.matched == 0 || std::cmp_equal(use.matched, prompt.tokens)) return nullptr;
  return JsonObject{{"token", use.matched}, {"message", use.message}};
}

}  // namespace

std::string read_cache_scope(const Service& service, const Exchange& exchange, const Field& root) {
  constexpr size_t kMaxBytes = 1024;
  const Field field = root["cache_salt"];
  const std::string salt = field.string_or("");
  if (salt.size() > kMaxBytes) field.refuse(fmt::format("is longer than {} bytes", kMaxBytes));
  return service.access.identity(exchange) + salt;
}

JsonObject cache_report(std::span<const CachedPrompt> prompts) {
  CacheReport sum;
  for (const CachedPrompt& prompt : prompts) {
    sum.reused += prompt.use.reused;
    sum.matched += prompt.use.matched;
    sum.evicted += prompt.use.evicted;
    sum.tier = std::max(sum.tier, prompt.use.tier);
  }
  return {{"reused_tokens", sum.reused},
          {"matched_tokens", sum.matched},
          {"evicted_tokens", sum.evicted},
          {"tier", sum.reused > 0 ? Json(tier_name(sum.tier)) : Json()},
          {"first_difference", first_difference(prompts.front())}};
}

}  // namespace lockstep::server
