// From each API's request to the neutral one. These need no model but its number of tokens, and
// throw an ApiError that names the field.
#pragma once

#include "chat/request.h"
#include "server/fields.h"

namespace lockstep::server {

// OpenAI's Chat Completions.
ChatRequest read_chat_request(const Field& root, int vocabulary);
// The part of that which decides the prompt.
Conversation read_chat_conversation(const Field& root);

// OpenAI's Responses.
ChatRequest read_responses_request(const Field& root, int vocabulary);

// Anthropic's Messages.
ChatRequest read_messages_request(const Field& root, int vocabulary);
// Where it has the format of the answer: output_config.format, or the older output_format.
Field messages_format(const Field& root);

}  // namespace lockstep::server
