// POST /v1/chat/completions
#include <span>
#include <utility>
#include <vector>

#include "server/caching.h"
#include "server/choices.h"
#include "server/requests.h"
#include "server/routes.h"
#include "server/translation.h"

namespace lockstep::server {
namespace {

constexpr ChoiceFormat kFormat = {.id_prefix = "chatcmpl-",
                                  .object = "chat.completion",
                                  .chunk_object = "chat.completion.chunk",
                                  .opens_with_chunk = true};

class MessageWriter final : public ChoiceWriter {
 public:
  // Without `top_logprobs` it writes no log-probabilities.
  MessageWriter(const Tokenizer& tokenizer, std::optional<int> top_logprobs)
      : tokenizer_(tokenizer), top_logprobs_(top_logprobs) {}

  void add(const ReplyEvent& event) override {
    if (event.kind == ReplyEvent::Kind::kReasoning) reasoning_ += event.text;
    if (event.kind == ReplyEvent::Kind::kAnswer) answer_ += event.text;
    if (event.kind == ReplyEvent::Kind::kCall) calls_.push_back({calls_begun_++, event.text});
    if (event.kind == ReplyEvent::Kind::kArguments) {
      if (calls_.empty()) calls_.push_back({calls_begun_ - 1});
      calls_.back().arguments += event.text;
    }
    if (event.kind == ReplyEvent::Kind::kToken && top_logprobs_) add_token(event.draw);
  }

  JsonObject take(bool streamed) override {
    const bool first = !std::exchange(taken_, true);
    JsonObject message;
    if (first) message.add("role", "assistant");
    if (!reasoning_.empty()) message.add("reasoning_content", std::exchange(reasoning_, {}));
    if (!answer_.empty()) {
      message.add("content", std::exchange(answer_, {}));
    } else if (first) {
      message.add("content", calls_.empty() ? Json("") : Json());
    }
    if (!calls_.empty()) message.add("tool_calls", take_calls(streamed));

    Json logprobs;
    if (!tokens_.empty()) {
      logprobs = JsonObject{{"content", std::exchange(tokens_, {})}, {"refusal", nullptr}};
    }
    return {{streamed ? "delta" : "message", message}, {"logprobs", logprobs}};
  }

 private:
  // What is new of a call. Only its first delta has the name, since some clients join repeats.
  struct CallDelta {
    int index = 0;
    std::optional<std::string> name;
    std::string arguments;
  };

  JsonArray take_calls(bool streamed) {
    JsonArray taken;
    for (const CallDelta& delta : std::exchange(calls_, {})) {
      JsonObject call;
      JsonObject function;
      if (streamed) call.add("index", delta.index);
      if (delta.name) {
        call.add("id", fresh_id("call_")).add("type", "function");
        function.add("name", delta.name);
      }
      taken.add(call.add("function", function.add("arguments", delta.arguments)));
    }
    return taken;
  }

  JsonObject scored(Token token, float logprob) const {
    const std::string_view bytes = tokenizer_.bytes(token);
    return {{"token", token_label(bytes)},
            {"logprob", finite_logprob(logprob)},
            {"bytes", byte_values(bytes)}};
  }

  void add_token(const Draw& draw) {
    JsonArray top;
    for (const TokenValue& entry : std::span(draw.top).first(*top_logprobs_)) {
      top.add(scored(entry.token, entry.value));
    }
    tokens_.add(scored(draw.token, draw.logprob).add("top_logprobs", top));
  }

  const Tokenizer& tokenizer_;
  std::optional<int> top_logprobs_;
  bool taken_ = false;
  std::string reasoning_;
  std::string answer_;
  std::vector<CallDelta> calls_;
  int calls_begun_ = 0;
  JsonArray tokens_;
};

std::optional<int> read_top_logprobs(const Field& root) {
  const int count = root["top_logprobs"].optional_integer(0, kMaxTopLogprobs).value_or(0);
  return root["logprobs"].boolean_or(count > 0) ? std::optional(count) : std::nullopt;
}

}  // namespace

void chat_completions(const Service& service, Exchange& exchange) {
  const RequestBody body(exchange.body());
  const Field root = body.root();
  ChatRequest request = read_chat_request(root, service.limits.vocabulary);
  request.cache_scope = read_cache_scope(service, exchange, root);
  const std::optional<int> top_logprobs = read_top_logprobs(root);
  request.top_logprobs = top_logprobs.value_or(0);

  std::vector<ChoicePrompt> prompts(1);
  prompts[0].prepared = prepare(service, request, root["response_format"]);
  prompts[0].new_writer = [&] {
    return std::make_unique<MessageWriter>(service.chat.tokenizer(), top_logprobs);
  };
  respond_with_choices(service, exchange, root, kFormat, std::move(prompts));
}

}  // namespace lockstep::server
