// What the APIs have in common, on the way to the neutral request and back.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chat/request.h"
#include "server/fields.h"
#include "server/service.h"

namespace lockstep::server {

// Reads temperature, top_p, top_k, min_p, the three penalties, logit_bias, seed and ignore_eos from
// the top of a request.
void read_sampling(const Field& root, int vocabulary, ChatRequest& request);

// One string or an array of them: `stop` or `stop_sequences`.
std::vector<std::string> read_stop_strings(const Field& field);

// -1 reads as no limit.
std::optional<int> read_token_limit(const Field& field);

// Reads every API's switches from the top of a request: reasoning_effort, reasoning.effort,
// output_config.effort, thinking.type, enable_thinking, and chat_template_kwargs, whose other
// members become variables of the template. An effort of "none" turns thinking off. Any other
// turns it on, but for output_config's; an explicit switch has the last word. What the request
// does not set stays as it is, so set an API's default first. Also reads the budget:
// max_think_tokens, or else thinking.budget_tokens.
void read_thinking(const Field& root, Conversation& conversation);

// The elements of an array of messages, items or calls, which must not be too many.
std::vector<Field> list_entries(const Field& field);

const std::string& read_role(const Field& field);

// The last message if it has this role, and otherwise a new one.
Message& turn_of(const std::string& role, std::vector<Message>& messages);

// Whether a reply can go on from the message's text.
bool can_be_continued(const Message& message);

// A string, which becomes a paragraph of `text`, or an array, whose parts go to `read_part`.
void read_content(const Field& content, std::string& text,
                  const std::function<void(const Field&)>& read_part);

// The same, for the parts of Chat Completions and Responses.
void read_openai_content(const Field& content, std::string& text);

// An array of token ids.
std::vector<Token> read_tokens(const Field& field, int vocabulary);

// The text that stands in a prompt for a part that the model cannot take in, so that it knows of
// the gap. `kind` is "image", "audio", "video" or "file".
std::string omitted_note(std::string_view kind);

// The schema that a response_format or its like asks for. Nothing if it is absent or plain text.
std::optional<std::string> read_format(const Field& format);

// ChatModel::prepare(), with a schema that cannot be enforced as a refusal of `format`.
PreparedRequest prepare(const Service& service, const ChatRequest& request, const Field& format);

// The request's own `model`, or else the server's name for it.
std::string model_named(const Field& root, const Service& service);

// The `draft` of a finished response, which stands beside its `seed`.
JsonObject draft_counts(size_t drafted, size_t accepted);

// The prefix, then 24 random letters and digits.
std::string fresh_id(std::string_view prefix);
int64_t unix_time();

}  // namespace lockstep::server
