// What the APIs have in common, on the way to the neutral request and back.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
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

// Reads every API's switches from the top of a request: reasoning_effort, reasoning.effort,
// output_config.effort, thinking.type, enable_thinking, and chat_template_kwargs, whose other
// members become variables of the template. An effort of "none" turns thinking off. Any other
// turns it on, but for output_config's; an explicit switch has the last word. What the request
// does not set stays as it is, so set an API's default first.
void read_thinking(const Field& root, Conversation& conversation);

// The elements of an array of messages or items, which must not be too many.
std::vector<Field> list_messages(const Field& field);

const std::string& read_role(const Field& field);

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

// These throw the 400 that names the field.
[[noreturn]] void refuse_tools(const Field& field);
[[noreturn]] void refuse_structured_output(const Field& field);
// Passes tools that the API's vendor would run, which are left out. They are known by how their
// type begins, since it may end in a date. `mode` is the part of `choice` that says none or auto.
void require_no_client_tools(const Field& tools, const Field& choice, const Field& mode,
                             std::initializer_list<std::string_view> hosted = {});
// Passes an absent format, and {"type": "text"}.
void require_plain_text(const Field& format);

// The request's own `model`, or else the server's name for it.
std::string model_named(const Field& root, const Service& service);

// The `draft` of a finished response, which stands beside its `seed`.
JsonObject draft_counts(size_t drafted, size_t accepted);

// The prefix, then 24 random letters and digits.
std::string fresh_id(std::string_view prefix);
int64_t unix_time();

}  // namespace lockstep::server
