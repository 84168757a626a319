#include "engine/request.h"

#include <algorithm>
#include <limits>
#include <span>
#include <string_view>

namespace lockstep {
namespace {

template <class Number>
void check_range(std::string_view field, Number value, Number least, Number most) {
  if (value >= least && value <= most) return;
  if (most == std::numeric_limits<Number>::max()) {
    fail("{} is {}, but must be {} or more", field, value, least);
  }
  fail("{} is {}, but must be from {} to {}", field, value, least, most);
}

void check_ids(std::string_view field, std::span<const Token> ids, int vocabulary) {
  for (const Token id : ids) {
    if (id < 0 || id >= vocabulary) {
      fail("{} holds the token {}, but ids run from 0 to {}", field, id, vocabulary - 1);
    }
  }
}

std::vector<Token> biased_tokens(const Sampling& sampling) {
  std::vector<Token> tokens(sampling.logit_bias.size());
  std::ranges::transform(sampling.logit_bias, tokens.begin(), &TokenValue::token);
  return tokens;
}

}  // namespace

PromptTooLong::PromptTooLong(size_t prompt_tokens, int context)
    : Error(fmt::format("the prompt has {} tokens, but the context holds {}, the reply included",
                        prompt_tokens, context)),
      prompt_tokens_(prompt_tokens),
      context_(context) {}

void check_sampling(const Sampling& sampling) {
  check_range("temperature", sampling.temperature, 0.0F, 100.0F);
  check_range("top_k", sampling.top_k, 0, std::numeric_limits<int>::max());
  check_range("top_p", sampling.top_p, 0.0F, 1.0F);
  check_range("min_p", sampling.min_p, 0.0F, 1.0F);
  check_range("repetition_penalty", sampling.repetition_penalty, 0.01F, 100.0F);
  check_range("presence_penalty", sampling.presence_penalty, -2.0F, 2.0F);
  check_range("frequency_penalty", sampling.frequency_penalty, -2.0F, 2.0F);
  check_range("top_logprobs", sampling.top_logprobs, 0, kMaxTopLogprobs);
  for (const TokenValue& bias : sampling.logit_bias) {
    check_range("a logit_bias", bias.value, -100.0F, 100.0F);
  }
  std::vector<Token> tokens = biased_tokens(sampling);
  std::ranges::sort(tokens);
  if (const auto twice = std::ranges::adjacent_find(tokens); twice != tokens.end()) {
    fail("logit_bias holds the token {} twice", *twice);
  }
}

void check_request(const Request& request, const RequestLimits& limits) {
  check_range("max_tokens", request.max_tokens, 0, std::numeric_limits<int>::max());
  if (request.prompt.empty()) fail("the prompt has no tokens");
  const size_t room = limits.context - (request.max_tokens > 0 ? 1 : 0);
  if (request.prompt.size() > room) throw PromptTooLong(request.prompt.size(), limits.context);
  check_ids("the prompt", request.prompt, limits.vocabulary);
  check_ids("stop_tokens", request.stop_tokens, limits.vocabulary);
  check_sampling(request.sampling);
  check_ids("logit_bias", biased_tokens(request.sampling), limits.vocabulary);
}

}  // namespace lockstep
