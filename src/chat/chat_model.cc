#include "chat/chat_model.h"

#include <algorithm>
#include <limits>
#include <random>
#include <set>
#include <tuple>

#include "base/error.h"
#include "chat/guide/demands.h"
#include "chat/prompt_template.h"
#include "chat/reply_listener.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

// No one source is complete: Qwen's config names <|endoftext|>, and its GGUF key <|im_end|>.
std::vector<Token> find_stop_tokens(const Metadata& metadata, const Tokenizer& tokenizer,
                                    std::string_view eos_spelling) {
  std::set<Token> tokens;
  const auto add = [&](int64_t id) {
    if (id >= 0 && id < tokenizer.size()) tokens.insert(static_cast<Token>(id));
  };
  for (const char* name : {"eos", "eot", "eom"}) {
    add(metadata.integer(fmt::format("tokenizer.ggml.{}_token_id", name), -1));
  }
  if (constexpr std::string_view kList = "tokenizer.ggml.eos_token_ids"; metadata.has(kList)) {
    std::ranges::for_each(metadata.integers(kList), add);
  }
  add(tokenizer.find_added(eos_spelling).value_or(-1));
  for (const char* spelling : {"<|im_end|>", "<|endoftext|>", "<|eot_id|>"}) {
    const Token token = tokenizer.find_added(spelling).value_or(-1);
    if (tokenizer.is_control(token)) add(token);
  }
  return {tokens.begin(), tokens.end()};
}

// Empty if the files state no setting. One that they leave out does nothing.
std::optional<Sampling> stated_sampling(const Metadata& metadata) {
  bool stated = false;
  const auto read = [&](const char* name, double fallback) {
    const std::string key = fmt::format("general.sampling.{}", name);
    stated = stated || metadata.has(key);
    return metadata.number(key, fallback);
  };
  const Sampling sampling = {
      .temperature = static_cast<float>(read("temp", 1)),
      // Some files turn it off with -1.
      .top_k = static_cast<int>(std::min(std::max(0.0, read("top_k", 0)), 1e9)),
      .top_p = static_cast<float>(read("top_p", 1)),
      .min_p = static_cast<float>(read("min_p", 0)),
      .repetition_penalty = static_cast<float>(read("penalty_repeat", 1)),
  };
  return stated ? std::optional(sampling) : std::nullopt;
}

// The settings that a file can state.
auto stated_fields(const Sampling& sampling) {
  return std::tuple(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p,
                    sampling.repetition_penalty);
}

Sampling recommended_sampling(const Metadata& metadata, bool thinking) {
  const std::optional<Sampling> stated = stated_sampling(metadata);
  if (metadata.string("general.architecture", "") != "qwen35") {
    // This keeps a small model out of its long tail.
    return stated.value_or(Sampling{.temperature = 0.7F, .top_p = 0.9F});
  }
  // What Qwen recommends for the 27B models. Their files have room for one preset, and state this
  // one, so only other values are a choice that holds without thinking too.
  Sampling for_thinking = {.temperature = 1, .top_k = 20, .top_p = 0.95F};
  if (stated && stated_fields(*stated) != stated_fields(for_thinking)) return *stated;
  if (thinking) return for_thinking;
  return {.temperature = 0.7F, .top_k = 20, .top_p = 0.8F, .presence_penalty = 1.5F};
}

uint64_t fresh_seed() {
  std::random_device source;
  return std::uniform_int_distribution<uint64_t>(0, (uint64_t{1} << 53) - 1)(source);
}

Sampling sampling_for(const ChatRequest& request, const Sampling& defaults) {
  const SamplingOverrides& given = request.sampling;
  // The preset's penalty is for sampling: who asks for temperature 0 expects the likeliest token.
  const float presence_penalty = given.temperature == 0.0F ? 0 : defaults.presence_penalty;
  return {
      .temperature = given.temperature.value_or(defaults.temperature),
      .top_k = given.top_k.value_or(defaults.top_k),
      .top_p = given.top_p.value_or(defaults.top_p),
      .min_p = given.min_p.value_or(defaults.min_p),
      .repetition_penalty = given.repetition_penalty.value_or(defaults.repetition_penalty),
      .presence_penalty = given.presence_penalty.value_or(presence_penalty),
      .frequency_penalty = given.frequency_penalty.value_or(defaults.frequency_penalty),
      .logit_bias = given.logit_bias,
      .seed = request.seed ? *request.seed : fresh_seed(),
      .choice = request.choice,
      .top_logprobs = request.top_logprobs,
  };
}

// Clients send an empty string to mean none.
std::vector<std::string> checked_stop_strings(std::vector<std::string> stop_strings) {
  std::erase(stop_strings, "");
  if (stop_strings.size() > kMaxStopStrings) {
    fail("the request has {} stop strings; the most is {}", stop_strings.size(), kMaxStopStrings);
  }
  for (const std::string& text : stop_strings) {
    if (text.size() > kMaxStopBytes) fail("a stop string is longer than {} bytes", kMaxStopBytes);
    require_utf8(text, "a stop string");
  }
  return stop_strings;
}

std::vector<Token> encode_raw(const Tokenizer& tokenizer, std::string_view text) {
  std::vector<Token> tokens = tokenizer.encode(text, Controls::kAsTokens);
  const std::optional<Token> leading = tokenizer.leading_token();
  if (leading && (tokens.empty() || tokens.front() != *leading)) {
    tokens.insert(tokens.begin(), *leading);
  }
  return tokens;
}

CallRules call_rules(const Conversation& conversation, const Demands& demands) {
  if (conversation.tools.empty() || demands.calls == Demands::Calls::kForbidden) return {};
  return {.tools = std::make_shared<const ToolTypes>(conversation.tools),
          .single = demands.single,
          .exact = demands.has_grammar()};
}

}  // namespace

ChatModel::ChatModel(const Checkpoint& checkpoint)
    : tokenizer_(checkpoint),
      template_(std::make_unique<PromptTemplate>(checkpoint, tokenizer_)),
      stop_tokens_(
          find_stop_tokens(checkpoint.metadata(), tokenizer_, template_->named_token("eos_token"))),
      guides_(tokenizer_, stop_tokens_),
      thinking_(recommended_sampling(checkpoint.metadata(), true)),
      direct_(recommended_sampling(checkpoint.metadata(), false)) {}

ChatModel::~ChatModel() = default;

bool ChatModel::has_template() const { return template_->usable(); }

PreparedRequest ChatModel::prepare(const ChatRequest& request) const {
  // Member by member: GCC 12 destroys a nested aggregate twice if a later initialiser throws.
  PreparedRequest prepared;
  prepared.stop_strings = checked_stop_strings(request.stop_strings);
  prepared.request.max_tokens = request.max_tokens.value_or(std::numeric_limits<int>::max());
  if (!request.ignore_eos) prepared.request.stop_tokens = stop_tokens_;
  prepared.request.score_prompt = request.score_prompt;
  Prompt prompt = prompt_for(request, request.cache_scope);
  prepared.request.prompt = std::move(prompt.tokens);
  prepared.text = std::move(prompt.text);
  prepared.reasoning = prompt.reasoning;
  prepared.request.cache = std::move(prompt.layout.hints);
  prepared.request.cache.scope = request.cache_scope;
  prepared.message_starts = std::move(prompt.layout.message_starts);

  const Demands demands =
      demands_of(request, prompt.reasoning, prompt.answer_start, template_->call_syntax());
  prepared.request.new_guide = guides_.plan(demands);
  bool thinking = true;  // plain continuation wants no presence penalty either
  if (const auto* conversation = std::get_if<Conversation>(&request.prompt)) {
    prepared.calls = call_rules(*conversation, demands);
    thinking = prepared.reasoning == Reasoning::kOptional ? conversation->thinking.value_or(true)
                                                          : prepared.reasoning != Reasoning::kNone;
  }
  prepared.request.sampling = sampling_for(request, default_sampling(thinking));
  return prepared;
}

std::vector<Token> ChatModel::prompt_tokens(const ChatRequest& request) const {
  return prompt_for(request, std::nullopt).tokens;
}

Prompt ChatModel::prompt_for(const ChatRequest& request,
                             std::optional<std::string_view> scope) const {
  if (const auto* conversation = std::get_if<Conversation>(&request.prompt)) {
    check_demands(*conversation);
    return template_->render(*conversation, scope);
  }
  Prompt prompt;
  if (const auto* raw = std::get_if<RawText>(&request.prompt)) {
    prompt.text = raw->text;
    prompt.tokens = encode_raw(tokenizer_, raw->text);
  } else {
    prompt.tokens = std::get<std::vector<Token>>(request.prompt);
  }
  return prompt;
}

std::shared_ptr<Listener> ChatModel::listener(const PreparedRequest& prepared,
                                              ReplyEvents events) const {
  return std::make_shared<ReplyListener>(tokenizer_, prepared, std::move(events));
}

}  // namespace lockstep
