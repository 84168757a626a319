// The prefix cache as clients meet it: whose entries a request may use, and what a reply reports.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "chat/reply.h"
#include "server/fields.h"
#include "server/service.h"

namespace lockstep::server {

// ChatRequest::cache_scope, from the request's API key and its cache_salt.
std::string read_cache_scope(const Service& service, const Exchange& exchange, const Field& root);

struct CachedPrompt {
  size_t tokens = 0;
  CacheUse use;
};

// The `cache` of a finished response, which stands beside its `seed`. Several prompts add up; the
// tier is then the slowest, and the difference is that of the first prompt.
JsonObject cache_report(std::span<const CachedPrompt> prompts);
inline JsonObject cache_report(const CachedPrompt& prompt) { return cache_report({&prompt, 1}); }

}  // namespace lockstep::server
