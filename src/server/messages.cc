// Anthropic's Messages API.
#include <chrono>
#include <utility>

#include "server/api_error.h"
#include "server/caching.h"
#include "server/requests.h"
#include "server/routes.h"
#include "server/translation.h"

namespace lockstep::server {
namespace {

using Kind = ReplyEvent::Kind;

// Clients drop a thinking block that has none. It is not checked when it comes back.
constexpr std::string_view kSignature = "lockstep";

// How long message_start waits to learn what was cached. After that it has the whole prompt as
// input, and message_delta corrects it.
constexpr std::chrono::seconds kStartPatience{1};

// What is known of a message before the model runs.
struct Heading {
  std::string model;
  size_t prompt_tokens = 0;
  uint64_t seed = 0;
};

JsonObject usage(const Heading& heading, const ReplyEnd& end) {
  return {{"input_tokens", heading.prompt_tokens - end.cache.reused},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", end.cache.reused},
          {"output_tokens", end.tokens},
          {"output_tokens_details", JsonObject{{"thinking_tokens", end.reasoning_tokens}}}};
}

std::string_view stop_reason(const ReplyEnd& end) {
  if (end.reason == FinishReason::kContext) return "model_context_window_exceeded";
  if (is_cut(end)) return "max_tokens";
  if (end.calls > 0) return "tool_use";
  return end.reason == FinishReason::kStopString ? "stop_sequence" : "end_turn";
}

// `end` is null while the reply goes on.
JsonObject with_stop(JsonObject object, const ReplyEnd* end) {
  const bool matched = end != nullptr && stop_reason(*end) == "stop_sequence";
  object.add("stop_reason", end != nullptr ? Json(stop_reason(*end)) : Json());
  object.add("stop_sequence", matched ? Json(end->stop_string) : Json());
  return object;
}

JsonObject message(const Heading& heading, const JsonArray& content) {
  return {{"id", fresh_id("msg_")}, {"type", "message"},  {"role", "assistant"},
          {"model", heading.model}, {"content", content}, {"seed", heading.seed}};
}

JsonObject with_counts(JsonObject object, const Heading& heading, const ReplyEnd& end) {
  object.add("usage", usage(heading, end));
  object.add("draft", draft_counts(end.drafted, end.accepted));
  object.add("cache", cache_report({heading.prompt_tokens, end.cache}));
  return object;
}

JsonObject thinking_block(std::string_view text, std::string_view signature) {
  return {{"type", "thinking"}, {"thinking", text}, {"signature", signature}};
}

JsonObject text_block(std::string_view text) { return {{"type", "text"}, {"text", text}}; }

JsonObject call_block(std::string_view name, std::string input) {
  return {{"type", "tool_use"},
          {"id", fresh_id("toolu_")},
          {"name", name},
          {"input", Json::verbatim(std::move(input))}};
}

JsonObject whole_message(const Heading& heading, const Reply& reply) {
  JsonArray content;
  for (const Reply::Part& part : reply.parts) {
    if (part.kind == Kind::kReasoning) {
      content.add(thinking_block(part.text, kSignature));
    } else if (part.kind == Kind::kAnswer) {
      content.add(text_block(part.text));
    } else {
      // An input must be an object, and to close a cut one would be a guess.
      const bool cut = reply.end.call_cut && &part == &reply.parts.back();
      content.add(call_block(part.name, cut ? "{}" : part.text));
    }
  }
  return with_counts(with_stop(message(heading, content), &reply.end), heading, reply.end);
}

class MessageStream {
 public:
  MessageStream(Exchange& exchange, const Heading& heading)
      : exchange_(exchange), heading_(heading) {}

  void write(Replies& replies) {
    exchange_.open_event_stream();
    try {
      const JsonObject so_far = usage(heading_, {.cache = replies.await_start(kStartPatience)});
      send("message_start",
           {{"message", with_stop(message(heading_, {}), nullptr).add("usage", so_far)}});
      while (const std::optional<ReplyEvent> event = replies.next()) take(*event);
    } catch (...) {
      exchange_.send_event("error", current_error(Dialect::kAnthropic).body);
    }
  }

 private:
  void take(const ReplyEvent& event) {
    if (event.kind == Kind::kReasoning) {
      if (open_block_ != event.kind) open_block(event.kind, thinking_block("", ""));
      send_delta({{"type", "thinking_delta"}, {"thinking", event.text}});
    } else if (event.kind == Kind::kAnswer) {
      if (open_block_ != event.kind) open_block(event.kind, text_block(""));
      send_delta({{"type", "text_delta"}, {"text", event.text}});
    } else if (event.kind == Kind::kCall) {
      open_block(event.kind, call_block(event.text, "{}"));
    } else if (event.kind == Kind::kArguments) {
      send_delta({{"type", "input_json_delta"}, {"partial_json", event.text}});
    } else if (event.kind == Kind::kEnd) {
      close_block();
      send("message_delta",
           with_counts({{"delta", with_stop({}, &event.end)}}, heading_, event.end));
      send("message_stop", {});
    } else if (event.kind == Kind::kKeepAlive) {
      send("ping", {});
    }
  }

  void open_block(Kind kind, const JsonObject& empty) {
    close_block();
    open_block_ = kind;
    send("content_block_start", {{"index", index_}, {"content_block", empty}});
  }

  void close_block() {
    if (!open_block_) return;
    if (open_block_ == Kind::kReasoning) {
      send_delta({{"type", "signature_delta"}, {"signature", kSignature}});
    }
    send("content_block_stop", {{"index", index_}});
    open_block_.reset();
    ++index_;
  }

  void send_delta(const JsonObject& delta) {
    send("content_block_delta", {{"index", index_}, {"delta", delta}});
  }

  void send(std::string_view type, JsonObject event) {
    exchange_.send_event(type, event.add("type", type).text());
  }

  Exchange& exchange_;
  const Heading& heading_;
  std::optional<Kind> open_block_;
  int index_ = 0;
};

}  // namespace

void messages(const Service& service, Exchange& exchange) {
  const RequestBody body(exchange.body());
  const Field root = body.root();
  const bool streamed = root["stream"].boolean_or(false);
  ChatRequest request = read_messages_request(root, service.limits.vocabulary);
  request.cache_scope = read_cache_scope(service, exchange, root);
  std::vector<PreparedRequest> prepared;
  prepared.push_back(prepare(service, request, messages_format(root)));
  const Request& asked = prepared.front().request;
  const Heading heading = {model_named(root, service), asked.prompt.size(), asked.sampling.seed};

  const std::unique_ptr<Replies> replies = service.start(exchange, std::move(prepared));
  if (streamed) {
    MessageStream(exchange, heading).write(*replies);
  } else {
    exchange.respond(200, kJsonType, whole_message(heading, replies->collect()).text());
  }
}

void count_message_tokens(const Service& service, Exchange& exchange) {
  const RequestBody body(exchange.body());
  const ChatRequest request = read_messages_request(body.root(), service.limits.vocabulary);
  const JsonObject count = {{"input_tokens", service.chat.prompt_tokens(request).size()}};
  exchange.respond(200, kJsonType, count.text());
}

}  // namespace lockstep::server
