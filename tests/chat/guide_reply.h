// A reply that a test writes under a guide, with the pocket's tokenizer.
#pragma once

#include <fmt/format.h>

#include <array>

#include "chat/guide_support.h"
#include "support/data.h"
#include "support/text_checkpoint.h"

namespace lockstep::testing {

using Tokens = std::vector<Token>;

inline constexpr Token kEndOfText = 2026;
inline constexpr Token kEnd = 2028;
inline constexpr int kLogits = 2100;

// Tokens that straddle the boundaries of a reply's parts, whether a grammar allows that or not.
inline constexpr std::array kStraddlers = {">\n\n{",        ">\n\nNo",      "nk>\n<tool_call>\n",
                                           "\n<tool_call>", "<tool_call>x", "all>\n<",
                                           "\n<think>"};

// The pocket's tokenizer with those.
inline ChatModel model_with(std::string chat_template) {
  const auto folder = Checkpoint::open(pocket() / "target");
  auto tokenizer = nlohmann::json::parse(*folder->companion("tokenizer.json"));
  auto& added = tokenizer["added_tokens"];
  for (const char* text : kStraddlers) {
    auto entry = added.back();
    entry.update({{"id", entry["id"].get<int>() + 1}, {"content", text}, {"special", false}});
    added.push_back(entry);
  }
  TextCheckpoint checkpoint;
  checkpoint.files["tokenizer.json"] = tokenizer.dump();
  checkpoint.files["chat_template.jinja"] = std::move(chat_template);
  return ChatModel(checkpoint);
}

inline const ChatModel& tags_model() {
  static const ChatModel model =
      model_with(*Checkpoint::open(pocket() / "target")->companion("chat_template.jinja"));
  return model;
}

// It writes calls as JSON, and leaves it to the reply to open <think>.
inline const ChatModel& json_model() {
  static const ChatModel model = model_with(
      "{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
      "{% for c in m.tool_calls or [] %}<tool_call>\n{\"name\": \"{{ c.function.name }}\", "
      "\"arguments\": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}"
      "<|im_end|>{% endfor %}");
  return model;
}

// A reply under its guide.
class Reply {
 public:
  Reply(const ChatModel& model, const ChatRequest& request)
      : model_(model), prepared_(model.prepare(request)), guide_(prepared_.request.new_guide()) {}
  explicit Reply(const Wishes& wishes) : Reply(tags_model(), request_for(wishes)) {}

  const Tokens& tokens() const { return tokens_; }
  bool free() { return !guide_->restricts({}); }
  bool allows(Token token) { return guide_->allows({}, token); }

  Tokens encode(std::string_view text) const {
    return model_.tokenizer().encode(text, Controls::kAsTokens);
  }

  // A token for each byte.
  Tokens spell(std::string_view text) const {
    Tokens tokens;
    for (const char byte : text) {
      Token token = 0;
      while (model_.tokenizer().bytes(token) != std::string_view(&byte, 1)) ++token;
      tokens.push_back(token);
    }
    return tokens;
  }

  // Whether the reply could go on so. It asks as for a chain of drafts.
  bool could(const Tokens& tokens) {
    for (size_t i = 0; i < tokens.size(); ++i) {
      if (!guide_->allows(std::span(tokens).first(i), tokens[i])) return false;
    }
    return true;
  }

  // However it is cut into tokens.
  bool could(std::string_view text) {
    const bool ends = text.ends_with("<|im_end|>");
    Tokens pieces = spell(text.substr(0, text.size() - (ends ? 10 : 0)));
    if (ends) pieces.push_back(kEnd);
    EXPECT_EQ(could(pieces), could(encode(text))) << text;
    return could(pieces);
  }

  void write(const Tokens& tokens) {
    for (const Token token : tokens) {
      guide_->append(token);
      tokens_.push_back(token);
    }
  }
  void write(std::string_view text) { write(encode(text)); }

  // The tokens that may follow the path, and padding too if the stretch is free.
  Tokens options(const Tokens& path = {}) {
    std::vector<uint32_t> mask(mask_words(kLogits), ~0U);
    if (guide_->restricts(path)) guide_->write_mask(path, mask);
    Tokens allowed;
    for (Token token = 0; token < kLogits; ++token) {
      if (in_mask(mask.data(), token)) allowed.push_back(token);
    }
    return allowed;
  }

  // The same, token by token.
  Tokens allowed() {
    Tokens allowed;
    for (Token token = 0; token < kLogits; ++token) {
      if (allows(token)) allowed.push_back(token);
    }
    return allowed;
  }

  void write_forced() {
    for (Tokens next; (next = options()).size() == 1;) write(next);
  }

  std::string text() const { return model_.tokenizer().decode(tokens_); }

  Parsed parse() const {
    Parsed parsed;
    const auto listener = model_.listener(prepared_, parsed.events());
    for (const Token token : tokens_) listener->on_token({.token = token});
    listener->on_finish(Finish::kStopToken, 0);
    return parsed;
  }

 private:
  const ChatModel& model_;
  PreparedRequest prepared_;
  std::unique_ptr<Guide> guide_;
  Tokens tokens_;
};

inline std::vector<Tool> two_tools(bool strict) {
  return {tool("go", kPlaceSchema, strict), tool("gossip", kPlaceSchema)};
}

inline std::string call(std::string_view name, std::string_view city = "Oslo") {
  return fmt::format(
      "<tool_call>\n<function={}>\n<parameter=city>\n{}\n</parameter>\n<parameter=days>\n2\n"
      "</parameter>\n</function>\n</tool_call>",
      name, city);
}

}  // namespace lockstep::testing
