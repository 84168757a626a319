// OpenAI's Responses API.
#include <utility>

#include "server/api_error.h"
#include "server/caching.h"
#include "server/requests.h"
#include "server/response_item.h"
#include "server/responses_tools.h"
#include "server/routes.h"
#include "server/translation.h"

namespace lockstep::server {
namespace {

// 0.95, and not the 0.949999988 that its float widens to.
double as_typed(float value) { return std::stod(fmt::format("{}", value)); }

using Kind = ReplyEvent::Kind;

std::string_view status_after(const ReplyEnd& end) {
  return is_cut(end) ? kIncomplete : kCompleted;
}

JsonObject text_settings(const Field& text) {
  const Field format = text["format"];
  JsonObject settings = {{"format", format ? format.json() : JsonObject{{"type", "text"}}}};
  if (const Field verbosity = text["verbosity"]) settings.add("verbosity", verbosity.json());
  return settings;
}

// The response object, as it grows.
class Response {
 public:
  Response(const Field& root, const Service& service, const Request& request)
      : tools_(root), prompt_tokens_(request.prompt.size()) {
    const Field summary = root["reasoning"]["summary"];
    summarised_ = summary.string_or("none") != "none";
    const Field metadata = root["metadata"];
    const Field choice = root["tool_choice"];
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
                 {"text", text_settings(root["text"])},
                 {"tools", tools_.echo()},
                 {"tool_choice", choice ? choice.json() : "auto"},
                 {"parallel_tool_calls", root["parallel_tool_calls"].boolean_or(true)},
                 {"truncation", "disabled"},
                 {"store", false}};
  }

  std::vector<Item>& items() { return items_; }

  // `name` is that of a call.
  Item& add_item(Kind kind, const std::string& name) {
    if (kind == Kind::kCall) return items_.emplace_back(Item::call(tools_.find(name)));
    return items_.emplace_back(kind == Kind::kAnswer ? Item::message()
                                                     : Item::reasoning(summarised_));
  }

  JsonObject in_progress() const { return snapshot(kInProgress, nullptr, nullptr); }
  JsonObject failed(const JsonObject& error) const { return snapshot("failed", nullptr, error); }

  JsonObject ended(const ReplyEnd& end) const {
    const JsonObject usage = {
        {"input_tokens", prompt_tokens_},
        {"input_tokens_details",
         JsonObject{{"cached_tokens", end.cache.reused}, {"cache_write_tokens", 0}}},
        {"output_tokens", end.tokens},
        {"output_tokens_details", JsonObject{{"reasoning_tokens", end.reasoning_tokens}}},
        {"total_tokens", prompt_tokens_ + static_cast<size_t>(end.tokens)}};
    return snapshot(status_after(end), usage, nullptr)
        .add("draft", draft_counts(end.drafted, end.accepted))
        .add("cache", cache_report({prompt_tokens_, end.cache}));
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

  ResponsesTools tools_;
  JsonObject settings_;
  size_t prompt_tokens_;
  bool summarised_ = false;
  std::vector<Item> items_;
};

// A call that is whole stays so if the limit comes just after it.
std::string_view last_status(const Item& item, const ReplyEnd& end) {
  return item.is_call() && !end.call_cut ? kCompleted : status_after(end);
}

JsonObject whole_response(Response& response, const Reply& reply) {
  for (const Reply::Part& part : reply.parts) {
    Item& item = response.add_item(part.kind, part.name);
    item.append(part.text);
    item.status = &part == &reply.parts.back() ? last_status(item, reply.end) : kCompleted;
  }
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
    if (open_item_) item().status = kIncomplete;
    send("failed", {{"response", response_.failed(error)}});
  }

 private:
  void take(const ReplyEvent& event) {
    if (event.kind == Kind::kReasoning || event.kind == Kind::kAnswer) {
      if (open_item_ != event.kind) open_item(event.kind, "");
      send_delta(event.text);
    } else if (event.kind == Kind::kCall) {
      open_item(event.kind, event.text);
    } else if (event.kind == Kind::kArguments) {
      send_delta(event.text);
    } else if (event.kind == Kind::kEnd) {
      if (open_item_) close_item(last_status(item(), event.end));
      send(status_after(event.end), {{"response", response_.ended(event.end)}});
    } else if (event.kind == Kind::kKeepAlive) {
      send_progress();  // a comment would not reset Codex's timer
    }
  }

  void open_item(Kind kind, const std::string& name) {
    if (open_item_) close_item(kCompleted);
    open_item_ = kind;
    response_.add_item(kind, name);
    send_item("output_item.added");
    send_parts("added");
  }

  void close_item(std::string_view status) {
    item().status = status;
    // Codex runs any call that is done, whatever its status, and half a patch is still text.
    if (item().is_call() && status == kIncomplete) return;
    send_text("done", item().text_key(), item().text);
    send_parts("done");
    send_item("output_item.done");
  }

  void send_delta(std::string_view piece) {
    const std::string_view added = item().append(piece);
    if (!added.empty()) send_text("delta", "delta", added);
  }

  void send_text(std::string_view stage, std::string_view key, std::string_view text) {
    JsonObject event = (item().is_call() ? place() : place("content_index")).add(key, text);
    if (item().type == Item::Type::kMessage) event.add("logprobs", JsonArray());
    send(fmt::format("{}.{}", item().text_event(), stage), std::move(event));
    if (!item().summarised) return;
    send(fmt::format("reasoning_summary_text.{}", stage), place("summary_index").add(key, text));
  }

  void send_parts(std::string_view stage) {
    if (item().is_call()) return;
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

  // Names the open item, or its only part of one kind.
  JsonObject place() { return {{"item_id", item().id}, {"output_index", item_index()}}; }
  JsonObject place(std::string_view index_key) { return place().add(index_key, 0); }

  Item& item() { return response_.items().back(); }
  size_t item_index() { return response_.items().size() - 1; }

  Exchange& exchange_;
  Response& response_;
  std::optional<Kind> open_item_;
  int sent_ = 0;
};

}  // namespace

void responses(const Service& service, Exchange& exchange) {
  const RequestBody body(exchange.body());
  const Field root = body.root();
  const bool streamed = root["stream"].boolean_or(false);
  ChatRequest request = read_responses_request(root, service.limits.vocabulary);
  request.cache_scope = read_cache_scope(service, exchange, root);
  std::vector<PreparedRequest> prepared;
  prepared.push_back(prepare(service, request, root["text"]["format"]));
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
    exchange.respond(200, kJsonType, whole_response(response, replies->collect()).text());
  }
}

}  // namespace lockstep::server
