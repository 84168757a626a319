// The client's side of OpenAI's /v1/models and streamed /v1/completions.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "cli/load/http_client.h"

namespace lockstep::cli {

// A reply as its client saw it. Times are seconds since it was asked for.
struct Completion {
  std::string failure;  // empty if it came whole, with as many tokens as were asked for
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;  // of those, as the server says
  std::string text;
  std::vector<double> arrivals;  // of each chunk that held text
  double finished = 0;           // no token came later
};

std::string first_model(HttpClient& client);

// Asks for `tokens` greedy tokens after each prompt, all at once. Each has a new cache_salt.
std::vector<Completion> complete(HttpClient& client, const std::string& model,
                                 std::span<const std::string> prompts, int tokens);

}  // namespace lockstep::cli
