// What the engine is asked, and how it answers.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "engine/guide.h"
#include "ops/sampler.h"

namespace lockstep {

// What a front end knows of how a prompt will be used again. It changes no token.
struct CacheHints {
  std::string scope;  // requests share entries only if theirs are equal
  // Both count the tokens that a later prompt may have in common with this one.
  std::vector<int> turns;    // up to the end of each turn, ascending
  std::vector<int> anchors;  // the few after which one is expected to go another way
};

enum class CacheTier { kDevice, kHost, kDisk };
inline constexpr int kCacheTiers = 3;

// In tokens of the prompt.
struct CacheReport {
  int reused = 0;   // that were not read
  int matched = 0;  // that the nearest earlier prompt, with its reply, has in common
  int evicted = 0;  // that were read only because an entry had been given up
  CacheTier tier = CacheTier::kDevice;  // the slowest that served
};

struct Request {
  std::vector<Token> prompt;
  Sampling sampling;
  int max_tokens = 0;  // may be zero, to score a prompt
  std::vector<Token> stop_tokens;
  bool score_prompt = false;
  // Empty if the reply is free. Each call gives a guide at the start of a reply.
  std::function<std::unique_ptr<Guide>()> new_guide;
  CacheHints cache;
};

enum class Finish {
  kStopToken,
  kLength,     // max_tokens
  kContext,    // the prompt and the reply filled the context
  kCancelled,  // by cancel(), or by the listener
  kFailed,     // the model's output was not finite, the listener threw, or the device failed
};

// Called on the engine's thread. It must not call the engine. If it throws, its own request fails.
class Listener {
 public:
  virtual ~Listener() = default;

  // The request has a lane. It is the first call, unless the request ends in the queue. Without a
  // cache the report is all zeros.
  virtual void on_start(const CacheReport& /*cache*/) {}
  virtual void on_prompt_progress(int /*tokens_read*/) {}
  // With score_prompt: each token of the prompt but the first, in order.
  virtual void on_prompt_token(const Draw& /*scored*/) {}
  // A pass of the model after the prompt, after its tokens. Drafts past the reply's end do not
  // count as accepted.
  virtual void on_round(int /*drafted*/, int /*accepted*/) {}
  // Each token of the reply, a stop token too. False ends the request.
  virtual bool on_token(const Draw& draw) = 0;
  // Just before on_finish(Finish::kFailed).
  virtual void on_failure(std::string_view /*cause*/) {}
  // The last call. `rounds` counts the passes of the model after the prompt.
  virtual void on_finish(Finish reason, int rounds) = 0;
};

// What an engine accepts. A plain value, so that any thread can check a request before it queues.
struct RequestLimits {
  int context = 0;     // tokens of a prompt and its reply
  int vocabulary = 0;  // ids are below it
};

// The prompt exceeds the context, or fills it although a reply is wanted.
class PromptTooLong : public Error {
 public:
  PromptTooLong(size_t prompt_tokens, int context);

  size_t prompt_tokens() const { return prompt_tokens_; }
  int context() const { return context_; }

 private:
  size_t prompt_tokens_;
  int context_;
};

// These fail and name the field that is wrong.
void check_sampling(const Sampling& sampling);
void check_request(const Request& request, const RequestLimits& limits);

}  // namespace lockstep
