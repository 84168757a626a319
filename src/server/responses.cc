// OpenAI's Responses API.
#include <utility>

#include "server/requests.h"
#include "server/api_error.h"
#include "server/routes.h"
#include "server/translation.h"

namespace lockstep::server {
namespace {

// 0.95, and not the 0.949999988 that its float widens to.
double as_typed(float value) { return std::stod(fmt::format("{}", value)); }

using Kind = ReplyEvent::Kind;

constexpr std::string_view kInProgress = "in_progress";
constexpr std::string_view kCompleted = "completed";
constexpr std::string_view kIncomplete = "incomplete";

std::string_view status_after(const ReplyEnd& end) {
  const bool cut = end.reason == FinishReason::kLength || end.reason == FinishReason::kContext;
  return cut ? kIncomplete : kCompleted;
}

// The reasoning or the answer.
struct Item {
  JsonObject content_part() const {
    if (reasoning) return {{"type", "reasoning_text"}, {"text", text}};
    return {{"type", "output_text"},
            {"text", text},
            {"annotations", JsonArray()},
            {"logprobs", JsonArray()}};
  }

  JsonObject summary_part() const { return {{"type", "summary_text"}, {"text", text}}; }

  // It has no parts until it has text.
  JsonObject json() const {
    JsonArray content;
    JsonArray summary;
    if (!text.empty()) content.add(content_part());
    if (!text.empty() && summarised) summary.add(summary_part());
    JsonObject item = {{"id", id},
                       {"type", reasoning ? "reasoning" : "message"},
                       {"status", status},
                       {"content", content}};
    return reasoning ? item.add("summary", summary) : item.add("role", "assistant");
  }

  std::string id;
  bool reasoning = false;
  bool summarised = false;  // Codex shows only the summary, so the reasoning is its own summary
  std::string text;
  std::string_view status = kInProgress;
};

// The response object, as it grows.
class Response {
 public:
  Response(const Field& root, const Service& service, const Request& request)
      : prompt_tokens_(request.prompt.size()) {
    const Field summary = root["reasoning"]["summary"];
    summarised_ = summary.string_or("none") != "none";
    const Field metadata = root["metadata"];
    settings_ = {{"id", fresh_id("resp_")},
                 {"object", "response"},
                 {"created_at", unix_time()},
                 {"model", model_named(root, service)},
                 {"instructions", root["instructions"].json()},
                 {"metadata", metadata.is_object() ? metadata.json() : Json(JsonObject())},
                 {"max_output_tokens", root["max_output_tokens"].optional_integer(1)},
                 {"temperature", as_typed(request.sampling.temperature)},
                 {"top_p", as_typed(request.sampling.top_p)},
                 {"seed", request.sampling.seed},
                 {"text", JsonObject{{"format", JsonObject{{"type", "text"}}}}},
                 {"tools", JsonArray()},
                 {"tool_choice", root["tool_choice"].string_or("auto")},
                 {"parallel_tool_calls", root["parallel_tool_calls"].boolean_or(true)},
                 {"truncation", "disabled"},
                 {"store", false}};
  }

  std::vector<Item>& items() { return items_; }

  Item& add_item(bool reasoning) {
    Item& item = items_.emplace_back();
    item.id = fresh_id(reasoning ? "rs_" : "msg_");
    item.reasoning = reasoning;
    item.summarised = reasoning && summarised_;
    return item;
  }

  JsonObject in_progress() const { return snapshot(kInProgress, nullptr, nullptr); }
  JsonObject failed(const JsonObject& error) const { return snapshot("failed", nullptr, error); }

  JsonObject ended(const ReplyEnd& end) const {
    const JsonObject usage = {
        {"input_tokens", prompt_tokens_},
        {"input_tokens_details", JsonObject{{"cached_tokens", 0}, {"cache_write_tokens", 0}}},
        {"output_tokens", end.tokens},
        {"output_tokens_details", JsonObject{{"reasoning_tokens", end.reasoning_tokens}}},
        {"total_tokens", prompt_tokens_ + static_cast<size_t>(end.tokens)}};
    return snapshot(status_after(end), usage, nullptr)
        .add("draft", draft_counts(end.drafted, end.accepted));
  }

 private:
  JsonObject snapshot(std::string_view status, const Json& usage, const Json& error) const {
    JsonArray output;
    for (const Item& item : items_) output.add(item.json());
    const JsonObject why_incomplete = {{"reason", "max_output_tokens"}};
    JsonObject object = settings_;
    object.add("status", status).add("output", output).add("usage", usage).add("error", error);
    object.add("incomplete_details", status == kIncomplete ? Json(why_incomplete) : Json());
    return object;
  }

  JsonObject settings_;
  size_t prompt_tokens_;
  bool summarised_ = false;
  std::vector<Item> items_;
};

JsonObject whole_response(Response& response, const Reply& reply) {
  const auto add = [&](bool reasoning, const std::string& text) {
    if (text.empty()) return;
    Item& item = response.add_item(reasoning);
    item.text = text;
    item.status = kCompleted;
  };
  add(true, reply.reasoning);
  add(false, reply.answer);
  if (!response.items().empty()) response.items().back().status = status_after(reply.end);
  return response.ended(reply.end);
}

class ResponseStream {
 public:
  ResponseStream(Exchange& exchange, Response& response)
      : exchange_(exchange), response_(response) {
    exchange_.open_event_stream();
    send("created", {{"response", response_.in_progress()}});
    send_progress();
  }

  void write(Replies& replies) {
    try {
      while (const std::optional<ReplyEvent> event = replies.next()) take(*event);
    } catch (...) {
      write_current_error();
    }
  }

  void write_current_error() {
    const ErrorReply cause = current_error(Dialect::kOpenAi);
    const JsonObject error = {{"code", cause.code}, {"message", cause.message}};
    if (!response_.items().empty()) item().status = kIncomplete;
    send("failed", {{"response", response_.failed(error)}});
  }

 private:
  void take(const ReplyEvent& event) {
    if (event.kind == Kind::kReasoning || event.kind == Kind::kAnswer) {
      enter_item(event.kind == Kind::kReasoning);
      item().text += event.text;
      send_text("delta", "delta", event.text);
    } else if (event.kind == Kind::kEnd) {
      close_item(status_after(event.end));
      send(status_after(event.end), {{"response", response_.ended(event.end)}});
    } else if (event.kind == Kind::kKeepAlive) {
      send_progress();  // a comment would not reset Codex's timer
    }
  }

  void enter_item(bool reasoning) {
    if (!response_.items().empty() && item().reasoning == reasoning) return;
    close_item(kCompleted);
    response_.add_item(reasoning);
    send_item("output_item.added");
    send_parts("added");
  }

  void close_item(std::string_view status) {
    if (response_.items().empty()) return;
    item().status = status;
    send_text("done", "text", item().text);
    send_parts("done");
    send_item("output_item.done");
  }

  void send_text(std::string_view stage, std::string_view key, std::string_view text) {
    JsonObject event = place("content_index").add(key, text);
    if (!item().reasoning) event.add("logprobs", JsonArray());
    send(fmt::format("{}_text.{}", item().reasoning ? "reasoning" : "output", stage),
         std::move(event));
    if (!item().summarised) return;
    send(fmt::format("reasoning_summary_text.{}", stage), place("summary_index").add(key, text));
  }

  void send_parts(std::string_view stage) {
    send(fmt::format("content_part.{}", stage),
         place("content_index").add("part", item().content_part()));
    if (!item().summarised) return;
    send(fmt::format("reasoning_summary_part.{}", stage),
         place("summary_index").add("part", item().summary_part()));
  }

  void send_item(std::string_view name) {
    send(name, {{"output_index", item_index()}, {"item", item().json()}});
  }

  void send_progress() { send(kInProgress, {{"response", response_.in_progress()}}); }

  void send(std::string_view name, JsonObject event) {
    const std::string type = fmt::format("response.{}", name);
    exchange_.send_event(type, event.add("type", type).add("sequence_number", sent_++).text());
  }

  // Names the open item's only part of one kind.
  JsonObject place(std::string_view index_key) {
    return {{"item_id", item().id}, {"output_index", item_index()}, {index_key, 0}};
  }

  Item& item() { return response_.items().back(); }
  size_t item_index() { return response_.items().size() - 1; }

  Exchange& exchange_;
  Response& response_;
  int sent_ = 0;
};

}  // namespace

void responses(const Service& service, Exchange& exchange) {
  const RequestBody body(exchange.body());
  const Field root = body.root();
  const bool streamed = root["stream"].boolean_or(false);
  std::vector<PreparedRequest> prepared;
  prepared.push_back(service.chat.prepare(read_responses_request(root, service.limits.vocabulary)));
  Response response(root, service, prepared.front().request);

  std::unique_ptr<Replies> replies;
  try {
    replies = service.start(exchange, std::move(prepared));
  } catch (const PromptTooLong&) {
    if (!streamed) throw;
    // Codex recognises an overflow only here, and not in a status of 400.
    ResponseStream(exchange, response).write_current_error();
    return;
  }
  if (streamed) {
    ResponseStream(exchange, response).write(*replies);
  } else {
    exchange.respond(200, kJsonType, whole_response(response, replies->collect().front()).text());
  }
}

}  // namespace lockstep::server
