// POST /v1/completions
#include <algorithm>
#include <span>
#include <utility>

#include "server/caching.h"
#include "server/choices.h"
#include "server/routes.h"
#include "server/translation.h"
#include "text/utf8.h"

namespace lockstep::server {
namespace {

constexpr ChoiceFormat kFormat = {
    .id_prefix = "cmpl-", .object = "text_completion", .chunk_object = "text_completion"};
constexpr int kDefaultMaxTokens = 16;  // OpenAI's

size_t count_characters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

// The prompt, as a choice repeats it.
struct Echo {
  std::string text;
  Token first_token = 0;
  bool first_is_added = false;  // a BOS that the text does not spell
};

// The four lists of a choice's `logprobs`.
class TokenTable {
 public:
  TokenTable(const Tokenizer& tokenizer, int top_logprobs)
      : tokenizer_(tokenizer), top_logprobs_(top_logprobs) {}

  // Nothing predicts the first token of a prompt, so it has no score.
  void add_first(const Echo& echo) {
    add_row(echo.first_token, nullptr, nullptr);
    if (echo.first_is_added) continue_at(0);
  }

  void add(const Draw& draw) { add_row(draw.token, finite_logprob(draw.logprob), likeliest(draw)); }

  // Where the next token starts in the choice's text.
  void continue_at(size_t offset) {
    decoder_ = {};
    offset_ = offset;
  }

  JsonObject take() {
    return {{"tokens", std::exchange(tokens_, {})},
            {"token_logprobs", std::exchange(logprobs_, {})},
            {"top_logprobs", std::exchange(tops_, {})},
            {"text_offset", std::exchange(offsets_, {})}};
  }

 private:
  void add_row(Token token, const Json& logprob, const Json& top) {
    const std::string_view bytes = tokenizer_.bytes(token);
    tokens_.add(token_label(bytes));
    logprobs_.add(logprob);
    tops_.add(top);
    offsets_.add(offset_);
    offset_ += count_characters(decoder_.push(bytes));
  }

  // With the token itself, as OpenAI has it. Of tokens that are spelled alike, the likeliest.
  JsonObject likeliest(const Draw& draw) const {
    JsonObject top;
    std::vector<std::string> labels;
    const auto add = [&](Token token, float logprob) {
      std::string label = token_label(tokenizer_.bytes(token));
      if (std::ranges::find(labels, label) != labels.end()) return;
      top.add(label, finite_logprob(logprob));
      labels.push_back(std::move(label));
    };
    for (const TokenValue& entry : std::span(draw.top).first(top_logprobs_)) {
      add(entry.token, entry.value);
    }
    add(draw.token, draw.logprob);
    return top;
  }

  const Tokenizer& tokenizer_;
  int top_logprobs_;
  Utf8Decoder decoder_;
  size_t offset_ = 0;
  JsonArray tokens_;
  JsonArray logprobs_;
  JsonArray tops_;
  JsonArray offsets_;
};

class TextWriter final : public ChoiceWriter {
 public:
  TextWriter(const Tokenizer& tokenizer, std::optional<int> top_logprobs,
             const std::optional<Echo>& echo)
      : text_(echo ? echo->text : ""), reply_offset_(count_characters(text_)) {
    if (!top_logprobs) return;
    table_.emplace(tokenizer, *top_logprobs);
    if (echo) table_->add_first(*echo);
  }

  void add(const ReplyEvent& event) override {
    if (event.kind == ReplyEvent::Kind::kAnswer) text_ += event.text;
    if (!table_) return;
    if (event.kind == ReplyEvent::Kind::kPromptToken) table_->add(event.draw);
    if (event.kind == ReplyEvent::Kind::kToken) {
      // A tokenizer that normalises may have spelled the prompt in another number of characters.
      if (!std::exchange(replying_, true)) table_->continue_at(reply_offset_);
      table_->add(event.draw);
    }
  }

  JsonObject take(bool /*streamed*/) override {
    return {{"text", std::exchange(text_, {})},
            {"logprobs", table_ ? Json(table_->take()) : Json()}};
  }

 private:
  std::string text_;
  size_t reply_offset_;
  bool replying_ = false;
  std::optional<TokenTable> table_;
};

std::vector<Field> list_prompts(const Field& field) {
  if (!field.required().is_array() || field.size() == 0 || field.at(0).is_number()) return {field};
  if (field.size() > kMaxChoices) {
    field.refuse(fmt::format("must hold at most {} prompts", kMaxChoices));
  }
  return field.elements();
}

PreparedRequest prepare_prompt(const Service& service, const Field& root, const Field& prompt,
                               ChatRequest& request) {
  if (prompt.is_string()) {
    request.prompt = RawText{prompt.string()};
  } else if (prompt.is_array()) {
    request.prompt = read_tokens(prompt, service.limits.vocabulary);
  } else {
    prompt.refuse("must be a string or an array of token ids");
  }
  PreparedRequest prepared = prepare(service, request, root["response_format"]);
  if (prepared.request.prompt.empty()) prompt.refuse("must not be empty");
  check_request(prepared.request, service.limits);  // before it is echoed, or the next is read
  return prepared;
}

Echo echo_of(const Tokenizer& tokenizer, const Field& prompt, std::span<const Token> tokens) {
  Echo echo;
  echo.text = prompt.is_string() ? prompt.string() : tokenizer.decode(tokens);
  echo.first_token = tokens.front();
  echo.first_is_added = tokens.front() == tokenizer.leading_token() &&
                        !echo.text.starts_with(tokenizer.bytes(tokens.front()));
  return echo;
}

}  // namespace

void completions(const Service& service, Exchange& exchange) {
  const RequestBody body(exchange.body());
  const Field root = body.root();
  if (const Field suffix = root["suffix"]; suffix && !suffix.is("")) {
    suffix.refuse("is not supported: write the model's fill-in-the-middle tokens in the prompt");
  }
  ChatRequest request = read_choice_request(root, service.limits.vocabulary);
  request.cache_scope = read_cache_scope(service, exchange, root);
  const Field limit = root["max_tokens"];
  request.max_tokens = limit ? read_token_limit(limit) : kDefaultMaxTokens;
  const bool echoed = root["echo"].boolean_or(false);
  const std::optional<int> top_logprobs = root["logprobs"].optional_integer(0, kMaxTopLogprobs);
  request.top_logprobs = top_logprobs.value_or(0);
  request.score_prompt = echoed && top_logprobs;

  const Tokenizer& tokenizer = service.chat.tokenizer();
  std::vector<ChoicePrompt> prompts;
  for (const Field& field : list_prompts(root["prompt"])) {
    ChoicePrompt& prompt = prompts.emplace_back();
    prompt.prepared = prepare_prompt(service, root, field, request);
    std::optional<Echo> echo;
    if (echoed) echo = echo_of(tokenizer, field, prompt.prepared.request.prompt);
    prompt.new_writer = [&, echo = std::move(echo)] {
      return std::make_unique<TextWriter>(tokenizer, top_logprobs, echo);
    };
  }
  respond_with_choices(service, exchange, root, kFormat, std::move(prompts));
}

}  // namespace lockstep::server
