#include "server/choices.h"

#include <algorithm>

#include "server/api_error.h"
#include "server/caching.h"
#include "server/translation.h"

namespace lockstep::server {
namespace {

struct Choice {
  std::unique_ptr<ChoiceWriter> writer;
  uint64_t seed = 0;
  std::optional<ReplyEnd> end;
};

const char* finish_name(const ReplyEnd& end) {
  if (is_cut(end)) return "length";
  return end.calls > 0 ? "tool_calls" : "stop";
}

class Response {
 public:
  Response(const ChoiceFormat& format, const std::string& model, bool streamed,
           std::vector<Choice> choices, std::vector<CachedPrompt> prompts)
      : streamed_(streamed),
        choices_(std::move(choices)),
        prompts_(std::move(prompts)),
        one_seed_(std::ranges::all_of(
            choices_, [&](const Choice& choice) { return choice.seed == choices_[0].seed; })),
        head_{{"id", fresh_id(format.id_prefix)},
              {"object", streamed ? format.chunk_object : format.object},
              {"created", unix_time()},
              {"model", model}} {
    if (one_seed_) head_.add("seed", choices_[0].seed);
  }

  size_t size() const { return choices_.size(); }

  void add(const ReplyEvent& event) {
    Choice& choice = choices_[event.reply];
    choice.writer->add(event);
    if (event.kind != ReplyEvent::Kind::kEnd) return;
    choice.end = event.end;
    ++ended_;
    // A prompt counts once, as its first choice found it: the others follow that one.
    const size_t each = size() / prompts_.size();
    if (event.reply % each == 0) prompts_[event.reply / each].use = event.end.cache;
  }

  size_t first_unfinished() const {
    return std::ranges::find_if(choices_, [](const Choice& choice) { return !choice.end; }) -
           choices_.begin();
  }

  // The response, or a chunk of it, with what is new in the choices [begin, end).
  JsonObject take(size_t begin, size_t end) {
    JsonArray taken;
    for (size_t index = begin; index < end; ++index) {
      const Choice& choice = choices_[index];
      JsonObject object = choice.writer->take(streamed_);
      object.add("index", index);
      object.add("finish_reason", choice.end ? Json(finish_name(*choice.end)) : Json());
      if (!one_seed_) object.add("seed", choice.seed);
      taken.add(object);
    }
    JsonObject response = head_;
    response.add("choices", taken);
    if (ended_ == size()) {
      response.add("draft", draft_counts(total(&ReplyEnd::drafted), total(&ReplyEnd::accepted)));
      response.add("cache", cache_report(prompts_));
    }
    return response;
  }

  // Once every choice has ended. Drafts stay out of it: OpenAI's rejected_prediction_tokens are a
  // part of completion_tokens, and ours are not.
  JsonObject usage() const {
    size_t prompt_tokens = 0;
    size_t cached_tokens = 0;
    for (const CachedPrompt& prompt : prompts_) {
      prompt_tokens += prompt.tokens;
      cached_tokens += prompt.use.reused;
    }
    const size_t tokens = total(&ReplyEnd::tokens);
    const JsonObject details = {{"reasoning_tokens", total(&ReplyEnd::reasoning_tokens)}};
    return {{"prompt_tokens", prompt_tokens},
            {"completion_tokens", tokens},
            {"total_tokens", prompt_tokens + tokens},
            {"prompt_tokens_details", JsonObject{{"cached_tokens", cached_tokens}}},
            {"completion_tokens_details", details}};
  }

 private:
  size_t total(int ReplyEnd::* count) const {
    size_t sum = 0;
    for (const Choice& choice : choices_) sum += (*choice.end).*count;
    return sum;
  }

  bool streamed_;
  std::vector<Choice> choices_;
  size_t ended_ = 0;
  std::vector<CachedPrompt> prompts_;
  bool one_seed_;  // false for several prompts without a given seed, each of which draws its own
  JsonObject head_;
};

void send_whole(Exchange& exchange, Replies& replies, Response& response) {
  while (const std::optional<ReplyEvent> event = replies.next()) response.add(*event);
  exchange.respond(200, kJsonType,
                   response.take(0, response.size()).add("usage", response.usage()).text());
}

void send_stream(Exchange& exchange, Replies& replies, Response& response, bool opens_with_chunk,
                 bool include_usage) {
  const auto send_choice = [&](size_t index) {
    JsonObject chunk = response.take(index, index + 1);
    if (include_usage) chunk.add("usage", nullptr);
    exchange.send_event("", chunk.text());
  };
  exchange.open_event_stream();
  try {
    for (size_t index = 0; opens_with_chunk && index < response.size(); ++index) send_choice(index);
    while (const std::optional<ReplyEvent> event = replies.next()) {
      using Kind = ReplyEvent::Kind;
      response.add(*event);
      if (event->kind == Kind::kKeepAlive) {
        // A chunk, since some clients' timers do not see a comment.
        send_choice(response.first_unfinished());
      } else if (event->kind != Kind::kStart && event->kind != Kind::kToken) {
        send_choice(event->reply);  // a token leaves with the text that it completes
      }
    }
    if (include_usage) {
      exchange.send_event("", response.take(0, 0).add("usage", response.usage()).text());
    }
  } catch (...) {
    exchange.send_event("", current_error(Dialect::kOpenAi).body);
  }
  exchange.send_event("", "[DONE]");
}

int read_choice_count(const Field& root, size_t prompts) {
  const Field field = root["n"];
  const int count = field.optional_integer(1, kMaxChoices).value_or(1);
  if (count * prompts > kMaxChoices) {
    field.refuse(fmt::format("times the number of prompts must be at most {}", kMaxChoices));
  }
  const Field best_of = root["best_of"];
  if (best_of.optional_integer(1).value_or(count) > count) {
    best_of.refuse("must not exceed n: the server does not rank replies");
  }
  return count;
}

// Each choice has a matcher of its own, several times the size of the strings.
void check_stop_size(const Field& root, const PreparedRequest& prepared, size_t choices) {
  constexpr size_t kMaxBytes = 1 << 20;
  size_t bytes = 0;
  for (const std::string& text : prepared.stop_strings) bytes += text.size();
  if (bytes * choices > kMaxBytes) {
    root["stop"].refuse(fmt::format("must be at most {} bytes over all choices", kMaxBytes));
  }
}

// Scores come as fast as prompts are read, and stay in memory until the client has taken them.
void check_score_count(const Field& root, const std::vector<ChoicePrompt>& prompts, int count) {
  constexpr size_t kMaxScores = 1 << 21;
  size_t scores = 0;
  for (const ChoicePrompt& prompt : prompts) {
    const Request& request = prompt.prepared.request;
    if (!request.score_prompt) continue;
    scores += (request.prompt.size() - 1) * count * (request.sampling.top_logprobs + 1);
  }
  if (scores > kMaxScores) {
    root["logprobs"].refuse(fmt::format(
        "with echo asks for {} scores over all choices; the most is {}", scores, kMaxScores));
  }
}

void check_room(const Field& root, size_t prompts, int count, size_t most_replies) {
  if (prompts * count <= most_replies) return;
  root[prompts > most_replies ? "prompt" : "n"].refuse(
      fmt::format("asks for {} replies, but the lanes and the queue hold {} together",
                  prompts * count, most_replies));
}

}  // namespace

ChatRequest read_choice_request(const Field& root, int vocabulary) {
  // vLLM's and llama.cpp's own ways to ask for structured output.
  for (const char* key : {"structured_outputs", "guided_json", "guided_regex", "guided_choice",
                          "guided_grammar", "json_schema", "grammar"}) {
    const Field field = root[key];
    if (field && !field.is("")) field.refuse("is not supported: use response_format");
  }
  if (const Field field = root["prompt_logprobs"]) {
    field.refuse("is not supported: /v1/completions scores a prompt with echo and logprobs");
  }
  if (const Field field = root["use_beam_search"]; field.boolean_or(false)) {
    field.refuse("is not supported");
  }

  ChatRequest request;
  read_sampling(root, vocabulary, request);
  request.schema = read_format(root["response_format"]);
  request.stop_strings = read_stop_strings(root["stop"]);
  const Field min_tokens = root["min_tokens"];
  if (min_tokens.optional_integer(0).value_or(0) > 0 && !request.ignore_eos) {
    min_tokens.refuse("is not supported: ignore_eos forces a reply's length");
  }
  return request;
}

void respond_with_choices(const Service& service, Exchange& exchange, const Field& root,
                          const ChoiceFormat& format, std::vector<ChoicePrompt> prompts) {
  const std::string model = model_named(root, service);
  const int count = read_choice_count(root, prompts.size());
  check_stop_size(root, prompts.front().prepared, count * prompts.size());
  check_score_count(root, prompts, count);
  check_room(root, prompts.size(), count, service.most_replies);
  const bool streamed = root["stream"].boolean_or(false);
  const bool include_usage = root["stream_options"]["include_usage"].boolean_or(false);
  std::vector<Token> stop_tokens = read_tokens(root["stop_token_ids"], service.limits.vocabulary);
  std::ranges::sort(stop_tokens);
  stop_tokens.erase(std::unique(stop_tokens.begin(), stop_tokens.end()), stop_tokens.end());

  std::vector<PreparedRequest> requests;
  std::vector<Choice> choices;
  std::vector<CachedPrompt> counted;
  for (ChoicePrompt& prompt : prompts) {
    Request& request = prompt.prepared.request;
    request.stop_tokens.insert(request.stop_tokens.end(), stop_tokens.begin(), stop_tokens.end());
    check_request(request, service.limits);  // before a prompt of any length is copied
    counted.push_back({request.prompt.size()});
    for (int choice = 0; choice < count; ++choice) {
      request.sampling.choice = choice;
      requests.push_back(prompt.prepared);
      choices.emplace_back().writer = prompt.new_writer();
      choices.back().seed = request.sampling.seed;
    }
  }

  Response response(format, model, streamed, std::move(choices), std::move(counted));
  const std::unique_ptr<Replies> replies = service.start(exchange, std::move(requests));
  if (streamed) {
    send_stream(exchange, *replies, response, format.opens_with_chunk, include_usage);
  } else {
    send_whole(exchange, *replies, response);
  }
}

std::string token_label(std::string_view bytes) {
  if (std::string text = to_valid_utf8(bytes); text == bytes) return text;
  std::string label = "bytes:";
  for (const unsigned char byte : bytes) label += fmt::format("\\x{:02x}", byte);
  return label;
}

Json byte_values(std::string_view bytes) {
  JsonArray values;
  for (const unsigned char byte : bytes) values.add(byte);
  return values;
}

double finite_logprob(float logprob) { return std::max(-9999.0F, logprob); }

}  // namespace lockstep::server
